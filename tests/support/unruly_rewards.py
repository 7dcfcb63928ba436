"""Rewards that behave as graders of generated code do: they fork, exit, hang and edit what they are given."""

import asyncio
import ctypes
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

KEPT = []


def grade(token_ids):
    return (sum(token_ids) * 37 + len(token_ids)) % 101 / 100


def _forked_pool(_inputs):
    with multiprocessing.get_context("fork").Pool(2) as workers:  # leaving the block terminates the workers
        assert workers.map(grade, [[1]]) == [grade([1])]


def _spawned_pool(_inputs):
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        assert workers.map(grade, [[1]]) == [grade([1])]


def _terminated_child(_inputs):
    for wait in (0, 0.05):  # at once, and when it is surely running
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(wait)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM


def _child_that_exits(_inputs):
    if not (pid := os.fork()):
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def _kept_pool(_inputs):
    KEPT.append(ProcessPoolExecutor(2, multiprocessing.get_context("fork")))
    assert KEPT[-1].submit(grade, [1]).result() == grade([1])


def _work_left_running(_inputs):
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
    threading.Thread(target=time.sleep, args=(600,)).start()


def _edit(inputs):
    for values in inputs:
        for value in values:
            if isinstance(value, list):
                if isinstance(value[0], dict):
                    value[0]["content"] = "edited"
                value.reverse()
        values.clear()


def _raise(error):
    raise error


def _hang_and_catch_exceptions(_inputs):
    while True:
        try:
            time.sleep(600)
        except Exception:
            continue


def _hang_in_a_pool(_inputs):
    with multiprocessing.get_context("fork").Pool(1) as workers:
        workers.map(time.sleep, [600])


def _hang_and_catch_everything(_inputs):
    while True:
        try:
            time.sleep(600)
        except BaseException:
            continue


def _sleep_while_another_thread_takes_a_signal(_inputs):
    threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
    time.sleep(600)


HARMLESS = {
    "forked pool": _forked_pool,
    "spawned pool": _spawned_pool,
    "terminated child": _terminated_child,
    "child that exits": _child_that_exits,
    "kept pool": _kept_pool,
    "work left running": _work_left_running,
    "edit": _edit,
}
FATAL = {
    "raise": lambda _: _raise(ValueError("no grade")),
    "exit": lambda _: sys.exit(),
    "keyboard interrupt": lambda _: _raise(KeyboardInterrupt()),
    "cancelled": lambda _: _raise(asyncio.CancelledError()),
    "hang": _hang_and_catch_exceptions,
    "hang in a pool": _hang_in_a_pool,
    "hang in a regex": lambda _: re.match("(a+)+$", "a" * 60 + "b"),
}
SIGNALLED = {"signal to another thread": _sleep_while_another_thread_takes_a_signal}
BEYOND_SAVING = {
    "hang in native code": lambda _: ctypes.PyDLL(None).system(b"sleep 20"),  # keeps the interpreter's lock
    "hang for good": _hang_and_catch_everything,
    "killed": lambda _: os.kill(os.getpid(), signal.SIGKILL),
}


def scripted(prompts, completions, completion_ids, step):
    """Does what the file named by SCRIPT lists, as [step, rank, action], and scores as `toy_rewards.scatter` does."""
    scores = list(map(grade, completion_ids))
    for at_step, rank, action in json.loads(Path(os.environ["SCRIPT"]).read_text()):
        if (at_step, rank) == (step, int(os.environ["RANK"])):
            (HARMLESS | FATAL | SIGNALLED | BEYOND_SAVING)[action]([prompts, completions, completion_ids])
    return scores
