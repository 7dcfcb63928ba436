"""Run a model over a batch: forward only, or with gradient accumulation and an optimizer step."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from grpo.device.hardware import deterministic_algorithms
from grpo.distributed.world import World
from grpo.errors import LossError
from grpo.model.language_model import LanguageModel
from grpo.model.matmul import bf16_matmul_in_fp32
from grpo.objective.loss import Loss, balancing_loss
from grpo.training.batches import Batch, TokenValues
from grpo.types import PlacedImage, Sample


class LogprobEngine(Protocol):
    """The policy or the reference, as the learner sees it. grpo/engine implements it on DeepSpeed."""

    model: LanguageModel

    def __call__(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]: ...


class TrainingEngine(LogprobEngine, Protocol):
    def encode_images(self, images: Sequence[PlacedImage]) -> None: ...
    def set_learning_rate(self, learning_rate: float) -> None: ...
    def begin_update(self, loss_scale: float) -> None: ...
    def begin_micro_batch(self, *, is_last: bool) -> None: ...
    def backward(self, loss: Tensor) -> None: ...
    def step(self, *, dry: bool = False) -> float | None: ...


@dataclass(frozen=True)
class Update:
    """The outcome of a gradient pass. All but `logprobs` is the same on every rank."""

    loss_scale: float
    grad_norm: float | None  # None if the engine refused the gradient
    sums: Counter[str]  # over tokens; also counts the micro-batches with `bad_logits` or a `bad_loss`
    logprobs: TokenValues  # from before the weights changed

    @property
    def is_finite(self) -> bool:
        return self.grad_norm is not None

    @property
    def failed_stage(self) -> Literal["logits", "loss", "gradient"]:
        if self.sums["bad_logits"]:
            return "logits"
        return "loss" if self.sums["bad_loss"] else "gradient"


@dataclass(frozen=True)
class Passes:
    engine: TrainingEngine
    world: World
    micro_batch_tokens: int
    filler: Sample  # a rank with nothing to do runs this, at weight 0
    check_stop: Callable[[], None] = lambda: None  # before each micro-batch
    deterministic: bool = False

    def logprobs(self, engine: LogprobEngine, batch: Batch) -> TokenValues:
        return self._logprobs_and_entropies(engine, batch)[0]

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
        for samples in self._micro_batches(batch, batch.group_ranks):
            self.check_stop()
            with torch.no_grad(), bf16_matmul_in_fp32(self.engine.model), self.engine.model.recording_routing() as own:
                self.engine(samples or [self.filler], batch.objective.temperature)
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

    def update(self, batch: Batch, loss_scale: float) -> Update:
        """Accumulate the batch's gradient and step the optimizer. A non-finite gradient changes nothing."""
        return self._gradient_pass(batch, batch.group_ranks, loss_scale, dry=False)

    def dry_update(self, batch: Batch, groups: Collection[int], loss_scale: float) -> Update:
        """Test whether the gradient of these groups is finite, without applying it."""
        return self._gradient_pass(batch, groups, loss_scale, dry=True)

    def _micro_batches(self, batch: Batch, groups: Collection[int]) -> list[list[Sample]]:
        """Return this rank's micro-batches, with their images encoded."""
        split = partial(self.engine.model.split, max_tokens=self.micro_batch_tokens)
        micro_batches = batch.micro_batches(groups, split, self.world)
        if any(sample.images for sample in batch.trained):
            self.engine.encode_images(
                [image for samples in micro_batches for sample in samples for image in sample.images]
            )
        return micro_batches

    @torch.no_grad()
    def _logprobs_and_entropies(self, engine: LogprobEngine, batch: Batch) -> tuple[TokenValues, TokenValues]:
        logprobs: TokenValues = {}
        entropies: TokenValues = {}
        for samples in self._micro_batches(batch, batch.group_ranks):
            self.check_stop()
            with bf16_matmul_in_fp32(engine.model):
                outputs = engine(samples or [self.filler], batch.objective.temperature)
            logprobs |= _by_sample(samples, outputs[0])
            entropies |= _by_sample(samples, outputs[1])
        return logprobs, entropies

    def _gradient_pass(self, batch: Batch, groups: Collection[int], loss_scale: float, *, dry: bool) -> Update:
        micro_batches = self._micro_batches(batch, groups)
        sums: dict[str, Tensor] = {}
        by_sample: TokenValues = {}
        errors: list[LossError] = []
        self.engine.begin_update(loss_scale)
        for index, samples in enumerate(micro_batches):
            self.check_stop()
            self.engine.begin_micro_batch(is_last=index == len(micro_batches) - 1)
            with deterministic_algorithms(self.deterministic), bf16_matmul_in_fp32(self.engine.model):
                logprobs, new_sums = self._forward_backward(batch, samples, errors)
            by_sample |= _by_sample(samples, logprobs)
            for key, value in new_sums.items():
                sums[key] = sums.get(key, 0) + value.double()
        grad_norm = self.engine.step(dry=dry)
        if grad_norm is None and (error := self.world.first(errors[0] if errors else None)):
            raise error
        totals: Counter[str] = Counter()
        for rank_sums in self.world.gather({key: value.item() for key, value in sums.items()}):
            totals.update(rank_sums)
        return Update(loss_scale, grad_norm, totals, by_sample)

    def _forward_backward(
        self, batch: Batch, samples: list[Sample], errors: list[LossError]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        with nullcontext() if batch.expert_shares is None else self.engine.model.recording_routing() as routing:
            logprobs, entropy = self.engine(samples or [self.filler], batch.objective.temperature)
        try:
            loss, sums = _loss(batch, samples, logprobs, entropy) if samples else (logprobs.sum() * 0, {})
        except LossError as error:  # the other ranks wait in this backward pass, so it runs, and is then refused
            errors.append(error)
            loss, sums = logprobs.sum() * torch.nan, {}
        if routing and samples and batch.expert_shares is not None:
            aux_loss = balancing_loss(routing.probabilities, batch.expert_shares, batch.routed_tokens)
            loss = loss + batch.objective.router_aux_loss_coef * aux_loss
            sums["aux_loss"] = aux_loss.detach()
        bad_logits, bad_loss = ~logprobs.isfinite().all(), ~loss.isfinite()
        if entropy.requires_grad:  # ZeRO-3's ranks must run the same hooks, also where the loss has no use for it
            loss = loss + entropy.sum() * 0
        # Clipping can hide a non-finite value from the gradient. A NaN makes the engine refuse it, without a host sync.
        self.engine.backward(loss * torch.where(bad_logits | bad_loss, torch.nan, 1.0))
        return logprobs, sums | {"loss": loss.detach(), "bad_logits": bad_logits, "bad_loss": bad_loss}


def _loss(batch: Batch, samples: list[Sample], logprobs: Tensor, entropy: Tensor) -> Loss:
    inputs = batch.loss_inputs(samples, logprobs, entropy)
    loss, sums = batch.objective.loss(inputs)
    sums |= {"entropy": entropy.detach().sum(), "tokens": torch.tensor(len(entropy))}
    if inputs.sampler_logprobs is not None:
        sums["sampler_gap"] = (logprobs.detach() - inputs.sampler_logprobs).abs().sum()
    return loss, sums


def _by_sample(samples: list[Sample], logprobs: Tensor) -> TokenValues:
    if not samples:
        return {}
    return dict(zip(samples, logprobs.detach().split([sample.num_loss_tokens for sample in samples]), strict=True))
