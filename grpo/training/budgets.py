"""After running out of memory, halve a token budget that `auto` chose, and do the work again."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from grpo.checkpoint.save import Checkpointer
from grpo.console import Console
from grpo.errors import OutOfMemory
from grpo.memory.advice import Remedy, changed, remedies
from grpo.memory.estimate import Estimate
from grpo.rollout.episodes import EpisodeRunner
from grpo.runtime.lost_ranks import all_ranks_arrive
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.training.passes import ForwardPasses
from grpo.types import TrainState

T = TypeVar("T")


@dataclass
class Budgets:
    """The run's token budgets. Later checkpoints store a shrunk one, so a resume goes on with it."""

    memory: Estimate
    passes: ForwardPasses
    episodes: EpisodeRunner
    checkpoints: Checkpointer
    state: TrainState
    console: Console
    shrunk: dict[str, int] = field(default_factory=dict)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Return the result of `work`, which must change nothing that lasts before its first update."""
        while True:
            try:
                return work()
            except OutOfMemory as error:
                error.shrunk = self.shrunk
                remedy = self._remedy(error.phase)
                if remedy is None or not self._can_do_again(error.phase):
                    raise
                failed_phase = error.phase
            self._shrink(remedy.key, remedy.values[0], failed_phase)

    def _remedy(self, failed_phase: str) -> Remedy | None:
        keys = set(self.checkpoints.record.auto_budgets or ())
        if not isinstance(self.episodes.sampler, BuiltinSampler):
            keys.discard("sampler_cache_tokens")
        candidates = remedies(changed(self.memory, **self.shrunk))
        return next((remedy for remedy in candidates if remedy.key in keys and failed_phase in remedy.phases), None)

    def _can_do_again(self, failed_phase: str) -> bool:
        """Return whether all ranks have failed at the same point, and the engines are as the last step left them."""
        world = self.passes.world
        engine = self.passes.engine
        has_broken_off = engine.is_accumulating or (engine.sharded and failed_phase != "sampling")
        is_ready = self.checkpoints.can_save(self.state) and not has_broken_off
        return all_ranks_arrive(world) and all(world.gather(is_ready))

    def _shrink(self, key: str, tokens: int, failed_phase: str) -> None:
        self.console.warn(f"Out of memory in {failed_phase}. That is done again with {key} {tokens}.")
        self.shrunk[key] = tokens
        record = self.checkpoints.record
        self.checkpoints.record = replace(record, recipe=record.recipe | {key: tokens})
        if key == "micro_batch_tokens":
            self.passes.micro_batch_tokens = tokens
        sampler = self.episodes.sampler
        if isinstance(sampler, BuiltinSampler):
            cache_tokens = self.shrunk.get("sampler_cache_tokens", sampler.settings.cache_tokens)
            prefill_tokens = self.passes.micro_batch_tokens
            sampler.settings = replace(
                sampler.settings, cache_tokens=cache_tokens, prefill_tokens=prefill_tokens, keeps_addresses=False
            )
