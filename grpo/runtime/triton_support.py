"""Whether Triton can launch a kernel here. It compiles a C extension for that, at run time."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path


def has_triton() -> bool:
    return triton_problem() is None


def triton_problem() -> str | None:
    """Return what Triton lacks, and how to get it."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton finds no C compiler. Install gcc"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return f"Triton's C compiler finds no Python.h. On Ubuntu, install python{sysconfig.get_python_version()}-dev"
    return None


def avoid_unusable_triton() -> None:
    """Keep torch's own operators working. From 2.13, it runs some in Triton without asking whether that can compile."""
    overrides = sys.modules.get("torch._native.triton_utils")
    if overrides and not has_triton():
        overrides.deregister_op_overrides()
