"""From a command's arguments to a `Trainer`: join the ranks, lock the folder, resolve the settings and plan the run."""

import gc
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from grpo.checkpoint import resume
from grpo.checkpoint.format import Checkpoint, list_checkpoints
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.console import Console
from grpo.engine.launch import joined_world
from grpo.errors import GrpoError, InputError, Interrupted, OutOfMemory
from grpo.functions import forgetting_instances
from grpo.memory.advice import changed, first_remedy, remedies
from grpo.runtime.children import clean_forks
from grpo.runtime.hardware import keeping_all_freed_memory, native_precisions
from grpo.runtime.lost_ranks import explaining_lost_ranks
from grpo.runtime.phases import phase
from grpo.runtime.world import World
from grpo.sampling.choose import backend_for
from grpo.trainer import Trainer
from grpo.training.plan import Plan, make_plan

T = TypeVar("T")


def with_trainer(arguments: Arguments, use: Callable[[Trainer], T], *, is_quiet: bool = False) -> T:
    """Make the run's trainer, and return what `use` returns. The run's memory is then freed, also after an error."""
    try:
        with forgetting_instances():
            return _run(arguments, use, is_quiet)
    except (GrpoError, Interrupted, KeyboardInterrupt) as error:
        # These need no traceback. One traceback would hold the model for as long as a notebook keeps the error.
        error.__context__ = None
        raise error.with_traceback(None) from None
    finally:
        gc.collect()  # the engine is held by reference cycles


def _run(arguments: Arguments, use: Callable[[Trainer], T], is_quiet: bool) -> T:
    with joined_world() as world, explaining_lost_ranks(world), clean_forks(), ExitStack() as stack:
        console = Console(sys.stdout, silent=is_quiet or world.rank > 0)
        folder = RunFolder(resume.output_folder(arguments), console)
        _lock(folder, world, stack)
        resumed = world.on_rank0(lambda: resume.find_checkpoint(arguments.resume, folder, console))
        plan = _plan(arguments.with_flags(output_dir=str(folder.path)), resumed, world, console)
        start = world.on_rank0(lambda: resume.starting_point(resumed, plan.record, plan.total_steps, console))
        if world.device.type == "cpu" and plan.memory.is_roomy:
            stack.enter_context(keeping_all_freed_memory())
        try:
            with phase("a check or a save"):  # every other phase names itself
                return use(Trainer(plan, start, folder, world, console, stack))
        except OutOfMemory as error:
            checkpoints = list_checkpoints(folder.path) or ([resumed.path] if resumed else [])
            newest = checkpoints[-1] if checkpoints else None
            memory = changed(plan.memory, **error.shrunk or {})
            flags = first_remedy(error.phase, remedies(memory, has_begun=bool(newest)))
            raise InputError(_out_of_memory_message(error, flags, newest)) from None


def _lock(folder: RunFolder, world: World, stack: ExitStack) -> None:
    world.on_rank0(lambda: stack.enter_context(folder.locked()))
    sees_lock = os.path.isdir(folder.path) and ".lock" in os.listdir(folder.path)
    if not all(world.gather(sees_lock)):
        raise InputError(f"Not every rank can see {folder.path}. Put output_dir on a file system that all share.")


def _plan(arguments: Arguments, resumed: Checkpoint | None, world: World, console: Console) -> Plan:
    stored = world.on_rank0(lambda: resume.stored_settings(resumed, arguments.resume))
    settings = resolve(arguments, native_precisions(world.device), stored, world.size)
    console.say("\n".join(settings.notes))
    backend = world.together(lambda: backend_for(settings.config))
    backend.prepare_machine(world, console)
    plan = make_plan(settings, world, world.size, resumed.record if resumed else None)
    console.say("\n".join(plan.describe()))
    for warning in plan.memory_warnings:
        console.warn(warning)
    return plan


def _out_of_memory_message(error: OutOfMemory, flags: str, newest: Path | None) -> str:
    if error.checkpoint:
        saved = "The last finished step is saved."
    else:
        saved = f"Nothing more was saved; the newest checkpoint is {newest.name}." if newest else "Nothing was saved."
    resume_flag = f"--resume {shlex.quote(str(newest or 'auto'))}"
    if not flags:
        return f"Out of memory in {error.phase}. {saved} Use more or larger devices, and add: {resume_flag}"
    return f"Out of memory in {error.phase}. {saved} Add to the same command: {flags} {resume_flag}"
