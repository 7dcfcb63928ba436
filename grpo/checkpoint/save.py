"""Write a run's checkpoints, its reference and its final model."""

import copy
import time
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from grpo.checkpoint import format as checkpoint
from grpo.checkpoint.shards import new_folder, refuse_non_finite, write_shards
from grpo.distributed.hardware import DTYPES
from grpo.files import to_json, writing
from grpo.model import lora
from grpo.training.run import Run

TASK_KEYS = (
    "prepare", "system_prompt", "rewards", "reward_weights", "metrics", "max_prompt_length", "max_completion_length",
)  # fmt: skip


def save_if_due(run: Run, step: int) -> None:
    config = run.config
    overdue = config.save_minutes and run.world.gather(time.monotonic() - run.saved_at)[0] >= 60 * config.save_minutes
    if overdue or (config.save_steps and step % config.save_steps == 0):
        save_checkpoint(run)


def save_checkpoint(run: Run) -> Path:
    """Save the last finished step, unless it is saved already."""
    path, plan, world = run.folder.path / run.finished.checkpoint_name, run.plan, run.world
    if world.on_rank0(path.exists):
        return path
    state = {
        "format_version": checkpoint.FORMAT_VERSION,
        "progress": asdict(run.finished),
        "recipe": run.config.stored(),
        "ds_config": plan.settings.stored_ds_config(),
        "data_fingerprint": plan.data.fingerprint,
        "model_fingerprint": plan.model_fingerprint,
    }

    @writing(path)
    def finish() -> None:
        (draft / checkpoint.STATE).write_text(to_json(state, indent=1), encoding="utf-8")
        checkpoint.seal(draft)
        run.folder.sync_logs()

    with new_folder(path, world) as draft:
        _write_trained(run, draft, torch.float32)
        write_shards(draft, "optimizer", run.engine.state.moments(), world)
        world.on_rank0(finish)
    if limit := run.config.save_total_limit:
        world.on_rank0(writing(path)(lambda: checkpoint.prune(run.folder.path, limit, run.folder.held_out_rewards())))
    run.saved_at = time.monotonic()
    run.console.say(f"Saved {path}")
    return path


def save_reference(run: Run) -> None:
    """Stored once for the run, even with beta 0, since a resumed run may raise it."""
    with new_folder(run.folder.path / "reference", run.world) as draft:
        _write_trained(run, draft, DTYPES[run.config.precision])
        run.world.on_rank0(writing(draft)(lambda: checkpoint.seal(draft)))


def save_final(run: Run) -> Path:
    """In the run's precision; but a model that overflows fp16 is stored in fp32, so that it works anywhere."""
    overflows = run.guard.is_fp16 and run.progress.widened
    dtype, state = torch.float32 if overflows else DTYPES[run.config.precision], run.engine.state
    weights = state.masters()
    if run.config.lora_rank:
        adapter = _adapter(run, torch.float32)
        with new_folder(run.folder.path / "adapter", run.world) as draft:
            _write_adapter(run, draft, adapter)
        weights = lora.merged(run.engine.model, state.working_weights(), adapter)
    with new_folder(run.folder.path / "final", run.world) as draft:
        _write_model(run, draft, weights, dtype)
    return run.folder.path / "final"


def _write_trained(run: Run, folder: Path, dtype: torch.dtype) -> None:
    """The weights that train: the whole model, or the adapter."""
    if run.config.lora_rank:
        _write_adapter(run, folder, _adapter(run, dtype))
    else:
        _write_model(run, folder, run.engine.state.masters(), dtype)


def _adapter(run: Run, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: weight.to("cpu", dtype) for name, weight in run.engine.state.masters()}


def _write_adapter(run: Run, folder: Path, weights: dict[str, Tensor]) -> None:
    @writing(folder)
    def write() -> None:
        refuse_non_finite(weights)
        lora.save_adapter(folder, run.engine.model, weights, run.config.model)
        _write_prompting(run, folder)

    run.world.on_rank0(write)


def _write_model(run: Run, folder: Path, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """A folder that `AutoModelForCausalLM.from_pretrained` loads."""
    lm = run.engine.model.lm
    persistent = lm.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in lm.named_buffers() if name in persistent]
    write_shards(folder, "model", chain(((name, own.to(dtype)) for name, own in weights), buffers), run.world)
    config = copy.deepcopy(lm.config)
    config.dtype = dtype
    run.world.on_rank0(writing(folder)(lambda: config.save_pretrained(folder)))
    run.world.on_rank0(writing(folder)(lambda: _write_prompting(run, folder)))


def _write_prompting(run: Run, folder: Path) -> None:
    """The tokenizer, the stop tokens, and the task that `grpo generate` prompts the model with."""
    generation = copy.deepcopy(run.plan.files.generation_config)
    generation.eos_token_id = list(run.plan.prompts.stop_ids) or None
    generation.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some that load well
    run.plan.files.tokenizer.save_pretrained(folder)
    task = {key: value for key, value in run.config.stored().items() if key in TASK_KEYS}
    task |= {"text_prompts": isinstance(run.plan.data.example(0).row["prompt"], str), "widened": run.finished.widened}
    (folder / "task.json").write_text(to_json(task, indent=1), encoding="utf-8")
