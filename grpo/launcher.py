"""The launcher processes above this rank. The shell is none: under `nohup`, a run outlives it."""

from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import psutil

LAUNCHER_NAMES = {
    "deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner", "torchrun", "torch.distributed.run",
}  # fmt: skip


@cache
def launchers() -> list[psutil.Process]:
    """Call this first before the slow imports: a launcher that has died can no longer be found."""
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
