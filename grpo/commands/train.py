"""`grpo train`: from the user's arguments to a finished run, or to a stop that says why."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from grpo.checkpoint import resume
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.recipe import Config
from grpo.config.resolve import Arguments
from grpo.console import Console
from grpo.distributed.hardware import native_precisions
from grpo.distributed.phases import phase
from grpo.engine.launch import joined_world
from grpo.errors import InputError, OutOfMemory
from grpo.training.build import build_and_train
from grpo.training.plan import make_plan


def train_command(arguments: Arguments) -> Path:
    """Returns the folder of the trained model."""
    with joined_world() as world, ExitStack() as stack:
        console = Console(sys.stdout, silent=world.rank > 0)
        folder = RunFolder(resume.output_folder(arguments))
        arguments = replace(arguments, flags=arguments.flags | {"output_dir": str(folder.path)})
        world.on_rank0(lambda: stack.enter_context(folder.locked()))
        if not all(world.gather(os.path.isdir(folder.path) and ".lock" in os.listdir(folder.path))):
            raise InputError(f"Not every rank can see {folder.path}. Put output_dir on a file system that all share.")
        resumed = world.on_rank0(lambda: resume.find_checkpoint(arguments.resume, folder, console))
        settings = resume.resolve_settings(arguments, native_precisions(world.device), resumed)
        console.say("\n".join(settings.notes))
        plan = make_plan(settings, world, world.size)
        console.say("\n".join(plan.describe()))
        if warning := plan.memory_warning(plan.first_prompt_tokens):
            console.warn(warning)
        state = world.on_rank0(lambda: resume.starting_state(resumed, plan.record, plan.total_steps, console))
        try:
            with phase("a check or a save"):  # every other phase names itself
                return build_and_train(plan, state, resumed, folder, world, console)
        except OutOfMemory as error:
            raise InputError(_out_of_memory_advice(error.phase, plan.config)) from None


def _out_of_memory_advice(phase_name: str, config: Config) -> str:
    if phase_name == "sampling":
        fix = f"Lower sampler_cache_tokens (now {config.sampler_cache_tokens})."
    elif phase_name in ("reference", "update"):
        fix = f"Lower micro_batch_tokens (now {config.micro_batch_tokens}), or set gradient_checkpointing."
    else:
        fix = "Use a higher ZeRO stage, optimizer offload, more ranks or lora_rank."
    again = "Add that to the same command, with `--resume auto` if it has no --resume."
    return f"Out of memory in {phase_name}. {fix} {again}"
