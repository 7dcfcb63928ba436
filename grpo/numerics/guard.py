"""Find where a forward pass stops being finite, and upcast that block. Ranks decide together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from grpo.console import Console
from grpo.errors import Diagnosis, NumericalStop
from grpo.model.language_model import LanguageModel
from grpo.model.upcast import block_of, upcast, watch
from grpo.runtime.world import World


class ForwardGuard:
    """Watches the policy and the reference for values that are not finite, and keeps the list of upcast blocks."""

    def __init__(
        self, policy: LanguageModel, upcast_blocks: Iterable[str], world: World, console: Console, *, is_fp16: bool
    ) -> None:
        self.policy = policy
        self.world = world
        self.console = console
        self.is_fp16 = is_fp16
        self.upcast_blocks = tuple(upcast_blocks)
        self._models: list[LanguageModel] = []
        self.add(policy)

    def add(self, model: LanguageModel) -> None:
        """Guard a model, and upcast the same blocks as in the policy. Otherwise the KL would not start at 0."""
        self._models.append(model)
        if self.is_fp16:
            upcast(model, self.upcast_blocks)

    def restore(self, upcast_blocks: Iterable[str]) -> None:
        """Upcast the blocks that had overflowed when a checkpoint was saved."""
        self.upcast_blocks = tuple(upcast_blocks)
        if self.is_fp16:
            upcast(self.policy, self.upcast_blocks)

    def check_weights(self) -> None:
        """Stop the run on all ranks if a weight of a guarded model is not finite on any."""
        broken = None
        for model in self._models:
            broken = broken or model.non_finite_weight()
        name = self.world.first(broken)
        if name:
            advice = "Check the model's files. If training caused it, resume with a lower learning_rate."
            too_large = " A weight above 65,504 does not fit fp16; use bf16 or fp32." if self.is_fp16 else ""
            raise NumericalStop(Diagnosis("weights", name, advice + too_large))

    @contextmanager
    def watching(self, model: LanguageModel) -> Iterator[list[str]]:
        """Watch a rerun of a failed pass. Afterwards the yielded list names each rank's first non-finite module."""
        self.check_weights()
        modules: list[str] = []
        with watch(model) as found:
            yield modules
        modules += [name for names in self.world.gather(found) for name in names]

    def locate(self, model: LanguageModel, rerun: Callable[[], Any]) -> list[str]:
        with self.watching(model) as modules:
            rerun()
        return modules

    def upcast_blocks_of(self, modules: list[str]) -> bool:
        """Compute the blocks that hold these modules in fp32. Return False if that leaves nothing new to try."""
        if not self.is_fp16:
            return False
        blocks = {block_of(self.policy, module): module for module in modules}
        new_blocks = [block for block in blocks if block not in self.upcast_blocks]
        for block in new_blocks:
            self.console.say(
                f"The forward pass overflowed fp16 in {blocks[block]}. From now on, {block} and the residual stream "
                "after it are computed in fp32."
            )
        self.upcast_blocks += tuple(new_blocks)
        for model in self._models:
            upcast(model, self.upcast_blocks)
        return bool(new_blocks)
