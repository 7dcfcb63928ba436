"""Lay samples out in one row in which each shared prompt token stands once.

Three samples, with capitals for prompt tokens and a loss mask of 0 on `y`:

    ABC xyz     ABC uv     AD w

    index        0   1   2  3   4  5   6
    token_ids    A   D   B  C   x  y   u       A completion's last token predicts nothing, so it is left out.
    positions    0   1   1  2   3  4   3
    segment      0   1   2  2   3  3   4

    paths          (0,) (0, 1) (0, 2) (0, 2, 3) (0, 2, 4)
    logit_indices   3 5   3 6   1              C predicts x, and y predicts z; C predicts u, and u v; D predicts w.
    targets         x z   u v   w
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby

from grpo.types import Ids, Sample


@dataclass
class Pack:
    """A tree of segments. A segment is a run of tokens that attends to its ancestors and, causally, to itself."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[range] = field(default_factory=list)  # each one's indices in the row
    paths: list[Ids] = field(default_factory=list)  # each segment's ancestors from the root, then itself
    prompt_paths: dict[Ids, Ids] = field(default_factory=dict)  # the segments that spell each prompt
    logit_indices: list[int] = field(default_factory=list)  # for each token in the loss, the index that predicts it

    def add(self, token_ids: Ids, position: int, ancestors: Ids) -> Ids:
        """Append a segment, and return the path that ends in it."""
        if not token_ids:
            return ancestors
        self.segments.append(range(len(self.token_ids), len(self.token_ids) + len(token_ids)))
        self.token_ids.extend(token_ids)
        self.positions.extend(range(position, position + len(token_ids)))
        self.paths.append((*ancestors, len(self.paths)))
        return self.paths[-1]

    def indices(self, prompt: Ids) -> list[int]:
        """Where a prompt's tokens stand in the row."""
        return [index for segment in self.prompt_paths[prompt] for index in self.segments[segment]]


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


def pack_samples(samples: Sequence[Sample]) -> Pack:
    pack = pack_prompts(sample.prompt_ids for sample in samples)
    for sample in samples:
        path, start = pack.prompt_paths[sample.prompt_ids], len(pack.token_ids)
        pack.add(sample.completion_ids[:-1], len(sample.prompt_ids), path)
        last_of_prompt = pack.segments[path[-1]][-1]
        pack.logit_indices += compress([last_of_prompt, *range(start, len(pack.token_ids))], sample.loss_mask)
    return pack


def split_packed(samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """Indices of `samples`, in packs of at most `max_tokens`. A longer sample has a pack to itself."""
    batches: list[list[int]] = []
    used, previous_prompt = max_tokens, Ids()
    order = sorted(range(len(samples)), key=lambda index: samples[index].prompt_ids)
    for prompt, members in groupby(order, key=lambda index: samples[index].prompt_ids):
        lengths = {index: len(samples[index].completion_ids) for index in members}
        unshared = len(prompt) - shared_length(prompt, previous_prompt)
        fits_here = used + unshared + sum(lengths.values()) <= max_tokens
        fits_alone = len(prompt) + sum(lengths.values()) <= max_tokens
        is_long_prompt = unshared > max_tokens // 8
        if not fits_here and fits_alone and is_long_prompt:
            used = max_tokens  # splitting this group would run its prompt twice, so it starts the next pack
        for index, length in lengths.items():
            used += unshared + length
            if used > max_tokens or not batches:
                batches.append([])
                used = len(prompt) + length
            batches[-1].append(index)
            unshared, previous_prompt = 0, prompt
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
