"""Move the reference of the KL term towards the policy, for `sync_ref_model`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from grpo.checkpoint.shards import has_shards, read_shards
from grpo.config.recipe import RunConfig
from grpo.engine.engine import FrozenEngine
from grpo.engine.optimizer import OptimizerState
from grpo.model.rounding import round_stochastically


@dataclass
class ReferenceSync:
    """Moves the reference as in TR-DPO, https://arxiv.org/abs/2404.09656. Once it has moved, checkpoints hold it."""

    policy: OptimizerState
    config: RunConfig
    resumed: Path | None
    has_moved: bool = field(init=False)
    engine: FrozenEngine | None = None

    def __post_init__(self) -> None:
        self.has_moved = bool(self.config.beta and self.resumed and has_shards(self.resumed, "reference"))

    def attach(self, engine: FrozenEngine) -> None:
        """Take the reference once it is loaded, and bring it to where the resumed checkpoint had it."""
        for name, value in self.weights() or ():
            engine.load_weight(name, value)
        self.engine = engine

    def move_if_due(self, step: int) -> None:
        if not (self.engine and self.config.sync_ref_model) or step % self.config.ref_model_sync_steps:
            return
        for name, master in self.policy.masters():
            if name in self.policy.trained_names:
                weight = self.engine.weight(name)
                moved = weight.to(master.device, master.dtype).lerp(master, self.config.ref_model_mixup_alpha)
                # The reference has no fp32 copy, so with the same noise each time, a small move would never add up.
                self.engine.load_weight(name, round_stochastically(moved, weight.dtype, draw=step))
        self.has_moved = True

    def weights(self) -> Iterator[tuple[str, Tensor]] | None:
        """Return the weights that a checkpoint must hold, or None if they are still the starting model's."""
        if not self.has_moved:
            return None
        engine = self.engine
        if engine:
            return ((name, engine.weight(name)) for name in sorted(self.policy.trained_names))
        return read_shards(Path(str(self.resumed)), "reference")
