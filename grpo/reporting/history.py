"""The logged steps and evaluations of a run's current schedule, and the summaries that a diagnosis reads."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Self

from grpo.config.recipe import RunConfig
from grpo.files import read_log
from grpo.reporting.change import MIN_STEPS, Change, change_of_steps
from grpo.reporting.logs import Log
from grpo.types import TrainState

WINDOW_SHARE = 0.2  # of the steps, which stand for the run's start or its end


@dataclass(frozen=True)
class History:
    config: RunConfig
    steps: Log
    evaluations: Log = field(default_factory=list)
    held_out_rows: int = 1

    @classmethod
    def read(cls, folder: Path, config: RunConfig, state: TrainState, held_out_rows: int = 1) -> Self:
        """Read those of a run's logged steps and evaluations that can be compared with each other."""
        began = max(config.start_step, state.task_changed_after)
        steps = [line for line in read_log(folder / "metrics.jsonl") if line["step"] > began]
        evaluated = {step for step in state.held_out_values if step >= config.start_step}
        evaluations = [line for line in read_log(folder / "eval.jsonl") if line["step"] in evaluated]
        return cls(config, steps, evaluations, held_out_rows)

    @property
    def window(self) -> int:
        return max(MIN_STEPS, round(WINDOW_SHARE * len(self.steps)))

    def values(self, key: str, steps: Log | None = None) -> list[float]:
        """Return a metric's values in these steps, or in all. A step without a value is left out."""
        return [line[key] for line in (self.steps if steps is None else steps) if line.get(key) is not None]

    def late(self, key: str) -> float | None:
        """Return a metric's mean over the last steps."""
        values = self.values(key, self.steps[-self.window :])
        return fmean(values) if values else None

    def change(self, key: str) -> Change | None:
        """Compare a metric's first steps with its last. Return None if the run is too short for that."""
        values = self.values(key)
        if len(values) < 2 * self.window:
            return None
        return change_of_steps(values[: self.window], values[-self.window :])

    def weights(self) -> dict[str, float]:
        """Return each reward function's weight, by its key in the log."""
        keys = [key for key in self.steps[-1] if key.startswith("rewards/")] if self.steps else []
        return dict.fromkeys(keys, 1.0) | dict(zip(keys, self.config.reward_weights or (), strict=False))

    def height(self, reward: float) -> float | None:
        """Place a reward between the run's lowest, 0, and its highest, 1. Return None if all rewards were equal."""
        minima = sorted(self.values("reward_min"))
        if len(minima) >= 2 * MIN_STEPS:
            del minima[0]  # one rare penalty must not make every other reward look high
        lowest = min(minima, default=0.0)
        highest = max(self.values("reward_max"), default=0.0)
        return (reward - lowest) / (highest - lowest) if highest > lowest else None
