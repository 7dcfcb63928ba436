"""The one evaluator. It samples and scores held-out rows, with the policy in training or with a loaded model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.rollout.episodes import RolloutSpec
from grpo.rollout.metrics import (
    episode_metrics,
    logged_metrics,
    reward_metrics,
    slice_metrics,
    slices_of,
    unscored_shares,
    with_more_metrics,
)
from grpo.types import EVALUATION_STREAM, Example, Group, Score, StepResult

Collect = Callable[[dict[int, Example], RolloutSpec, int], list[Group]]  # the last argument is the step
Measure = Callable[[list[Group], int], dict[str, Score]]


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model with the same random numbers each time, so a change in the result comes from the model."""

    examples: list[Example]
    collect: Collect
    prompts: PromptBuilder
    config: Config
    seed: tuple[int, ...] | None = None  # by default, the run's own stream for evaluation
    sets: dict[str, range] = field(default_factory=dict)  # named parts of the examples, which are also reported alone

    def sample(self, num_generations: int, temperature: float, step: int = 0) -> list[Group]:
        """Return a scored group for each example, on every rank."""
        seed = self.seed or (self.config.seed, EVALUATION_STREAM)
        spec = RolloutSpec.of(self.config, self.prompts, seed, num_generations, temperature)
        return self.collect(dict(enumerate(self.examples)), spec, step)

    def evaluate(self, step: int, measure_greedy: Measure | None = None) -> StepResult:
        """Average the rewards of completions sampled as in training, and with `measure_greedy` also of greedy ones."""
        sampled = self.sample(self.config.num_generations_eval, self.config.temperature, step)
        greedy = self.sample(1, 0, step) if measure_greedy else []
        metrics = _metrics(sampled, greedy, measure_greedy, step)
        for name, rows in self.sets.items():
            own = _metrics(sampled[rows.start : rows.stop], greedy[rows.start : rows.stop], measure_greedy, step)
            metrics |= {f"{name}_{key}": value for key, value in own.items()}
        metrics |= slice_metrics(sampled, self.config.slice_column)
        for name, own_groups in slices_of(greedy, self.config.slice_column).items():
            metrics[f"{name}/greedy_reward"] = reward_metrics(own_groups)["reward"]
        return StepResult(step, greedy, metrics, sampled=sampled)


def _metrics(sampled: list[Group], greedy: list[Group], measure: Measure | None, step: int) -> dict[str, Score]:
    metrics = reward_metrics(sampled)
    users_metrics = logged_metrics(sampled)
    if measure:
        metrics["greedy_reward"] = reward_metrics(greedy)["reward"]
        users_metrics |= measure(greedy, step)
    metrics |= {name: share for name, share in unscored_shares(sampled).items() if share}
    metrics |= episode_metrics(sampled)
    return with_more_metrics(metrics, users_metrics)
