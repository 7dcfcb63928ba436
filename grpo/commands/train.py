"""`grpo train`: from the user's arguments to a finished run, or to a stop that says why."""

import gc
import os
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from grpo.checkpoint import resume
from grpo.checkpoint.format import list_checkpoints
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.console import Console
from grpo.device.hardware import native_precisions
from grpo.device.phases import phase
from grpo.distributed.children import clean_forks
from grpo.distributed.lost_ranks import explaining_lost_ranks
from grpo.engine.launch import joined_world
from grpo.errors import GrpoError, InputError, Interrupted, OutOfMemory
from grpo.functions import forgetting_instances
from grpo.memory.advice import first_remedy, remedies
from grpo.sampling.vllm import backend
from grpo.training.build import build_and_train
from grpo.training.plan import make_plan


def train_command(arguments: Arguments) -> Path:
    """Train, and return the folder of the trained model. The run's memory is freed, also after an error."""
    try:
        with forgetting_instances():
            return _train(arguments)
    except (GrpoError, Interrupted, KeyboardInterrupt) as error:
        # These need no traceback. One traceback would hold the model for as long as a notebook keeps the error.
        error.__context__ = None
        raise error.with_traceback(None) from None
    finally:
        gc.collect()  # the engine is held by reference cycles


def _train(arguments: Arguments) -> Path:
    with joined_world() as world, explaining_lost_ranks(world), clean_forks(), ExitStack() as stack:
        console = Console(sys.stdout, silent=world.rank > 0)
        folder = RunFolder(resume.output_folder(arguments), console)
        arguments = replace(arguments, flags=arguments.flags | {"output_dir": str(folder.path)})
        world.on_rank0(lambda: stack.enter_context(folder.locked()))
        if not all(world.gather(os.path.isdir(folder.path) and ".lock" in os.listdir(folder.path))):
            raise InputError(f"Not every rank can see {folder.path}. Put output_dir on a file system that all share.")
        resumed = world.on_rank0(lambda: resume.find_checkpoint(arguments.resume, folder, console))
        stored = world.on_rank0(lambda: resume.stored_settings(resumed, arguments.resume))
        settings = resolve(arguments, native_precisions(world.device), stored, world.size)
        console.say("\n".join(settings.notes))
        backend.prepare_machine(settings.config, world, console)
        plan = make_plan(settings, world, world.size, resumed.record if resumed else None)
        console.say("\n".join(plan.describe()))
        for warning in plan.memory_warnings:
            console.warn(warning)
        state = world.on_rank0(lambda: resume.starting_state(resumed, plan.record, plan.total_steps, console))
        try:
            with phase("a check or a save"):  # every other phase names itself
                return build_and_train(plan, state, resumed, folder, world, console, stack)
        except OutOfMemory as error:
            checkpoints = list_checkpoints(folder.path) or ([resumed.path] if resumed else [])
            newest = checkpoints[-1] if checkpoints else None
            flags = first_remedy(error.phase, remedies(plan.memory, has_begun=bool(newest)))
            raise InputError(_out_of_memory_message(error, flags, newest)) from None


def _out_of_memory_message(error: OutOfMemory, flags: str, newest: Path | None) -> str:
    if error.checkpoint:
        saved = "The last finished step is saved."
    else:
        saved = f"Nothing more was saved; the newest checkpoint is {newest.name}." if newest else "Nothing was saved."
    resume_flag = f"--resume {shlex.quote(str(newest or 'auto'))}"
    if not flags:
        return f"Out of memory in {error.phase}. {saved} Use more or larger devices, and add: {resume_flag}"
    return f"Out of memory in {error.phase}. {saved} Add to the same command: {flags} {resume_flag}"
