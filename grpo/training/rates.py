"""Each GRPO step's learning rate, fixed or adaptive, and when the policy's movement is measured."""

from statistics import fmean

from grpo.config.recipe import RunConfig
from grpo.objective.adaptive_rate import RateController
from grpo.objective.schedule import learning_rate
from grpo.types import RateState, Sample, TrainState

FIXED_RATE_INTERVAL = 5  # at a fixed rate only the verdict needs `update_kl`, so it is measured every so many steps


class LearningRates:
    """The rates of one run. `usual_rate` is that of public recipes for a model of its size."""

    def __init__(self, config: RunConfig, total_steps: int, usual_rate: float) -> None:
        self.config = config
        self.total_steps = total_steps
        updates_per_step = config.num_iterations * config.num_mini_batches
        # At a fixed rate, the controller only tells the verdict what `auto` would allow.
        self.controller = RateController(usual_rate, total_steps, config.precision, updates_per_step)
        self.adapts = config.adapts_learning_rate

    def next_rate(self, state: TrainState) -> float:
        peak = self.controller.peak(state.rate) if self.adapts else self.config.learning_rate
        return learning_rate(peak, self.config, state.step, self.total_steps)

    def measures_next_step(self, state: TrainState) -> bool:
        is_due = self.adapts or state.step % FIXED_RATE_INTERVAL == 0
        return is_due and self.next_rate(state) > 0

    def after_next_step(self, state: TrainState, samples: list[Sample], update_kl: float | None) -> RateState | None:
        if not self.adapts:
            return state.rate
        lengths = [sample.num_loss_tokens for sample in samples if sample.num_loss_tokens]
        return self.controller.adapted(state.rate, self.next_rate(state), update_kl, fmean(lengths or [1]))

    def describe(self) -> str:
        config = self.config
        if not self.adapts:
            return f"{config.learning_rate:g}, {config.lr_scheduler_type}"
        controller = self.controller
        return f"auto, from {controller.first_rate:g} and up to {controller.highest_rate:g}, {config.lr_scheduler_type}"
