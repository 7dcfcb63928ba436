"""Run the callbacks on rank 0, and give their requests and errors to all ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from grpo.console import Console
from grpo.errors import CallbackError, user_traceback
from grpo.reporting.callback import REQUESTS, Callback, Request
from grpo.runtime.signals import StopSignal

Hook = Literal["on_start", "on_warm_step_end", "on_step_begin", "on_step_end", "on_evaluate", "on_save", "on_end"]


class Callbacks:
    """Dispatches hooks, which all ranks call together. Built-in callbacks run first, so the logs stay complete."""

    def __init__(
        self, built_in: Sequence[Callback], users: Sequence[Callback], stop_signal: StopSignal, console: Console
    ) -> None:
        self.built_in = list(built_in)
        self.users = list(users)
        self.stop_signal = stop_signal
        self.world = stop_signal.world
        self.console = console
        # Called on every rank, before the callbacks, so it may run a collective. `GRPOTrainer` copies weights in it.
        self.before_hook: Callable[[Hook], None] = lambda hook: None
        self._requests: set[Request] = set()

    @property
    def stop_requested(self) -> bool:
        return "stop" in self._requests

    def call(self, hook: Hook, argument: Any) -> None:
        """Call this hook of every callback on rank 0, and tell all ranks what they requested."""
        self.before_hook(hook)
        self._requests |= self.world.on_rank0(lambda: self._run_hook(hook, argument))

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """On an error, call `on_end(None)` without the other ranks, which may be gone. If it fails, only warn."""
        try:
            yield
        except BaseException:
            if self.world.rank == 0:
                try:
                    self._run_hook("on_end", None)
                except CallbackError as error:
                    self.console.warn(str(error))
            raise

    def take_request(self, request: Request) -> bool:
        is_requested = request in self._requests
        self._requests.discard(request)
        return is_requested

    def _run_hook(self, hook: Hook, argument: Any) -> set[Request]:
        """Run a hook, and return what was requested. A user's callback that raises is dropped."""
        for callback in self.built_in:
            getattr(callback, hook)(argument)
        failures = []
        for callback in self.users:
            try:
                with self.stop_signal.interruptible(raises_pending=False):
                    getattr(callback, hook)(argument)
            except (Exception, SystemExit) as error:
                self.users = [other for other in self.users if other is not callback]
                failures.append(f"The callback {type(callback).__name__} raised in {hook}:\n{user_traceback(error)}")
        if failures:
            raise CallbackError("\n".join(failures))
        requests: set[Request] = set()
        for callback in self.built_in + self.users:
            own = vars(callback).pop(REQUESTS, set())
            requests |= own
            if "stop" in own:
                self.console.say(f"The callback {type(callback).__name__} asks for a stop.")
        return requests
