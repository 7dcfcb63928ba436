"""Everything besides tensors that a run carries from one step to the next."""

from dataclasses import dataclass, field
from typing import Any

from grpo.data.cursor import Cursor
from grpo.numerics.loss_scale import ScaleState

# With the seed, these key the separate streams of randomness.
TRAINING, WARM_START, EVALUATION = range(3)


@dataclass
class Progress:
    loss_scale: ScaleState
    step: int = 0  # finished GRPO steps
    warm_step: int = 0  # finished supervised steps
    warming: bool = False  # until the warm start has ended and left its reference
    evaluated_step: int = -1
    updates: int = 0  # AdamW's count at the end of the last step
    cursor: Cursor = Cursor()
    warm_cursor: Cursor = Cursor()
    widened: list[str] = field(default_factory=list)
    failed_steps: int = 0  # in a row, with an update that could not be applied
    flat_steps: int = 0  # in a row, with mostly flat groups

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        nested: dict[str, Any] = {"loss_scale": ScaleState, "cursor": Cursor, "warm_cursor": Cursor}
        return cls(**{key: nested[key](**value) if key in nested else value for key, value in saved.items()})

    @property
    def checkpoint_name(self) -> str:
        return f"checkpoint-warm-{self.warm_step}" if self.warming else f"checkpoint-{self.step}"
