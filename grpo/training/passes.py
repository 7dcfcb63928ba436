"""The passes over a batch that need no gradient, and what the learner asks of an engine."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from grpo.errors import LossError
from grpo.model.language_model import LanguageModel, ReadLogits
from grpo.model.matmul import bf16_matmul_in_fp32
from grpo.runtime.world import World
from grpo.training.batches import Batch, TokenValues, by_sample
from grpo.types import PlacedImage, Sample


class LogprobEngine(Protocol):
    """The policy, the reference or a teacher, as the learner sees it. grpo/engine implements it on DeepSpeed."""

    model: LanguageModel

    def __call__(self, samples: Sequence[Sample], temperature: float, read: ReadLogits | None = None) -> Any:
        """Return the samples' log-probs and entropies, or else what `read` makes of their logits."""

    def encode_images(self, images: Sequence[PlacedImage]) -> None: ...


class TrainingEngine(LogprobEngine, Protocol):
    sharded: bool
    is_accumulating: bool

    def set_learning_rate(self, learning_rate: float) -> None: ...
    def begin_update(self, loss_scale: float) -> None: ...
    def begin_micro_batch(self, *, is_last: bool) -> None: ...
    def backward(self, loss: Tensor) -> None: ...
    def step(self, *, dry: bool = False) -> float | None: ...


@dataclass
class ForwardPasses:
    """Divides a batch into this rank's micro-batches, and computes what an update needs to know beforehand."""

    engine: TrainingEngine
    world: World
    micro_batch_tokens: int
    filler: Sample  # a rank with nothing to do runs this, at weight 0
    check_stop: Callable[[], None] = lambda: None  # before each micro-batch

    def logprobs(self, engine: LogprobEngine, batch: Batch) -> TokenValues:
        return self._logprobs_and_entropies(engine, batch)[0]

    @torch.no_grad()
    def teacher_kl(self, batch: Batch) -> TokenValues:
        """Return the policy's KL from the teacher, whose logits the batch holds."""
        values: TokenValues = {}
        for samples in self.micro_batches(batch):
            self.check_stop()
            with bf16_matmul_in_fp32(self.engine.model):
                values |= by_sample(samples, self.forward(self.engine, samples, batch, *batch.readers(samples))[2])
        return values

    def with_entropy_mask(self, batch: Batch) -> Batch:
        """Mark the high-entropy tokens. The threshold is the whole batch's, whatever the ranks and micro-batches."""
        entropies = self._logprobs_and_entropies(self.engine, batch)[1]
        local = [value for entropy in entropies.values() for value in entropy.tolist()]
        values = np.array([value for values in self.world.gather(local) for value in values], dtype=np.float32)
        if not len(values) or not np.isfinite(values).all():  # the update will fail too, and find out why
            return replace(batch, high_entropy=None, high_entropy_tokens=None)
        threshold = float(np.quantile(values, 1 - batch.objective.top_entropy_quantile))
        masks = {sample: entropy >= threshold for sample, entropy in entropies.items()}
        return replace(batch, high_entropy=masks, high_entropy_tokens=int((values >= threshold).sum()))

    def with_expert_shares(self, batch: Batch) -> Batch:
        """Count how often the whole batch chooses each expert, whatever the ranks and micro-batches."""
        choices = torch.zeros((), dtype=torch.float64)
        tokens = 0
        for samples in self.micro_batches(batch):
            self.check_stop()
            with torch.no_grad(), bf16_matmul_in_fp32(self.engine.model), self.engine.model.recording_routing() as own:
                self.forward(self.engine, samples, batch)
            if samples:
                choices = choices + own.choices.cpu().double()
                tokens += own.tokens
        tokens = sum(self.world.gather(tokens))
        if not batch.trained:
            return batch
        if not tokens:
            raise LossError("The model returns no router logits for an auxiliary loss. Set router_aux_loss_coef to 0.")
        shares = reduce(torch.add, self.world.gather(choices)) / tokens
        return replace(batch, expert_shares=shares.to(self.world.device, torch.float32), routed_tokens=tokens)

    def micro_batches(
        self, batch: Batch, groups: Collection[int] | None = None, engine: LogprobEngine | None = None
    ) -> list[list[Sample]]:
        """Return this rank's micro-batches of these groups, or of all, with their images encoded for the engine."""
        engine = engine or self.engine
        split = partial(engine.model.split, max_tokens=self.micro_batch_tokens)
        micro_batches = batch.micro_batches(batch.group_ranks if groups is None else groups, split, self.world)
        if any(sample.images for sample in batch.trained):
            engine.encode_images([image for samples in micro_batches for sample in samples for image in sample.images])
        return micro_batches

    @torch.no_grad()
    def _logprobs_and_entropies(self, engine: LogprobEngine, batch: Batch) -> tuple[TokenValues, TokenValues]:
        logprobs: TokenValues = {}
        entropies: TokenValues = {}
        for samples in self.micro_batches(batch):
            self.check_stop()
            with bf16_matmul_in_fp32(engine.model):
                outputs = self.forward(engine, samples, batch)
            logprobs |= by_sample(samples, outputs[0])
            entropies |= by_sample(samples, outputs[1])
        return logprobs, entropies

    def forward(self, engine: LogprobEngine, samples: list[Sample], batch: Batch, *read: ReadLogits) -> Any:
        """Run a micro-batch. Unless the pass has collectives, a rank's lack of memory is raised on all ranks."""
        run = partial(engine, samples or [self.filler], batch.objective.temperature, *read)
        return run() if self.engine.sharded else self.world.together(run)
