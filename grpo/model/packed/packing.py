"""Lay samples out in one row in which each shared token appears once.

Three samples, with capitals for prompt tokens and a loss mask of 0 on the first one's `y`:

    AB xyz     AB xuv     AD w

    index         0  1  2  3  4  5
    token_ids     A  B  x  u  y  D       A completion's last token predicts nothing, so it is left out.
    positions     0  1  2  3  3  1
    subtree_ends  6  5  5  4  5  6       Token q sees token k if k <= q < subtree_ends[k].

    paths          0 1 2 4     0 1 2 3     0 5
    logit_indices  1 4         1 2 3       5       B predicts x, and y z; B predicts x, x u, and u v; D predicts w.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from typing import NamedTuple

from grpo.types import Ids, Sample


@dataclass(frozen=True)
class Pack:
    """The prefix tree of some sequences, in depth-first order, so that a token's descendants come right after it."""

    token_ids: list[int]  # negative for an image's tokens, as in a `sharing_key`
    positions: list[int]
    subtree_ends: list[int]
    paths: list[list[int]]  # for each sequence, the indices of its tokens


def shared_length(first: Ids, second: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pack_sequences(sequences: Sequence[Ids]) -> Pack:
    token_ids: list[int] = []
    positions: list[int] = []
    subtree_ends: list[int] = []
    paths: dict[Ids, list[int]] = {(): []}
    previous = Ids()
    # In sorted order, a sequence shares its longest prefix with the sequence just before it.
    for sequence in sorted(set(sequences)):
        shared = shared_length(sequence, previous)
        start = len(token_ids)
        token_ids += sequence[shared:]
        positions += range(shared, len(sequence))
        subtree_ends += [0] * (len(sequence) - shared)
        paths[sequence] = paths[previous][:shared] + list(range(start, len(token_ids)))
        for index in paths[sequence]:
            subtree_ends[index] = len(token_ids)
        previous = sequence
    return Pack(token_ids, positions, subtree_ends, [paths[sequence] for sequence in sequences])


def pack_samples(samples: Sequence[Sample]) -> Pack:
    return pack_sequences([sample.keyed.input_ids for sample in samples])


def logit_indices(sample: Sample, path: Sequence[int]) -> list[int]:
    """Return the index whose logits predict each token in the loss. `path` has the indices of the sample's input."""
    return list(compress(path[len(sample.prompt_ids) - 1 :], sample.loss_mask))


def split_packed(samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """Split the indices of `samples` into packs of at most `max_tokens`. A longer sample has a pack to itself.

    The packs are about equally long, since the longest sets the peak memory. The longest pack comes first, so that the
    others fit in the blocks of memory that it frees.
    """
    entries = _entries([sample.keyed for sample in samples])
    count = len(_fill(entries, max_tokens))
    # Find the smallest budget that needs no more packs than `max_tokens` does.
    least = bisect_left(range(max_tokens), True, key=lambda budget: len(_fill(entries, budget)) <= count)
    packs = sorted(_fill(entries, least), key=_tokens_alone, reverse=True)
    return [[entry.sample_index for entry in pack] for pack in packs]


class _Entry(NamedTuple):
    sample_index: int
    tokens: int
    shared: int  # the tokens that it shares with the entry before it
    new_prompt_tokens: int


def _entries(samples: Sequence[Sample]) -> list[list[_Entry]]:
    """Return the samples' entries, grouped by prompt and in the order of a pack."""
    order = sorted(range(len(samples)), key=lambda index: (samples[index].prompt_ids, samples[index].completion_ids))
    groups: list[list[_Entry]] = []
    previous = Ids()
    for prompt, members in groupby(order, key=lambda index: samples[index].prompt_ids):
        groups.append([])
        for index in members:
            input_ids = samples[index].input_ids
            shared = shared_length(input_ids, previous)
            groups[-1].append(_Entry(index, len(input_ids), shared, max(0, len(prompt) - shared)))
            previous = input_ids
    return groups


def _added_tokens(entries: list[_Entry]) -> int:
    return sum(entry.tokens - entry.shared for entry in entries)


def _tokens_alone(entries: list[_Entry]) -> int:
    """Return the length of a pack that holds only these consecutive entries."""
    return entries[0].shared + _added_tokens(entries)


def _fill(groups: list[list[_Entry]], budget: int) -> list[list[_Entry]]:
    """Fill one pack after another with the entries, in their order."""
    packs: list[list[_Entry]] = []
    used = budget
    for group in groups:
        added = _added_tokens(group)
        fits_here = used + added <= budget
        fits_alone = group[0].shared + added <= budget
        if not fits_here and fits_alone and group[0].new_prompt_tokens > budget // 8:
            used = budget  # splitting this group would run its long prompt twice, so it starts the next pack
        for entry in group:
            used += entry.tokens - entry.shared
            if used > budget or not packs:
                packs.append([])
                used = entry.tokens
            packs[-1].append(entry)
    return packs


def split_padded(samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """Split the indices of `samples` into batches of at most `max_tokens`, counting padding to each one's longest."""
    lengths = [len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples]
    batches: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > max_tokens:
            batches.append([])
        batches[-1].append(index)
    return batches
