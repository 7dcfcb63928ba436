"""The dynamic loss scale of fp16 training."""

from dataclasses import dataclass
from itertools import chain, repeat

from grpo.console import Console
from grpo.types import ScaleState

# At this scale a gradient of 1 is fp16's smallest normal number. What still overflows is not the scale's fault.
LOWEST_SCALE = 2.0**-14
HIGHEST_SCALE = 2.0**100


@dataclass(frozen=True)
class ScaleRule:
    """The settings of a DeepSpeed config's `fp16` block, under their names there."""

    loss_scale: float = 0  # above 0: every update starts at this scale
    initial_scale_power: float = 16
    loss_scale_window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: float = LOWEST_SCALE

    def start(self) -> ScaleState:
        return ScaleState(float(self.loss_scale or max(2.0**self.initial_scale_power, self.min_loss_scale)))

    def retry_scales(self, state: ScaleState) -> list[float]:
        """Return the scales to try one update at. Each try costs a whole pass, so the gaps between them grow."""
        scales = [state.scale]
        divisors = chain([2, 2, 4, 4], repeat(16))
        while scales[-1] > LOWEST_SCALE:  # even below `min_loss_scale`, since the alternative is to lose the step
            scales.append(max(scales[-1] / next(divisors), LOWEST_SCALE))
        return scales

    def after(self, state: ScaleState, applied_at: float) -> ScaleState:
        """Return the state after an update was applied at one of its `retry_scales`."""
        if self.loss_scale:
            return state
        if applied_at < state.scale:
            near_miss = applied_at * 2 >= state.scale and state.overflows + 1 < self.hysteresis
            if near_miss:
                return ScaleState(state.scale, overflows=state.overflows + 1)
            return ScaleState(float(max(applied_at, self.min_loss_scale)))
        if state.clean_updates + 1 >= self.loss_scale_window:
            return ScaleState(min(state.scale * 2, HIGHEST_SCALE))
        overflows = 0 if self.consecutive_hysteresis else state.overflows
        return ScaleState(state.scale, state.clean_updates + 1, overflows)


class LossScaler:
    """A run's loss scale. In bf16 and fp32 it is always 1, and the state is kept for a resume in fp16."""

    def __init__(self, rule: ScaleRule, state: ScaleState, console: Console, *, is_fp16: bool) -> None:
        self.rule = rule
        self.state = state
        self.console = console
        self.is_fp16 = is_fp16

    @property
    def scale(self) -> float:
        return self.state.scale if self.is_fp16 else 1.0

    def retry_scales(self) -> list[float]:
        return self.rule.retry_scales(self.state) if self.is_fp16 else [1.0]

    def update(self, applied_at: float) -> None:
        if not self.is_fp16:
            return
        self.state = self.rule.after(self.state, applied_at)
        if applied_at < self.rule.min_loss_scale:
            self.console.warn(
                f"The update applied only at loss scale {applied_at:g}, below fp16.min_loss_scale. "
                "Remove that key from the DeepSpeed config to spare such steps their replays.",
                once="min_loss_scale",
            )
