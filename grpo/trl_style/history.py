"""A run's metrics as a TRL script reads them: in `state.log_history`, and in the `logs` that callbacks get."""

import math
from pathlib import Path
from typing import Any

from grpo.files import read_log
from grpo.rollout.metrics import finite_mean

TRL_NAMES = {
    "completion_length": "completions/mean_length", "truncated": "completions/clipped_ratio",
    "flat_groups": "frac_reward_zero_std", "clipped": "clip_ratio/region_mean", "seconds": "step_time",
}  # fmt: skip
Line = dict[str, Any]
START = {"step": 0, "epoch": 0.0}  # the line of an evaluation before the first step


def with_trl_names(metrics: Line, prefix: str = "") -> Line:
    """Return the metrics under their own names, and also under TRL's."""
    more = {TRL_NAMES[key]: metrics[key] for key in TRL_NAMES if key in metrics}
    more |= {f"{key}/mean": value for key, value in metrics.items() if "rewards/" in key}
    for key, value in metrics.items():
        if key.startswith("reward_std/"):
            more[f"rewards/{key.removeprefix('reward_std/')}/std"] = value
    return {prefix + key: value for key, value in (metrics | more).items()}


def read_history(run: Path, updates_per_step: int, *, with_start: bool) -> list[Line]:
    """Return a line for each step, which also holds any evaluation after it. `with_start` adds that of step 0."""
    evaluations = {line.pop("step"): line for line in read_log(run / "eval.jsonl")}
    start = [with_trl_names(evaluations[0], "eval_") | START] if with_start and 0 in evaluations else []
    return start + [
        with_trl_names(line)
        | with_trl_names(evaluations.get(line["step"], {}), "eval_")
        | {"step": line["step"] * updates_per_step}
        for line in read_log(run / "metrics.jsonl")
    ]


def mean_line(lines: list[Line]) -> Line:
    """Average the steps since the last log, as TRL does. A figure that no step has is left out."""
    means = {key: finite_mean([line.get(key) for line in lines]) for key in lines[-1] if key != "step"}
    latest = {key: lines[-1][key] for key in ("epoch", "learning_rate")}
    return {key: value for key, value in (means | latest).items() if value is not None}


def summary(lines: list[Line]) -> Line:
    loss = finite_mean([line["loss"] for line in lines])
    seconds = sum(line["seconds"] for line in lines)
    return {"train_loss": math.nan if loss is None else loss, "train_runtime": seconds}
