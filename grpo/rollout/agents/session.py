"""One rollout's running agent, and what passes between its thread, the server's and the trainer's."""

import inspect
import secrets
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import takewhile
from queue import SimpleQueue
from typing import Any

from grpo.rollout import event_loop
from grpo.rollout.agents.calls import PendingCall, Refusal
from grpo.rollout.workers import Outcome
from grpo.runtime.children import kill_awaited_children, kill_children_given
from grpo.runtime.hardware import local_device, use_device
from grpo.types import Messages

ENDED = Refusal("This rollout has ended, and with it its key.", code="invalid_api_key", status=401)


class Session:
    """The agent's calls arrive in `events`, and last of all its `Outcome`."""

    def __init__(self) -> None:
        self.key = f"grpo-{secrets.token_hex(24)}"
        self.events = SimpleQueue[PendingCall | Outcome]()
        self.stored_responses: dict[str, Messages] = {}
        self.is_async = False
        self._unanswered: list[PendingCall] = []
        self._is_closed = False
        self._has_returned = False
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._coroutine: event_loop.Started | None = None

    def start(self, agent: Callable[[], Any]) -> None:
        self._thread = threading.Thread(target=self._run, args=(agent,), daemon=True)
        self._thread.start()

    def submit(self, pending: PendingCall) -> None:
        with self._lock:
            if self._is_closed:
                pending.refuse(ENDED)
                return
            self._unanswered = [*(call for call in self._unanswered if not call.answer.done()), pending]
        self.events.put(pending)

    def close(self) -> None:
        """Refuse every open and later call, and stop what can be stopped of an agent that still runs."""
        with self._lock:
            self._is_closed = True
            for pending in self._unanswered:
                pending.refuse(ENDED)
        self.events.put(Outcome())  # a worker may still wait for an event
        if self._has_returned:
            return
        if self._coroutine:
            self._coroutine.cancel()
        kill_awaited_children(self._thread.ident if self._thread else None)
        kill_children_given(self.key)

    def stack(self) -> str:
        """Return where a plain function stands. A coroutine's thread only waits for the event loop."""
        frame = sys._current_frames().get(self._thread.ident or 0) if self._thread and not self.is_async else None
        callers = traceback.extract_stack(frame) if frame else []
        own = takewhile(lambda caller: caller.filename != __file__, reversed(callers))
        return "".join(traceback.format_list(list(own)[::-1])).rstrip()

    def _run(self, agent: Callable[[], Any]) -> None:
        use_device(local_device())
        try:
            result = agent()
            if inspect.iscoroutine(result):
                self.is_async = True
                self._coroutine = event_loop.start(result)
                result = event_loop.finish(self._coroutine)
            outcome = Outcome(result)
        except BaseException as error:
            outcome = Outcome(error=error)
        self._has_returned = True
        self.events.put(outcome)
