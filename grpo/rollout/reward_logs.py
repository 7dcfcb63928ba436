"""The arguments that TRL gives a reward besides the data: `trainer_state`, `log_metric` and `log_extra`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from grpo.rollout.whole_groups import first_copies
from grpo.types import Rollout


@dataclass(frozen=True)
class TrainerState:
    global_step: int  # how many steps the sampling weights had finished
    max_steps: int
    epoch: float


class RewardLogs:
    """Collects what the rewards log about some rollouts."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def log_extra(self, order: list[int], column: str, values: Any) -> None:
        """Log a value for each completion of a call. `order` holds the index of each one's rollout."""
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        if len(values) != len(order):
            raise ValueError(f"log_extra got {len(values)} values of '{column}' for {len(order)} completions")
        values = first_copies(values, order)
        self._columns[str(column)] = [v if type(v) in (str, int, float, bool, type(None)) else str(v) for v in values]

    def attached_to(self, rollout: Rollout, index: int) -> Rollout:
        return replace(
            rollout,
            logged_metrics={name: fmean(values) for name, values in self._metrics.items()},
            extras={column: values[index] for column, values in self._columns.items()},
        )
