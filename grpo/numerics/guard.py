"""Cure a forward pass that is not finite, or say why it cannot be cured. Ranks decide together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from grpo.console import Console
from grpo.distributed.world import World
from grpo.errors import Diagnosis, NumericalStop
from grpo.model.language_model import LanguageModel
from grpo.model.upcast import block_of, upcast, watch
from grpo.sampling.builtin import sample
from grpo.sampling.protocol import NonFiniteLogits, Request, Rollout, SamplingOptions


@dataclass
class ForwardGuard:
    models: list[LanguageModel]  # the policy first. All are widened alike, or their KL would not start at 0.
    is_fp16: bool
    widened: list[str]
    world: World
    console: Console
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext

    def add(self, model: LanguageModel) -> None:
        self.models.append(model)
        if self.is_fp16:
            upcast(model, self.widened)

    def check_weights(self) -> None:
        own = next(filter(None, (model.non_finite_weight() for model in self.models)), None)
        for name in filter(None, self.world.gather(own)):
            advice = "Check the model's files. If training caused it, resume with a lower learning_rate."
            too_large = " A weight above 65,504 does not fit fp16; use bf16 or fp32." if self.is_fp16 else ""
            raise NumericalStop(Diagnosis("weights", name, advice + too_large))

    def locate(self, model: LanguageModel, rerun: Callable[[], Any]) -> list[str]:
        """Run a failed pass again, and name the first module that is not finite on each rank."""
        self.check_weights()
        with watch(model) as found:
            rerun()
        return [name for own in self.world.gather(found) for name in own]

    def upcast_blocks_of(self, modules: list[str]) -> bool:
        """Widen the blocks that hold these modules. False if that leaves nothing new to try."""
        blocks = {block_of(self.models[0], module): module for module in modules} if self.is_fp16 else {}
        new = {block: module for block, module in blocks.items() if block not in self.widened}
        for block, module in new.items():
            self.widened.append(block)
            self.console.say(
                f"The forward pass overflowed fp16 in {module}. From now on, {block} and the residual stream after it "
                "are computed in fp32."
            )
        for model in self.models if new else ():
            upcast(model, self.widened)
        return bool(new)

    def sample(self, requests: list[Request], locations: list[str], options: SamplingOptions) -> list[list[Rollout]]:
        """This rank's rollouts, none of them drawn from broken logits. The policy's weights must be whole."""
        groups: list[list[Rollout]] = []
        failed: list[dict[str, Any]] = []

        def attempt() -> None:
            failed.clear()
            try:
                with self.interruptible():
                    groups[:] = sample(self.models[0], requests, options)
            except NonFiniteLogits as error:
                failed.append({"row": locations[error.args[0]], "prompt_ids": requests[error.args[0]].prompt_ids})

        while True:
            self.world.together(attempt)
            samples = [failure for own in self.world.gather(failed) for failure in own]
            if not samples:
                return groups
            modules = self.locate(self.models[0], lambda: self.world.together(attempt if failed else list))
            if not self.upcast_blocks_of(modules):
                advice = "The weights are finite and fp32 does not help. Remove these rows, or check the model."
                raise NumericalStop(Diagnosis("logits", next(iter(modules), None), advice, samples))
