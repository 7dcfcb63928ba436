"""Take a measurement in a new process, so that earlier ones leave nothing in its memory or its caches."""

import json
import os
import resource
import subprocess
import sys
from typing import Any, NoReturn

from bin.benchmarks.workloads import ROOT

MARKER = "RESULT "


def in_new_process(name: str, arguments: list[str], environment: dict[str, str]) -> Any:
    """Run bin/benchmark.py with these arguments, and return the result that it prints. Exit if it prints none."""
    command = [sys.executable, str(ROOT / "bin" / "benchmark.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if MARKER not in done.stdout:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.partition(MARKER)[2])


def print_result(result: Any) -> None:
    print(MARKER + json.dumps(result), flush=True)


def exit_with_result(result: Any) -> NoReturn:
    """Print the result and end the process at once, before the trainer saves. Saving is no part of a step."""
    print_result(result)
    os._exit(0)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
