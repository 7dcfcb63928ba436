"""`learning_rate: auto`: choose the rate so that each step moves the policy by a target KL divergence.

After each step, the learner measures the KL between the policy before and after. The controller scales the peak rate
towards the target, within bounds that follow from the model's size and the run's length. The schedule then shapes that
peak as it shapes a fixed one. docs/step.md gives the reasons for each number.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from grpo.objective.loss import k3
from grpo.types import RateState

# Public recipes train all weights of a 7B model at about these rates. Smaller models take more, by the square root.
RECIPE_WEIGHTS = 7e9
RECIPE_RATE = 1e-6
RECIPE_STEPS = 1000
RECIPE_WARM_START_RATE = 2e-5
LORA_FACTOR = 10
MAX_WARM_START_RATE = 5e-4

SHORT_RUN_STEPS = 50  # a run of up to so many steps has the highest target and the highest cap
SHORT_RUN_TARGET = 0.03  # nats for each token
# The few tokens of a short completion share this many nats, up to a limit for each.
COMPLETION_TARGET = 2.0
MAX_TOKEN_TARGET = 0.1
SEARCH_STEPS = 5  # the first measured steps, in which the rate moves faster
ROUNDING_KL = {"fp32": 0.0, "fp16": 2e-5, "bf16": 1e-3}  # what is measured when the policy has hardly moved


def usual_rate(weights: int, *, is_lora: bool) -> float:
    """Return the rate that public recipes use in long runs of a model with so many weights."""
    return _two_digits(RECIPE_RATE * _size_factor(weights, is_lora))


def usual_warm_start_rate(weights: int, *, is_lora: bool) -> float:
    return _two_digits(min(RECIPE_WARM_START_RATE * _size_factor(weights, is_lora), MAX_WARM_START_RATE))


def movement(old_logprobs: Tensor, new_logprobs: Tensor) -> float:
    """Return the sum of the tokens' KL estimates. A rise counts as an equal fall does, and so at most linearly.

    The step was trained on these very tokens, so it may lift a rare one by many nats, which k3 would exponentiate.
    """
    return k3(-(new_logprobs - old_logprobs).abs()).double().sum().item()


@dataclass(frozen=True)
class RateController:
    """Adapts the peak learning rate. It is a pure function of numbers that all ranks share."""

    usual_rate: float
    steps: int  # of the whole run, with any earlier schedules
    precision: str
    updates_per_step: int = 1

    def target_kl(self, completion_tokens: float) -> float:
        """Return the KL of a step at the schedule's peak. Longer runs and longer completions take smaller steps."""
        short_run_target = min(max(COMPLETION_TARGET / completion_tokens, SHORT_RUN_TARGET), MAX_TOKEN_TARGET)
        return short_run_target * math.sqrt(SHORT_RUN_STEPS / max(self.steps, SHORT_RUN_STEPS))

    @property
    def highest_rate(self) -> float:
        """The rate at which this run's updates add up to those of a public recipe. A long run gets the recipe's."""
        updates = min(max(self.steps * self.updates_per_step, SHORT_RUN_STEPS), RECIPE_STEPS)
        return _two_digits(self.usual_rate * RECIPE_STEPS / updates)

    @property
    def first_rate(self) -> float:
        """The geometric mean of the usual rate and the highest, since a short run has no steps to spend on a search."""
        return _two_digits(math.sqrt(self.usual_rate * self.highest_rate))

    def peak(self, state: RateState | None) -> float:
        """Return the next step's peak rate. The bounds apply here too, since a resume may change the run's length."""
        return self._bounded(state.peak) if state else self.first_rate

    def adapted(
        self, state: RateState | None, rate: float, update_kl: float | None, completion_tokens: float
    ) -> RateState | None:
        """Return the state after a step at this rate. A step that was not measured, or flat, says nothing."""
        if update_kl is None:
            return state
        peak = self.peak(state)
        measured_steps = state.measured_steps if state else 0
        scheduled_share = (rate / peak) ** 2  # KL grows as the rate's square
        target = self.target_kl(completion_tokens) * scheduled_share + ROUNDING_KL[self.precision]
        shortfall = target / update_kl if update_kl else math.inf
        if measured_steps < SEARCH_STEPS:
            factor = min(max(shortfall**0.5, 0.25), 3.0)
        else:
            factor = min(max(shortfall**0.25, 0.5), 1.5)
        return RateState(self._bounded(_two_digits(peak * factor)), measured_steps + 1)

    def _bounded(self, rate: float) -> float:
        lowest_rate = _two_digits(self.highest_rate * SHORT_RUN_STEPS / RECIPE_STEPS)  # in a short run, the usual rate
        return min(max(rate, lowest_rate), self.highest_rate)


def _size_factor(weights: int, is_lora: bool) -> float:
    return math.sqrt(RECIPE_WEIGHTS / weights) * (LORA_FACTOR if is_lora else 1)


def _two_digits(rate: float) -> float:
    """Round a rate, so that the last bits of a KL, which differ between layouts, seldom change it."""
    return float(f"{rate:.1e}")
