"""Contain the processes and threads that a user's code starts: graders fork, keep pools, and leave work behind."""

import atexit
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.process import BaseProcess

import psutil

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
EXIT_GRACE_SECONDS = 10
PR_SET_PDEATHSIG = 1

_is_training = False
_abandoned: set[psutil.Process] = set()
_forking = threading.local()


@contextmanager
def clean_forks() -> Iterator[None]:
    """Give children forked in this context the default signal handlers, and make them die with their parent."""
    global _is_training
    _register_hooks()
    _is_training = True
    try:
        yield
    finally:
        _is_training = False
        end_abandoned_children()


def current_children() -> set[psutil.Process]:
    return set(psutil.Process().children())


def abandon_children(earlier: set[psutil.Process], thread: int | None) -> None:
    """End the children that are not among `earlier`, after a call on `thread` has timed out.

    A subprocess that the thread waits for is killed now. Any other may be a server that later calls need, so it is
    killed when the run ends.
    """
    awaited = _awaited_children(thread)
    pooled = {child.pid for child in multiprocessing.active_children()}  # their pool may serve a later run
    for child in current_children() - earlier:
        if child in awaited:
            _kill(child)
        elif child.pid not in pooled:
            _abandoned.update(_family(child))


def kill_awaited_children(thread: int | None) -> None:
    """Kill the subprocesses that this thread is waiting for."""
    for child in _awaited_children(thread):
        _kill(child)


def kill_children_given(key: str) -> None:
    """Kill the programs that were started with this key among their arguments or in their environment."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(key in text for text in (*child.cmdline(), *child.environ().values())):
                _kill(child)


def _awaited_children(thread: int | None) -> set[psutil.Process]:
    frame = sys._current_frames().get(thread or 0)
    owners = [caller.f_locals.get("self") for caller, _ in traceback.walk_stack(frame)] if frame else []
    awaited = {getattr(owner, "pid", None) for owner in owners if isinstance(owner, subprocess.Popen | BaseProcess)}
    return {child for child in current_children() if child.pid in awaited} if awaited else set()


@atexit.register
def end_abandoned_children() -> None:
    while _abandoned:
        _kill(_abandoned.pop())


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _kill(process: psutil.Process) -> None:
    for member in _family(process):
        with suppress(psutil.Error):
            member.kill()


@cache
def _register_hooks() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_unblock_signals, after_in_child=_reset_child)


def _before_fork() -> None:
    """Block the stop signals, so that a child that is terminated at once gets none before `_reset_child` has run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _is_training else ())
    _forking.is_main_thread = threading.current_thread() is threading.main_thread()


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_child() -> None:
    global _is_training
    _abandoned.clear()  # those processes belong to the parent
    if _is_training:
        _is_training = False
        # With the trainer's handlers, a signal to the child would stop the run.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # An orphan would hold the rank's sockets open, and the other ranks would never learn that the rank has died.
        # Linux sends the parent-death signal when the forking thread ends, so only the main thread's children get it.
        if sys.platform == "linux" and _forking.is_main_thread:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    _unblock_signals()


def exit_without_waiting_for_ever(code: int) -> None:
    """End the children and threads that outlast a grace period, since Python waits for all of them before it exits."""

    def watch() -> None:
        time.sleep(EXIT_GRACE_SECONDS)
        children = [child for child in multiprocessing.active_children() if not child.daemon]
        if not children and not _blocking_threads():
            return
        print("Warning: ending the processes and threads that were left running.", file=sys.stderr, flush=True)
        for child in children:
            with suppress(psutil.Error):
                _kill(psutil.Process(child.pid))
        time.sleep(1)
        if _blocking_threads():
            sys.stdout.flush()
            os._exit(code)

    threading.Thread(target=watch, daemon=True).start()


def _blocking_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()]
