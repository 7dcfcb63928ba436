"""Work out what the folders of older formats did not record."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from grpo.checkpoint.log_gaps import as_ranges
from grpo.config.recipe import Config
from grpo.config.tags import Tag
from grpo.files import is_log_line, read_log
from grpo.types import Cursor, Rollout, StoredBatch, TrainState

PENDING = "pending.json"
SHAPE_OF_A_BATCH = ("data", "shuffle_dataset", "prompts_per_step", "num_generations", "dynamic_sampling_rounds")
COMPARED_VALUES = 2**14  # of each tensor


def with_held_out_rewards(progress: dict[str, Any], run: Path) -> dict[str, Any]:
    """Bring the `progress` of format 1 or 2 up to date. They left the held-out rewards in the run's eval.jsonl."""
    progress, last = dict(progress), progress["evaluated_step"]
    lines = [line for line in read_log(run / "eval.jsonl") if is_log_line(line)]  # it may be the user's own data
    rewards = {line["step"]: line.get("reward") for line in lines if line["step"] <= last}
    if "best_eval_reward" in progress:  # format 2 has it. The log may be gone, or date from different rewards
        best, best_step, since = map(progress.pop, ("best_eval_reward", "best_eval_step", "evals_since_best"))
        later = {step: reward for step, reward in rewards.items() if step > best_step}
        if best is None or len(later) != since:
            later = dict.fromkeys(range(last - since + 1, last + 1))
        if best is None:
            return progress | {"held_out_rewards": later}
        worse = {step: mean for step, mean in rewards.items() if step < best_step and mean is not None and mean < best}
        rewards = worse | {best_step: best} | later
    return progress | {"held_out_rewards": rewards}


def implied_logs(state: TrainState) -> dict[str, str]:
    """Return the steps that the logs must have held when a checkpoint of format 1 to 3 was saved."""
    evaluated = {*state.held_out_values, state.evaluated_step} - {-1}
    return {
        "metrics.jsonl": as_ranges(range(1, state.step + 1)),
        "eval.jsonl": as_ranges(evaluated),
        "warm_start.jsonl": as_ranges(range(1, state.warm_step + 1)),
    }


def stored_batch(checkpoint: Path) -> StoredBatch | None:
    """Return the next step's rollouts, which formats 2 and 3 hold under `overlap_rollouts`."""
    if not (checkpoint / PENDING).is_file():
        return None
    content = json.loads((checkpoint / PENDING).read_bytes())
    rollouts = {int(draw): list(map(_rollout, group)) for draw, group in content["rollouts"].items()}
    postponed = {int(draw): Cursor(**origin) for draw, origin in content["cursor"].pop("postponed", {}).items()}
    return StoredBatch(rollouts, Cursor(**content["cursor"], postponed=postponed), content["seconds"])


def outdates_stored_batch(key: str) -> bool:
    """Return whether a change of this setting changes what a step samples, or how it is scored."""
    return Config.has_tag(key, Tag.HELD_OUT) or key in SHAPE_OF_A_BATCH


def _rollout(stored: dict[str, Any]) -> Rollout:
    sequences = ("prompt_ids", "completion_ids", "loss_mask", "sampler_logprobs", "images")
    as_tuples: dict[str, Any] = {key: tuple(stored.get(key, ())) for key in sequences}
    return Rollout(**stored | as_tuples)


def was_exported_from(checkpoint: Path, run: Path, precision: str) -> bool | None:
    """Return whether a run's final model has a checkpoint's weights, or None if they have no tensor to compare.

    Before format 4, final/ did not record its step. Under LoRA, adapter/ was written with it, and stands in for it.
    """
    is_lora = (checkpoint / "adapter_config.json").is_file()
    exported = defaultdict(list)
    for kind, values in _samples(run / ("adapter" if is_lora else "final"), "fp32" if is_lora else precision):
        exported[kind].append(values)
    matches = [
        any(map(values.equal, exported[kind]))
        for kind, values in _samples(checkpoint, "fp32" if is_lora else precision)
        if kind in exported
    ]
    return all(matches) if matches else None


def _samples(folder: Path, precision: str) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each weight's kind and first values. The kind leaves out the name's start, which an export may change."""
    from grpo.runtime.hardware import DTYPES  # it imports torch, which reading a run's logs does not need

    for path in folder.glob("*model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                kind = (*name.split(".")[-2:], *tensor.shape)
                yield kind, tensor.flatten()[:COMPARED_VALUES].to(DTYPES[precision], copy=True)
