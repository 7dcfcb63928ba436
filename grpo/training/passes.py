"""One pass of a model over a step's samples: without a gradient, or with one and an optimizer step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.engine.engine import FrozenEngine
from grpo.model.packing import Pair
from grpo.objective.loss import Loss, LossInputs
from grpo.training.batches import Sample, by_sample, loss_inputs, micro_batches
from grpo.training.run import Run


@dataclass(frozen=True)
class Objective:
    loss: Callable[[LossInputs], Loss]
    learning_rate: float
    temperature: float


@dataclass(frozen=True)
class Attempt:
    """The outcome of a pass. All but `logprobs` is the same on every rank."""

    grad_norm: float | None  # None if the engine refused the gradient
    sums: Counter[str]  # over tokens; also counts the micro-batches with `bad_logits` or a `bad_loss`
    logprobs: dict[Sample, Tensor]


def _batches(run: Run, samples: list[Sample]) -> list[tuple[list[Sample], list[Pair]]]:
    """A rank with nothing to do runs a stub of a real pair, at weight 0."""
    batches = micro_batches(samples, int(run.config.micro_batch_tokens), run.world, packed=run.engine.model.packed)
    stub = run.plan.stub
    return [(batch, [sample.pair for sample in batch] or [stub]) for batch in batches]


@torch.no_grad()
def forward_pass(run: Run, model: FrozenEngine, samples: list[Sample], temperature: float) -> dict[Sample, Tensor]:
    logprobs: dict[Sample, Tensor] = {}
    for batch, pairs in _batches(run, samples):
        run.check_stop()
        logprobs |= by_sample(batch, model(pairs, temperature)[0])
    return logprobs


def gradient_pass(run: Run, samples: list[Sample], objective: Objective, scale: float, *, dry: bool = False) -> Attempt:
    engine, batches = run.engine, _batches(run, samples)
    sums: dict[str, Tensor] = {}
    kept: dict[Sample, Tensor] = {}
    engine.begin_update(objective.learning_rate, scale)
    for index, (batch, pairs) in enumerate(batches):
        run.check_stop()
        engine.begin_micro_batch(is_last=index == len(batches) - 1)
        logprobs, entropy = engine(pairs, objective.temperature)
        loss, parts = objective.loss(loss_inputs(batch, logprobs)) if batch else (logprobs.sum() * 0, {})
        bad_logits, bad_loss = ~logprobs.isfinite().all(), ~loss.isfinite()
        # Clipping can hide a broken value from the gradient. This makes the engine refuse it, without a host sync.
        engine.backward(loss * torch.where(bad_logits | bad_loss, torch.nan, 1.0))
        parts |= {"loss": loss.detach(), "bad_logits": bad_logits, "bad_loss": bad_loss}
        if batch:
            parts |= {"entropy": entropy.sum(), "tokens": torch.tensor(len(entropy))}
        sums |= {key: sums.get(key, 0) + value.double() for key, value in parts.items()}
        kept |= by_sample(batch, logprobs)
    grad_norm = engine.step(dry=dry)
    totals: Counter[str] = Counter()
    for own in run.world.gather({key: value.item() for key, value in sums.items()}):
        totals.update(own)
    return Attempt(grad_norm, totals, kept)
