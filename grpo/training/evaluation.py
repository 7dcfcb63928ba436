"""When a run evaluates, and how it ranks the result."""

from grpo.checkpoint.best_step import TRL_DEFAULT_METRICS, asked_ranking
from grpo.config.recipe import RunConfig
from grpo.config.sections import EvaluationConfig
from grpo.console import Console
from grpo.errors import RewardError, suggest
from grpo.types import Ranking, Score, TrainState


def is_due(config: RunConfig, state: TrainState, total_steps: int, *, is_requested: bool) -> bool:
    if state.evaluated_step >= state.step:
        return False
    if is_requested or (config.eval_on_start and state.step == config.start_step):
        return True
    is_at_interval = config.eval_steps > 0 and state.step % config.eval_steps == 0
    is_scheduled = is_at_interval or state.cursor.is_between_epochs or state.step == total_steps
    return is_scheduled and config.eval_on_schedule


def needs_checkpoint(config: EvaluationConfig, state: TrainState) -> bool:
    """Return whether the step that was just evaluated is a new best that must be saved."""
    if state.best_step() != state.step:
        return False
    # Step 0 is the starting model or the reference, which needs a checkpoint only if it may be exported.
    return config.saves_best_step if state.step else config.load_best_model_at_end


def ranking_for(config: EvaluationConfig, state: TrainState, metrics: dict[str, Score], console: Console) -> Ranking:
    """Return the ranking that the settings ask for. Only an evaluation shows which metrics there are."""
    asked = config.metric_for_best_model
    ranking = asked_ranking(asked, config.greater_is_better, {*metrics, state.ranking.metric})
    if ranking:
        return ranking
    problem = (
        f"metric_for_best_model is '{asked}', and the held-out metrics are {', '.join(metrics)}."
        f"{suggest(str(asked), metrics)}"
    )
    if asked not in TRL_DEFAULT_METRICS:
        raise RewardError(f"{problem} Name one of them.")
    console.warn(f"{problem} The highest reward decides the best step.", once=problem)
    return Ranking()
