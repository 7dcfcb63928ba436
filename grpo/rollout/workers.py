"""Run the calls of many episodes concurrently, each with a timeout."""

import asyncio
import inspect
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from grpo.rollout import event_loop
from grpo.rollout.watchdog import TimedOut, call_watched, is_the_functions_fault
from grpo.runtime.children import abandon_children, current_children
from grpo.runtime.hardware import local_device, use_device

NO_SIGNALS = "signal only works in main thread"  # Python's message


class Call(NamedTuple):
    """One call of the user's code. Calls with equal `thread` share a thread, and None takes any that is idle."""

    thread: Hashable
    name: str
    function: Callable[[], Any]
    convert: Callable[[Any], Any] = lambda result: result  # if this raises, the call has failed


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Running(NamedTuple):
    """A call that has been handed to a thread."""

    call: Call
    promise: Future[Outcome]  # the future that `submit` returned
    attempt: Future[Outcome]  # the future that the thread completes
    deadline: float
    children: set[Any]  # the child processes that existed before the call


Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]


class Workers:
    """Runs up to `count` calls at once. With 0, they run in turn on the caller's thread, where signals work."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count = count
        self.timeout = timeout
        self.wake = threading.Event()  # any thread may set it, to end the wait in `advance`
        self._waiting = deque[tuple[Call, Future[Outcome]]]()
        self._running: dict[Hashable, Running] = {}  # by thread
        self._inboxes: dict[Hashable, Inbox] = {}
        self._threads: dict[Hashable, threading.Thread] = {}
        self._need_signals: set[str] = set()  # the names of calls that set signal handlers, so need the main thread
        weakref.finalize(self, _stop_threads, self._inboxes.values())

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        promises = list(map(self.submit, calls))
        try:
            for promise in promises:
                while not promise.done():
                    self.advance()
            return [promise.result() for promise in promises]
        finally:
            for promise in promises:
                promise.cancel()

    def submit(self, call: Call) -> Future[Outcome]:
        """Queue a call. It starts, and gets its outcome, only during `advance`."""
        promise = Future[Outcome]()
        self._waiting.append((call, promise))
        return promise

    def advance(self, timeout: float = math.inf) -> None:
        """Start the calls that can start, and wait until one ends, `wake` is set, or the timeout has passed."""
        self._start_waiting()
        deadlines = (running.deadline - time.monotonic() for running in self._running.values())
        self.wake.wait(max(0, min(timeout, threading.TIMEOUT_MAX, *deadlines)))
        self.wake.clear()
        for thread, running in list(self._running.items()):
            if running.attempt.done():
                self._finish(self._running.pop(thread), running.attempt.result())
            elif time.monotonic() >= running.deadline:  # the thread cannot be killed, so it is abandoned
                abandon_children(running.children, self._threads.pop(thread).ident)
                _stop_threads([self._inboxes.pop(thread)])
                self._finish(self._running.pop(thread), Outcome(error=TimedOut()))

    def _start_waiting(self) -> None:
        children = None
        for _ in range(len(self._waiting)):
            call, promise = self._waiting.popleft()
            if promise.cancelled():
                continue
            if not self.count or call.name in self._need_signals:
                promise.set_result(self._run_here(call))
                self.wake.set()
            elif self._can_start(call):
                if children is None:
                    children = current_children()
                thread = self._thread_for(call)
                attempt = self._hand_over(call, thread)
                self._running[thread] = Running(call, promise, attempt, time.monotonic() + self.timeout, children)
            else:
                self._waiting.append((call, promise))

    def _can_start(self, call: Call) -> bool:
        return len(self._running) < self.count and self._thread_for(call) not in self._running

    def _thread_for(self, call: Call) -> Hashable:
        """Return the key of the call's own thread, or else the number of the first shared thread that is idle."""
        if call.thread is not None:
            return call.thread
        return next(shared for shared in count() if shared not in self._running)

    def _finish(self, running: Running, outcome: Outcome) -> None:
        """Deliver the outcome. A call that has tried to set a signal handler is queued again, for the main thread."""
        if isinstance(outcome.error, ValueError) and NO_SIGNALS in str(outcome.error):
            self._need_signals.add(running.call.name)
            self._waiting.append((running.call, running.promise))
        elif not running.promise.cancelled():
            running.promise.set_result(outcome)

    def _run_here(self, call: Call) -> Outcome:
        try:
            return Outcome(call_watched(call.name, partial(self._execute, call), self.timeout))
        except BaseException as error:
            if not is_the_functions_fault(error):
                raise
            return Outcome(error=error)

    def _execute(self, call: Call) -> Any:
        result = call.function()
        if inspect.iscoroutine(result):  # unlike a thread, a coroutine can be cancelled, 1 s after the timeout
            result = event_loop.finish(event_loop.start(asyncio.wait_for(result, self.timeout + 1)))
        return call.convert(result)

    def _hand_over(self, call: Call, thread: Hashable) -> Future[Outcome]:
        if thread not in self._inboxes:
            self._inboxes[thread] = SimpleQueue()
            # Not a ThreadPoolExecutor, whose threads would keep the process from exiting while a tool hangs.
            self._threads[thread] = threading.Thread(target=_work, args=(self._inboxes[thread],), daemon=True)
            self._threads[thread].start()
        attempt = Future[Outcome]()
        wake = self.wake  # so that the callback does not keep `self` alive
        attempt.add_done_callback(lambda _: wake.set())
        self._inboxes[thread].put((partial(self._execute, call), attempt))
        return attempt


def _work(inbox: Inbox) -> None:
    use_device(local_device())
    while work := inbox.get():
        function, attempt = work
        try:
            attempt.set_result(Outcome(function()))
        except BaseException as error:
            attempt.set_result(Outcome(error=error))
        del work, function, attempt  # otherwise an idle thread would keep its last environment alive


def _stop_threads(inboxes: Iterable[Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
