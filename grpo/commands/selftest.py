"""`grpo selftest`: check that the trainer works on these devices, and print a table for a bug report."""

import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import torch

from grpo.commands.train import train_command
from grpo.console import Console, number
from grpo.engine.launch import joined_world
from grpo.errors import SelftestFailed
from grpo.model.loading import open_model
from grpo.runtime.hardware import native_precisions, unused_gpu_warning
from grpo.runtime.world import World
from grpo.selftest import Result
from grpo.selftest.paths import check_paths
from grpo.selftest.random_model import SHAPES, save_random_model
from grpo.selftest.runs import Runs


def selftest_command(model: str | None) -> None:
    with joined_world() as world, ExitStack() as stack:
        console = Console(sys.stdout, silent=world.rank > 0)
        folder = Path(world.on_rank0(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-selftest-"))))
        console.say(_describe_machine(world))
        warning = unused_gpu_warning(world.device)
        if warning:
            console.warn(warning)
        failures = 0
        for index, result in enumerate(_results(model, folder, world)):
            if index == 0:
                console.say("\n| Check | Precision | Result | Tokens/s | Note |\n|---|---|---|---|---|")
            speed = number(result.tokens_per_second, ".0f")
            note = result.note.replace("|", "/")
            console.say(f"| {result.check} | {result.precision} | {result.outcome} | {speed} | {note} |")
            failures += result.outcome == "FAILED"
    if failures:
        raise SelftestFailed(f"{failures} check(s) failed. Please report that, with all of the output above.")
    console.say("\nNo check failed.")


def _results(model: str | None, folder: Path, world: World) -> Iterator[Result]:
    """Check the fast paths, on the user's model at a run's precision if one is named. Then train a random model."""
    precisions = native_precisions(world.device)
    shape = SHAPES["tiny" if world.device.type == "cpu" else "small"]
    files = world.together(lambda: open_model(model)) if model else None
    world.on_rank0(lambda: save_random_model(folder / "model", shape))
    files = files or world.together(lambda: open_model(str(folder / "model")))
    if model:
        precisions = precisions[:1]
    for precision in precisions:
        yield from check_paths(files, precision, world)
    yield from Runs(train_command, folder / "model", folder, world).check(precisions[0])


def _describe_machine(world: World) -> str:
    device = world.device.type
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability(world.device)
        device = f"{torch.cuda.get_device_name(world.device)} (sm_{major}{minor}, CUDA {torch.version.cuda})"
    packages = ", ".join(f"{name} {version(name)}" for name in ("grpo", "torch", "transformers", "deepspeed"))
    devices = ", ".join(dict.fromkeys(world.gather(device)))
    return f"{world.size} rank(s) on {devices}, {platform.machine()}\nPython {platform.python_version()}, {packages}"
