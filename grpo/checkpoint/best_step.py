"""The best step: which held-out metric decides it, which checkpoint holds it, and which scores count after a resume."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from grpo.checkpoint.format import Checkpoint, best_saved_step, list_checkpoints, verify
from grpo.checkpoint.log_gaps import as_ranges
from grpo.config.recipe import Config
from grpo.console import Console, number
from grpo.errors import InputError
from grpo.files import read_log, to_json
from grpo.specs import Spec
from grpo.types import Ranking, TrainState

TRL_DEFAULT_METRICS = ("loss", "eval_loss")  # evaluation here has no loss, so the reward stands in for these


def asked_ranking(metric: str | None, greater_is_better: bool | None, names: Collection[str]) -> Ranking | None:
    """Find the metric among the names, also in TRL's spelling, such as `eval_rewards/exact/mean`."""
    if metric is None:
        metric = "teacher_kl" if "teacher_kl" in names and not any("rewards/" in name for name in names) else "reward"
    spellings = (metric, metric.removeprefix("eval_"), metric.removeprefix("eval_").removesuffix("/mean"))
    for name in spellings:
        if name in names:
            if greater_is_better is None:
                greater_is_better = not name.endswith(("loss", "teacher_kl"))
            return Ranking(name, greater_is_better)
    return None


def best_checkpoint(state: TrainState, run: Path) -> Path | None:
    """Return the best of the run's checkpoints whose step was evaluated."""
    step = best_saved_step(state, list_checkpoints(run))
    return None if step is None else run / f"checkpoint-{step}"


def verify_best(best: Path) -> None:
    """Raise unless the best checkpoint's weights can become the final model."""
    advice = (
        "load_best_model_at_end needs it. Restore that file. Or move the folder away, so that the next best checkpoint "
        "is taken, or set load_best_model_at_end to false. Then resume."
    )
    verify(best, advice, model_only=True)


def describe_best_step(state: TrainState, run: Path) -> str:
    step = state.best_step() or 0
    saved = best_checkpoint(state, run)
    text = f"The best step is {step}, with a held-out {state.ranking.metric} of {number(state.held_out_values[step])}."
    if saved and saved.name == f"checkpoint-{step}":
        return f"{text} It is saved in {saved}"
    if not step:
        return f"{text} That is the model that GRPO started from."
    return f"{text} It has no checkpoint; set metric_for_best_model to save each new best."


def without_scores(state: TrainState, cause: str, console: Console, last_step: int) -> TrainState:
    """Forget the scores up to `last_step`, which later ones cannot be compared with."""
    kept = {step: value for step, value in state.held_out_values.items() if step > last_step}
    if len(kept) < len(state.held_out_values):
        console.say(f"Since {cause} changed, the held-out scores up to step {last_step} no longer count for the best.")
    return replace(state, held_out_values=kept)


def ranked_anew(state: TrainState, resumed: Checkpoint, recipe: dict[str, Any]) -> TrainState:
    """If a resume asks for a different ranking, rank the evaluations so far by it, from the run's log.

    Raise if the new ranking needs lines that the log has lost.
    """
    log = resumed.path.parent / "eval.jsonl"
    lines = {line["step"]: line for line in read_log(log) if line.get("step") in state.held_out_values}
    names = {state.ranking.metric}.union(*lines.values())
    metric = recipe["metric_for_best_model"]
    ranking = asked_ranking(metric, recipe["greater_is_better"], names)
    if ranking and ranking.metric == state.ranking.metric:
        return replace(state, ranking=ranking)
    is_new_metric = metric != resumed.record.recipe.get("metric_for_best_model") and metric not in TRL_DEFAULT_METRICS
    lost = state.held_out_values.keys() - lines.keys()
    if lost and (ranking or is_new_metric):
        raise InputError(
            f"{log} lacks step {as_ranges(lost)}, so the evaluations cannot be ranked by {metric or 'reward'}. Restore "
            f"the file, or set metric_for_best_model to {state.ranking.metric}, whose values the checkpoint holds."
        )
    if ranking is None:
        return state
    return replace(state, ranking=ranking, held_out_values={step: lines[step].get(ranking.metric) for step in lines})


def with_metric_functions(state: TrainState, config: Config, sets: Collection[str], console: Console) -> TrainState:
    """Record the run's metric functions. If one was edited or dropped, forget the scores that it may have given."""
    metrics = zip(config.metrics, config.stored()["metrics"], strict=True)
    digests = [_digest(Spec.of(metric), stored) for metric, stored in metrics]
    if set(state.metric_functions or ()) - set(digests):
        state = replace(state, metrics_changed_after=state.evaluated_step)
    state = replace(state, metric_functions=digests)
    if _is_a_reward(state.ranking.metric, sets):
        return state
    return without_scores(state, "a function in `metrics`", console, state.metrics_changed_after)


def _digest(spec: Spec, stored: Any) -> str:
    """Hash a function's name, source and arguments. The arguments come from its `stored` setting, as plain values."""
    arguments = stored.get("args") if isinstance(stored, dict) else None
    return xxhash.xxh3_64_hexdigest(ascii([spec.name, to_json(arguments or {}), spec.source()]).encode())


def _is_a_reward(metric: str, sets: Collection[str]) -> bool:
    """Return whether the metric is a mean of the rewards: over all rows, a named set or a slice."""
    names = [metric, *(metric.removeprefix(f"{name}_") for name in sets)]
    return any("rewards/" in name or name.rpartition("/")[2] in ("reward", "greedy_reward") for name in names)
