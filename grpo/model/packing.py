"""Lay samples out in one row in which each shared token stands once.

Three samples, with capitals for prompt tokens and a loss mask of 0 on the first one's `y`:

    AB xyz     AB xuv     AD w

    index         0  1  2  3  4  5
    token_ids     A  B  x  u  y  D       A completion's last token predicts nothing, so it is left out.
    positions     0  1  2  3  3  1
    subtree_ends  6  5  5  4  5  6       Token q sees token k if k <= q < subtree_ends[k].

    paths          0 1 2 4     0 1 2 3     0 5
    logit_indices  1 4         1 2 3       5       B predicts x, and y z; B predicts x, x u, and u v; D predicts w.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby

from grpo.types import Ids, Sample


@dataclass(frozen=True)
class Pack:
    """The tree of the sequences' prefixes, depth first, so that all that follows from a token stands right after it."""

    token_ids: list[int]
    positions: list[int]
    subtree_ends: list[int]
    paths: list[list[int]]  # for each sequence, where its tokens stand


def shared_length(first: Ids, second: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pack_sequences(sequences: Sequence[Ids]) -> Pack:
    token_ids: list[int] = []
    positions: list[int] = []
    subtree_ends: list[int] = []
    paths: dict[Ids, list[int]] = {(): []}
    previous = Ids()
    for sequence in sorted(set(sequences)):  # in this order, none shares more with an earlier one than with the last
        shared, start = shared_length(sequence, previous), len(token_ids)
        token_ids += sequence[shared:]
        positions += range(shared, len(sequence))
        subtree_ends += [0] * (len(sequence) - shared)
        paths[sequence] = paths[previous][:shared] + list(range(start, len(token_ids)))
        for index in paths[sequence]:
            subtree_ends[index] = len(token_ids)
        previous = sequence
    return Pack(token_ids, positions, subtree_ends, [paths[sequence] for sequence in sequences])


def logit_indices(sample: Sample, path: Sequence[int]) -> list[int]:
    """For each token in the loss, the index that predicts it. `path` is where the sample's input stands."""
    return list(compress(path[len(sample.prompt_ids) - 1 :], sample.loss_mask))


def split_packed(samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """Indices of `samples`, in packs of at most `max_tokens`. A longer sample has a pack to itself."""
    batches: list[list[int]] = []
    used, previous = max_tokens, Ids()
    order = sorted(range(len(samples)), key=lambda index: (samples[index].prompt_ids, samples[index].completion_ids))
    for prompt, members in groupby(order, key=lambda index: samples[index].prompt_ids):
        inputs = {index: samples[index].input_ids for index in members}
        group_tokens = len(pack_sequences(list(inputs.values())).token_ids)
        shared = shared_length(prompt, previous)
        fits_here = used + group_tokens - shared <= max_tokens
        is_long_prompt = len(prompt) - shared > max_tokens // 8
        if not fits_here and group_tokens <= max_tokens and is_long_prompt:
            used = max_tokens  # splitting this group would run its prompt twice, so it starts the next pack
        for index, input_ids in inputs.items():
            used += len(input_ids) - shared_length(input_ids, previous)
            if used > max_tokens or not batches:
                batches.append([])
                used = len(input_ids)
            batches[-1].append(index)
            previous = input_ids
    return batches


def split_padded(samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """As `split_packed`, for rows that are padded to the longest of their batch."""
    lengths = [len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples]
    batches: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > max_tokens:
            batches.append([])
        batches[-1].append(index)
    return batches
