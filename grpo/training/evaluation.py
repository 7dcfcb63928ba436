"""When a run evaluates, and what it does with the result."""

from dataclasses import dataclass, replace

from grpo.checkpoint.best_step import TRL_DEFAULT_METRICS, asked_ranking
from grpo.checkpoint.save import Checkpointer
from grpo.distributed.signals import StopSignal
from grpo.errors import RewardError, suggest
from grpo.evaluation.evaluator import Evaluator
from grpo.numerics.guard import ForwardGuard
from grpo.reporting.dispatch import Callbacks
from grpo.rollout.rewards import Scorer
from grpo.types import Group, Ranking, Score, TrainState


@dataclass(frozen=True)
class Evaluations:
    evaluator: Evaluator
    metrics: Scorer
    guard: ForwardGuard
    stop_signal: StopSignal
    callbacks: Callbacks
    checkpoints: Checkpointer
    total_steps: int

    def run_if_due(self, state: TrainState) -> None:
        if not self._is_due(state):
            return
        config, result = self.evaluator.config, self.evaluator.evaluate(state.step, self._measure)
        state.finish_evaluation(self._ranking(state, result.metrics), result.metrics, self.guard.upcast_blocks)
        self.callbacks.call("on_evaluate", replace(result, metrics=result.metrics | {"best_step": state.best_step()}))
        # Step 0 is the starting model or the reference, which needs a checkpoint only if it may be exported.
        if state.best_step() == state.step and (
            config.saves_best_step if state.step else config.load_best_model_at_end
        ):
            self.checkpoints.save(state)

    def _ranking(self, state: TrainState, metrics: dict[str, Score]) -> Ranking:
        """Return the ranking that the settings ask for. Only an evaluation shows which metrics there are."""
        config, asked = self.evaluator.config, self.evaluator.config.metric_for_best_model
        if ranking := asked_ranking(asked, config.greater_is_better, {*metrics, state.ranking.metric}):
            return ranking
        problem = (
            f"metric_for_best_model is '{asked}', and the held-out metrics are {', '.join(metrics)}."
            f"{suggest(str(asked), metrics)}"
        )
        if asked not in TRL_DEFAULT_METRICS:
            raise RewardError(f"{problem} Name one of them.")
        self.callbacks.console.warn(f"{problem} The highest reward decides the best step.", once=problem)
        return Ranking()

    def _is_due(self, state: TrainState) -> bool:
        config, is_requested = self.evaluator.config, self.callbacks.take_request("evaluation")
        if is_requested and not self.evaluator.examples:
            self.callbacks.console.warn("A callback asks for an evaluation, and no rows are held out.", once="no rows")
        if not self.evaluator.examples or state.evaluated_step >= state.step:
            return False
        is_at_interval = config.eval_steps > 0 and state.step % config.eval_steps == 0
        is_scheduled = is_at_interval or state.cursor.is_between_epochs or state.step == self.total_steps
        return is_requested or (is_scheduled and config.eval_on_schedule)

    def _measure(self, groups: list[Group], step: int) -> dict[str, Score]:
        def measure() -> dict[str, Score]:
            with self.stop_signal.interruptible():
                return self.metrics.measure(groups, step)

        return self.stop_signal.world.on_rank0(measure)
