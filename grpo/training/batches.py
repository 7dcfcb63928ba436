"""Groups to micro-batches. Every rank works out the whole division, so none needs to be told."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.distributed.world import World
from grpo.model.packing import Pair, split_pairs
from grpo.objective.loss import LossInputs


@dataclass(eq=False)
class Sample:
    """One completion to train on."""

    pair: Pair
    group: int
    location: str
    advantage: float = 0.0
    masked: bool = False
    weight: float = 0.0  # of each token in the loss
    rank: int = 0
    # Held by that rank alone:
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None


def assign_ranks(samples: list[Sample], ranks: int) -> None:
    """Whole groups, so that a prompt runs once; the largest first, each to the rank with the fewest tokens."""
    tokens = Counter({sample.group: len(sample.pair.prompt) for sample in samples})
    for sample in samples:
        tokens[sample.group] += len(sample.pair.completion)
    loads, owners = [0] * ranks, {}
    for group, count in tokens.most_common():
        owners[group] = loads.index(min(loads))
        loads[owners[group]] += count
    for sample in samples:
        sample.rank = owners[sample.group]


def micro_batches(samples: list[Sample], max_tokens: int, world: World, *, packed: bool) -> list[list[Sample]]:
    """This rank's micro-batches. ZeRO needs as many on every rank, so some may be empty."""
    shares = [[sample for sample in samples if sample.rank == rank] for rank in range(world.size)]
    splits = [split_pairs([sample.pair for sample in share], max_tokens, packed=packed) for share in shares]
    batches = [[shares[world.rank][index] for index in batch] for batch in splits[world.rank]]
    return batches + [[] for _ in range(max(1, *map(len, splits)) - len(batches))]


def loss_inputs(batch: list[Sample], logprobs: Tensor) -> LossInputs:
    def joined(parts: list[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else torch.cat([part for part in parts if part is not None])

    return LossInputs(
        logprobs,
        joined([sample.old_logprobs for sample in batch]),
        joined([sample.reference_logprobs for sample in batch]),
        torch.tensor([len(sample.pair.completion) for sample in batch], device=logprobs.device),
        logprobs.new_tensor([sample.advantage for sample in batch]),
        logprobs.new_tensor([sample.weight for sample in batch]),
    )


def by_sample(batch: list[Sample], logprobs: Tensor) -> dict[Sample, Tensor]:
    lengths = [len(sample.pair.completion) for sample in batch]
    return dict(zip(batch, logprobs.detach().split(lengths), strict=True)) if batch else {}
