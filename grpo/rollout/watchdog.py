"""Call a user's function that may never return, or may try to end the process."""

import asyncio
import faulthandler
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import Any

from grpo.console import printable
from grpo.errors import InputError, RewardError

FIRST_NOTICE_SECONDS = 60.0  # each later notice comes after twice as long
GIVE_UP_SECONDS = 30.0  # after the time limit
# Graders use SIGALRM themselves, and job schedulers SIGUSR1 and SIGUSR2. By default this one is ignored.
TIMEOUT_SIGNAL = signal.SIGURG


class TimedOut(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it through."""


def call_watched(name: str, call: Callable[[], Any], timeout: float | None) -> Any:
    """The function runs on this thread, where it can use signals. Another thread watches the time."""
    if timeout and threading.current_thread() is not threading.main_thread():
        raise InputError("reward_timeout works only when training runs on the main thread. Start it there.")
    finished, pid = threading.Event(), os.getpid()
    watcher = threading.Thread(target=_watch, args=(name, threading.get_ident(), finished, timeout), daemon=True)
    previous = signal.signal(TIMEOUT_SIGNAL, _raise_inside_function) if timeout else None
    watcher.start()
    try:
        with _despite_the_interpreter_lock(timeout):
            return _run(call)
    except SystemExit as error:
        if os.getpid() != pid:  # a child that the function forked, which must not go on as a second trainer
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        raise
    finally:
        if os.getpid() != pid:
            os._exit(1)
        finished.set()
        watcher.join()
        if previous is not None:
            signal.signal(TIMEOUT_SIGNAL, previous)


@contextmanager
def _despite_the_interpreter_lock(timeout: float | None) -> Iterator[None]:
    """A runaway regular expression keeps every other thread from running, the watcher too.

    It does take signals, so a timer of CPU time calls an empty handler, in which Python switches threads. For code
    that takes none, faulthandler's native thread prints the stack and ends the process.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pid = os.getpid()
    previous = signal.signal(signal.SIGVTALRM, lambda _number, _frame: None)
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1.0, 0.1)
    if timeout:
        faulthandler.dump_traceback_later(
            min(timeout, threading.TIMEOUT_MAX / 2) + 1.5 * GIVE_UP_SECONDS, exit=True, file=2
        )
    try:
        yield
    finally:
        if timeout and os.getpid() == pid:  # a forked child lacks the thread that this waits for
            faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)


def _run(call: Callable[[], Any]) -> Any:
    result = call()
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop())
    try:
        value, error = future.result()
    finally:
        future.cancel()
    if error:
        raise error
    return value


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """A SystemExit would otherwise end the event loop, and nobody would answer."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients that an async reward keeps are bound to it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a reward started; its awaiter gets it too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def _raise_inside_function(_number: int, frame: FrameType | None) -> None:
    """A signal that arrives just after the function has returned does nothing."""
    if any(caller.f_code is _run.__code__ for caller, _ in traceback.walk_stack(frame)):
        raise TimedOut


def _watch(name: str, thread: int, finished: threading.Event, timeout: float | None) -> None:
    start, next_notice = time.monotonic(), FIRST_NOTICE_SECONDS
    who = f"Rank {os.environ.get('RANK', 0)}"
    while not finished.wait(min(timeout or 0.5, 0.5)):
        elapsed = time.monotonic() - start
        if elapsed >= next_notice:
            next_notice *= 2
            advice = "" if timeout else " In training, reward_timeout saves and stops after a time that you set."
            _say(f"Warning: {who} has been in the function '{name}' for {elapsed:.0f} s{_where(thread)}.{advice}")
        if timeout and elapsed >= timeout + GIVE_UP_SECONDS:
            _say(
                f"Error: {who} cannot leave the function '{name}'{_where(thread)}, which has passed reward_timeout. "
                "It catches every exception, or waits in native code. Nothing more could be saved; mend it, and go on "
                "from the newest checkpoint with `--resume auto`."
            )
            os._exit(RewardError.exit_code)
        if timeout and elapsed >= timeout:
            signal.pthread_kill(thread, TIMEOUT_SIGNAL)  # again and again: its clean-up may wait for the same work


def _where(thread: int) -> str:
    """The line that the function itself has reached."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    inside = takewhile(lambda frame: frame.f_code is not _run.__code__, frames)
    # An async function runs on another thread, and this one only waits for it.
    outermost = [frame for frame in list(inside)[-1:] if frame.f_code is not Future.result.__code__]
    return "".join(f", at {frame.f_code.co_filename} line {frame.f_lineno}" for frame in outermost)


def _say(text: str) -> None:
    """Straight to standard error, since only rank 0 has a console."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
