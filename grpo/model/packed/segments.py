"""Run a recurrence over a pack: cut its tree at every fork, and start each segment from its parent's last state.

For the pack in packing.py:

    token_ids   A  B  x  u  y  D        segment   tokens   starts from the state after
                                        A         0        (nothing)
         A -+- B x -+- u                B x       1 2      0
            |       +- y                u, y      3, 4     2
            +- D                        D         5        0

The segments run in three batches: A, then B x, then u, y and D together. A fork copies its state, so the backward
pass adds up the gradients of all branches, and the shared tokens run once in each direction.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.model.packed.packing import Pack
from grpo.model.packed.recurrences import Inputs, Recurrence

START = -1  # the parent of a sequence's first token
# The kernels work in chunks of this many tokens, so a shorter segment costs as much.
CHUNK_TOKENS = 64
# In plain PyTorch, the backward pass of the delta rule is quadratic in the length of a call.
MAX_SEGMENT_TOKENS = 1024


class Segment(NamedTuple):
    """Tokens of a flat row that follow one another without a fork."""

    tokens: range
    parent: int  # the last token of an earlier segment, or a negative number for a state that is given


def pack_segments(pack: Pack, cuts: Collection[int] = (), max_tokens: int | None = None) -> list[Segment]:
    """Cut a pack at its forks, after each token in `cuts`, and where a segment has `max_tokens`."""
    max_tokens = max_tokens or MAX_SEGMENT_TOKENS
    segments: list[Segment] = []
    # The latest token at each position. In depth-first order, a token's parent is the latest one position before it.
    latest = {-1: START}
    for index, position in enumerate(pack.positions):
        parent = latest[position - 1]
        is_only_child = position > 0 and parent == index - 1 and pack.subtree_ends[parent] == pack.subtree_ends[index]
        if is_only_child and parent not in cuts and len(segments[-1].tokens) < max_tokens:
            segments[-1] = Segment(range(segments[-1].tokens.start, index + 1), segments[-1].parent)
        else:
            segments.append(Segment(range(index, index + 1), parent))
        latest[position] = index
    return segments


class _Batch(NamedTuple):
    segments: list[Segment]
    width: int
    lengths: Tensor


class SegmentScan:
    """The `Recur` of all blocks, for a row of tokens that these segments cover."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.device = device

    def __call__(self, recurrence: Recurrence, inputs: Inputs, states: dict[int, Tensor] | None = None) -> Tensor:
        """Return the outputs. `states` has the given states, and receives the one after each segment's last token."""
        states = {} if states is None else states
        states[START] = recurrence.zero_state(inputs)
        batches, places = self._layout
        sizes = [len(batch.segments) * batch.width for batch in batches]
        padded = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]).index_copy_(0, places, tensor) for tensor in inputs]
        outputs = []
        for batch, *parts in zip(batches, *(tensor.split(sizes) for tensor in padded), strict=True):
            initial = torch.stack([states[segment.parent] for segment in batch.segments])
            rows = [part.unflatten(0, (-1, batch.width)) for part in parts]
            output, final = recurrence.scan(rows, batch.lengths, initial)
            states.update(zip((segment.tokens[-1] for segment in batch.segments), final.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, places)

    @cached_property
    def _layout(self) -> tuple[list[_Batch], Tensor]:
        """Return the batches, and each token's place in their padded rows. Only a recurrence needs them."""
        batches = []
        places = [0] * self.segments[-1].tokens.stop
        start = 0
        for segments in _in_batches(self.segments):
            lengths = [len(segment.tokens) for segment in segments]
            width = max(lengths)
            batches.append(_Batch(segments, width, torch.tensor(lengths, device=self.device)))
            for tokens, _ in segments:
                places[tokens.start : tokens.stop] = range(start, start + len(tokens))
                start += width
        return batches, torch.tensor(places, device=self.device)


def _in_batches(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Group segments that are equally far from the leaves and about equally long. Parents come before children."""
    heights: dict[int, int] = defaultdict(int)  # by a segment's last token
    batches = defaultdict(list)
    for segment in reversed(segments):
        height = heights[segment.tokens[-1]]
        heights[segment.parent] = max(heights[segment.parent], height + 1)
        length_class = ((len(segment.tokens) - 1) // CHUNK_TOKENS).bit_length()
        batches[height, length_class].append(segment)
    return [batches[key] for key in sorted(batches, reverse=True)]
