"""The best step: which held-out metric decides it, which checkpoint holds it, and which scores count after a resume."""

from collections.abc import Collection
from pathlib import Path

from grpo.checkpoint.format import best_saved_step, list_checkpoints, verify
from grpo.console import number
from grpo.types import Ranking, TrainState

TRL_DEFAULT_METRICS = ("loss", "eval_loss")  # evaluation here has no loss, so the reward stands in for these


def asked_ranking(metric: str | None, greater_is_better: bool | None, names: Collection[str]) -> Ranking | None:
    """Find the metric among the names, also in TRL's spelling, such as `eval_rewards/exact/mean`."""
    metric = metric or "reward"
    spellings = (metric, metric.removeprefix("eval_"), metric.removeprefix("eval_").removesuffix("/mean"))
    for name in spellings:
        if name in names:
            if greater_is_better is None:
                greater_is_better = not name.endswith("loss")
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
