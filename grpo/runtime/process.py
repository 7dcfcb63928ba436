"""Set up a process before its slow imports: enable huge pages, and find its rank and its launchers."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import psutil

from grpo.runtime.slurm import slurm_variables

LAUNCHER_NAMES = {
    "deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner", "torchrun", "torch.distributed.run",
    "accelerate", "accelerate.commands.launch",
}  # fmt: skip
_exit_hooks: list[Callable[[], None]] = []


def prepare_process() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors; torch reads it only once
    os.environ.update(slurm_variables())
    launchers()  # fill the cache now, since a launcher that dies during the imports could no longer be found


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these environment variables temporarily, so that a program that calls the trainer gets its own back."""
    replaced = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(replaced)


def on_leaving(hook: Callable[[], None]) -> None:
    """Call a hook that needs all ranks when the process ends. Later hooks run first."""
    _exit_hooks.append(atexit.register(hook))


def leave_alone() -> None:
    """Drop the hooks of `on_leaving` after a failure, since another rank may never join them."""
    while _exit_hooks:
        atexit.unregister(_exit_hooks.pop())


@cache
def launchers() -> list[psutil.Process]:
    """Return the launcher processes above this rank. The shell does not count: under `nohup`, a run outlives it."""
    return list(takewhile(_is_launcher, psutil.Process().parents()))


def launcher_has_died() -> bool:
    try:
        return any(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in launchers())
    except psutil.NoSuchProcess:
        return True


def _is_launcher(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(word).name in LAUNCHER_NAMES for word in process.cmdline()[:4])
    return False
