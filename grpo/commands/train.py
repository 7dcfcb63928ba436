"""From the user's arguments to a finished run, or to a stop that says why."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from grpo.checkpoint import resume
from grpo.checkpoint.format import Checkpoint
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.save import save_checkpoint
from grpo.config.resolve import Arguments, resolve
from grpo.console import Console
from grpo.distributed.hardware import is_out_of_memory, native_precisions
from grpo.engine.launch import join_world
from grpo.errors import InputError, Interrupted, NumericalStop, RewardError, first_line
from grpo.files import to_json, write_text
from grpo.reporting.report import render_report
from grpo.training import loop
from grpo.training.plan import make_plan
from grpo.training.run import Run


def train_command(arguments: Arguments) -> Path:
    """Returns the folder of the trained model."""
    world = join_world()
    console = Console(sys.stdout, silent=world.rank > 0)
    folder = RunFolder(resume.output_folder(arguments))
    arguments = replace(arguments, flags=arguments.flags | {"output_dir": str(folder.path)})
    with ExitStack() as stack:
        world.on_rank0(lambda: stack.enter_context(folder.locked()))
        if not all(world.gather(os.path.isdir(folder.path) and ".lock" in os.listdir(folder.path))):
            raise InputError(f"Not every rank can see {folder.path}. Put output_dir on a file system that all share.")
        found = world.on_rank0(lambda: resume.find_checkpoint(arguments.resume, folder, console))
        settings = resolve(arguments, native_precisions(world.device), found.state if found else None)
        console.say("\n".join(settings.notes))
        plan = make_plan(settings, world, world.size)
        console.say("\n".join(plan.describe()))
        if warning := plan.memory_warning(len(plan.prompts.encode(plan.data.example(0).row["prompt"]))):
            console.warn(warning)
        progress = world.on_rank0(lambda: resume.starting_progress(plan, found, console))
        try:
            run = Run(plan, progress, world, console)
            if found:
                resume.restore(run, found)
            world.on_rank0(lambda: _prepare_folder(run, found))
            with run.stop.listening(), run.trackers.opened(plan.config, progress.step), _reported(run):
                return _train_or_explain(run)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise _out_of_memory(error, plan.config.micro_batch_tokens, plan.config.sampler_cache_tokens) from None


@contextmanager
def _reported(run: Run) -> Iterator[None]:
    """Write the report however the run ends. Failing to must not hide why it ended."""
    try:
        yield
    finally:
        if run.world.rank == 0:
            try:
                write_text(run.folder.path / "report.html", render_report([run.folder.path]))
                run.console.say(f"Report: {run.folder.path / 'report.html'}")
            except Exception as error:
                run.console.warn(f"The report was not written: {first_line(error)}")


def _prepare_folder(run: Run, found: Checkpoint | None) -> None:
    folder, progress = run.folder, run.progress
    if found and not found.path.parent.samefile(folder.path):
        folder.adopt(found)
    for note in folder.rewind(
        step=progress.step,
        warm_step=progress.warm_step,
        evaluated_step=progress.evaluated_step,
        checkpoint_name=progress.checkpoint_name,
    ):
        run.console.say(note)
    write_text(folder.path / "recipe.yaml", yaml.safe_dump(run.config.stored(), allow_unicode=True, sort_keys=False))
    write_text(folder.path / "ds_config.json", to_json(run.plan.settings.resolved_ds_config(), indent=2))


def _train_or_explain(run: Run) -> Path:
    """Each of these exceptions is raised on all ranks at once, so they can still save together."""
    try:
        return loop.train(run)
    except (Interrupted, RewardError):
        run.console.say("Stopping. Saving the last finished step.")
        run.console.say(f"Go on with: --resume {save_checkpoint(run)}")
        raise
    except NumericalStop as stop:
        finished, diagnosis = run.finished, stop.diagnosis
        diagnosis.step = (finished.warm_step if finished.warming else finished.step) + 1
        if finished.warming:
            diagnosis.advice = f"This is a step of the warm start. {diagnosis.advice}"
        path = run.folder.path / "diagnosis.json"
        run.world.on_rank0(lambda: write_text(path, to_json(asdict(diagnosis), indent=1)))
        run.console.say(f"Stopping. Wrote {path}")
        if diagnosis.stage != "weights" and run.can_save:
            save_checkpoint(run)
        raise


def _out_of_memory(error: BaseException, micro_batch_tokens: int | str, cache_tokens: int | str) -> InputError:
    phase = next(iter(getattr(error, "__notes__", [])), "loading the model")
    fix = {
        "sampling": f"Lower sampler_cache_tokens (now {cache_tokens}).",
        "loading the model": "Use a higher ZeRO stage, optimizer offload, more ranks or lora_rank.",
    }.get(phase, f"Lower micro_batch_tokens (now {micro_batch_tokens}), or set gradient_checkpointing.")
    again = "Add that to the same command, with `--resume auto` if it has no --resume."
    return InputError(f"Out of memory in {phase}. {fix} {again}")
