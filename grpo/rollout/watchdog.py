"""Call a user's function that may never return, or may try to end the process."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

from grpo.console import printable
from grpo.errors import InputError, Interrupted, RewardError
from grpo.rollout import event_loop
from grpo.runtime.children import abandon_children, current_children, end_abandoned_children

FIRST_NOTICE_SECONDS = 60.0  # each later notice comes after twice as long
GIVE_UP_SECONDS = 30.0  # after the timeout
# Graders use SIGALRM themselves, and job schedulers use SIGUSR1 and SIGUSR2. SIGURG is ignored by default.
TIMEOUT_SIGNAL = signal.SIGURG


class TimedOut(BaseException):
    """Raised in a function at its timeout. As a BaseException, it passes the function's own `except Exception`."""


def call_watched(name: str, call: Callable[[], Any], timeout: float | None) -> Any:
    """Call the function on this thread, where it can use signals, while a watcher thread enforces the timeout."""
    if timeout and threading.current_thread() is not threading.main_thread():
        raise InputError("reward_timeout works only when training runs on the main thread. Start it there.")
    finished = threading.Event()
    pid = os.getpid()
    abandon = partial(abandon_children, current_children() if timeout else set(), thread=None)
    watcher = threading.Thread(
        target=_watch, args=(name, threading.get_ident(), finished, timeout, abandon), daemon=True
    )
    previous = signal.signal(TIMEOUT_SIGNAL, _raise_inside_function) if timeout else None
    watcher.start()
    try:
        with _guard_against_held_gil(timeout):
            return _run(call)
    except SystemExit as error:
        if os.getpid() != pid:  # a child that the function forked, which must not continue as a second trainer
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
def _guard_against_held_gil(timeout: float | None) -> Iterator[None]:
    """Keep the timeout working while the function holds the GIL, as a runaway regular expression does.

    A regular expression does handle signals, so a CPU timer calls an empty handler, in which Python switches threads.
    For code that handles none, faulthandler's native thread prints the stack and ends the process.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pid = os.getpid()
    previous = signal.signal(signal.SIGVTALRM, lambda _number, _frame: None)
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1.0, 0.1)
    if timeout:
        seconds = min(timeout, threading.TIMEOUT_MAX / 2) + 1.5 * GIVE_UP_SECONDS
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        if timeout and os.getpid() == pid:  # cancelling waits for faulthandler's thread, which a forked child lacks
            faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)


def is_the_functions_fault(error: BaseException) -> bool:
    """Return whether to blame the function. Code that a grader runs may raise even SystemExit or KeyboardInterrupt."""
    if isinstance(error, KeyboardInterrupt):  # while the trainer listens for Ctrl-C, that arrives as `Interrupted`
        return signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    return not isinstance(error, InputError | Interrupted)


def _run(call: Callable[[], Any]) -> Any:
    """Call the function, in a frame that marks where the user's code begins on the stack."""
    return call()


def _raise_inside_function(_number: int, frame: FrameType | None) -> None:
    """Raise TimedOut, unless the signal arrived just after the function returned."""
    if any(caller.f_code is _run.__code__ for caller, _ in traceback.walk_stack(frame)):
        raise TimedOut


def _watch(
    name: str, thread: int, finished: threading.Event, timeout: float | None, abandon: Callable[[], None]
) -> None:
    """Warn while the function is slow, interrupt it at its timeout, and end the process if it still does not return."""
    start = time.monotonic()
    next_notice = FIRST_NOTICE_SECONDS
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
            end_abandoned_children()
            os._exit(RewardError.exit_code)
        if timeout and elapsed >= timeout:
            # This comes before the signal: once the function has killed its child, the grandchildren cannot be found.
            abandon()
            signal.pthread_kill(thread, TIMEOUT_SIGNAL)  # on every poll, since the function's clean-up may hang too


def _where(thread: int) -> str:
    """Return ", at FILE line N" for the line that the user's function has reached, or "" if that is unknown."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    inside = list(takewhile(lambda frame: frame.f_code is not _run.__code__, frames))
    if not inside:
        return ""
    outermost = inside[-1]
    if outermost.f_code.co_filename == event_loop.__file__:  # this thread only waits for an async function
        return ""
    return f", at {outermost.f_code.co_filename} line {outermost.f_lineno}"


def _say(text: str) -> None:
    """Print to standard error directly, since only rank 0 has a console."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
