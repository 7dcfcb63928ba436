"""Lay sequences out in one row in which each shared prompt token stands once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

Ids = tuple[int, ...]


class Pair(NamedTuple):
    prompt: Ids
    completion: Ids


@dataclass
class Pack:
    """A tree of segments. A segment is a run of tokens that attends to its ancestors and, causally, to itself."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # each segment's indices in the row
    paths: list[Ids] = field(default_factory=list)  # each segment's ancestors from the root, then itself
    prompt_paths: dict[Ids, Ids] = field(default_factory=dict)  # the segments that spell each prompt
    logit_indices: list[int] = field(default_factory=list)  # for each completion token, the index that predicts it

    def add(self, token_ids: Ids, position: int, ancestors: Ids) -> Ids:
        """Append a segment, and return the path that ends in it."""
        if not token_ids:
            return ancestors
        self.spans.append(range(len(self.token_ids), len(self.token_ids) + len(token_ids)))
        self.token_ids.extend(token_ids)
        self.positions.extend(range(position, position + len(token_ids)))
        self.paths.append((*ancestors, len(self.paths)))
        return self.paths[-1]

    def indices(self, prompt: Ids) -> list[int]:
        """Where a prompt's tokens stand in the row."""
        return [index for segment in self.prompt_paths[prompt] for index in self.spans[segment]]


def shared_length(first: Ids, second: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pack_prompts(prompts: Iterable[Ids]) -> Pack:
    pack = Pack()
    branches: list[tuple[list[Ids], int, Ids]] = [(sorted(set(prompts)), 0, ())]
    while branches:
        members, depth, ancestors = branches.pop()
        end = shared_length(members[0], members[-1])  # sorted, so what these two share, all share
        path = pack.add(members[0][depth:end], depth, ancestors)
        if len(members[0]) == end:
            pack.prompt_paths[members.pop(0)] = path
        branches.extend((list(branch), end, path) for _, branch in groupby(members, key=lambda ids: ids[end]))
    return pack


def pack_pairs(pairs: Sequence[Pair]) -> Pack:
    pack = pack_prompts(pair.prompt for pair in pairs)
    for prompt, completion in pairs:
        path, start = pack.prompt_paths[prompt], len(pack.token_ids)
        pack.add(completion[:-1], len(prompt), path)  # the last token predicts nothing
        pack.logit_indices += [pack.spans[path[-1]][-1], *range(start, len(pack.token_ids))]
    return pack


def split_pairs(pairs: Sequence[Pair], max_tokens: int, *, packed: bool) -> list[list[int]]:
    """Indices of `pairs` in micro-batches of at most `max_tokens`. A longer pair has a batch to itself."""
    if not packed:
        return _split_padded(pairs, max_tokens)
    batches: list[list[int]] = []
    used, previous = max_tokens, Ids()
    order = sorted(range(len(pairs)), key=lambda i: pairs[i].prompt)
    for prompt, members in groupby(order, key=lambda i: pairs[i].prompt):
        group = list(members)
        completions = sum(len(pairs[i].completion) for i in group)
        unshared = len(prompt) - shared_length(prompt, previous)
        if used + unshared + completions > max_tokens >= len(prompt) + completions and unshared > max_tokens // 8:
            used = max_tokens  # splitting this group would run a long prompt twice, so it starts the next batch
        for index in group:
            used += unshared + len(pairs[index].completion)
            if used > max_tokens or not batches:
                batches.append([])
                used = len(prompt) + len(pairs[index].completion)
            batches[-1].append(index)
            unshared, previous = 0, prompt
    return batches


def _split_padded(pairs: Sequence[Pair], max_tokens: int) -> list[list[int]]:
    lengths = [len(prompt) + len(completion) for prompt, completion in pairs]
    batches: list[list[int]] = []
    for index in sorted(range(len(pairs)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > max_tokens:
            batches.append([])
        batches[-1].append(index)
    return batches
