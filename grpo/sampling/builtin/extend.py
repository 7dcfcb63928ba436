"""Prefill what an environment has appended to sequences whose earlier turns are in the KV cache.

All new tokens run as one flat row. For attention, each sequence's are a tile, padded to the longest. With a sequence
that has 2 cached tokens and 2 new ones, and a sequence that has 1 and 1:

    token       0  1  2         tile   queries   slots      visible
    positions   2  3  1         0      0 1       4 5 6 7    1 1 1 .   1 1 1 1
    new slots   6  7  9         1      2 2       8 9 8 8    1 1 . .   1 1 . .      Padding repeats the tile's entries.

For a recurrence, each tile's tokens are a segment, which continues from its sequence's state.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo.model.packed.attention import KEYS_MULTIPLE, ScoreTransform, attend_tiles, round_up, score_bias
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.segments import Segment
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.sequence import SequenceState

# These bound the mask, which has an entry for each query and key of a pass.
MAX_TILE_QUERIES, MAX_PASS_QUERIES = 128, 2048


class Span(NamedTuple):
    """The positions from `start` up to `end` of sequences that have the same tokens. They run once for all."""

    sequences: list[SequenceState]
    start: int
    end: int


def extend(kv_cache: PagedCache, sequences: Sequence[SequenceState], max_tokens: int) -> None:
    """Prefill each sequence's tokens from `kept_tokens` on, except for the last."""
    spans: list[Span] = []
    width = 0
    for span in _spans(sequences):
        length = span.end - span.start
        is_full = (len(spans) + 1) * max(width, length) > min(max_tokens, MAX_PASS_QUERIES)
        gathered = (len(spans) + 1) * max(other.end for other in (*spans, span))  # keys, in one layer
        if spans and (is_full or gathered > kv_cache.unused_slot):
            _run(kv_cache, spans)
            spans, width = [], 0
        spans.append(span)
        width = max(width, length)
    if spans:
        _run(kv_cache, spans)


def _spans(sequences: Sequence[SequenceState]) -> Iterator[Span]:
    alike = defaultdict(list)
    for sequence in sequences:
        alike[sequence.sharing_key, sequence.kept_tokens].append(sequence)
    for same in alike.values():
        for start in range(same[0].kept_tokens, same[0].position, MAX_TILE_QUERIES):
            yield Span(same, start, min(start + MAX_TILE_QUERIES, same[0].position))


def _run(kv_cache: PagedCache, spans: Sequence[Span]) -> None:
    model = kv_cache.model
    width = max(end - start for _, start, end in spans)
    table = np.empty((len(spans), round_up(max(end for _, _, end in spans), KEYS_MULTIPLE)), dtype=np.int64)
    token_ids, positions, sources, new_slots, query_indices, output_indices = (list[int]() for _ in range(6))
    rotary_positions: list[int] = []
    segments, ends = list[Segment](), dict[int, int]()  # `ends` has the last token for each row of states
    for tile, (sequences, start, end) in enumerate(spans):
        indices = list(range(len(token_ids), len(token_ids) + end - start))
        token_ids += sequences[0].token_ids[start:end]
        positions += range(start, end)
        rotary_positions += range(start + sequences[0].rotary_offset, end + sequences[0].rotary_offset)
        row = sequences[0].state_row
        segments.append(Segment(range(indices[0], indices[-1] + 1), ends.get(row, kv_cache.states.parent_in(row))))
        for sequence in sequences:
            ends[sequence.state_row] = indices[-1]
            sources += indices
            new_slots += sequence.slots[start:end].tolist()
        table[tile] = sequences[0].slots[0]
        table[tile, :end] = sequences[0].slots[:end]
        query_indices += indices + indices[-1:] * (width - len(indices))
        output_indices += range(tile * width, tile * width + len(indices))

    on_device = partial(torch.tensor, device=model.device)
    tokens, writes = on_device([[token_ids], [positions], [rotary_positions]]), on_device([sources, new_slots])
    slots, to_tiles, from_tiles = on_device(table), on_device(query_indices), on_device(output_indices)
    distances = tokens[1, 0, to_tiles].view(-1, width, 1) - torch.arange(table.shape[1], device=model.device)

    @cache
    def bias(window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        visible = distances >= 0
        return score_bias(visible & (distances < window) if window else visible, group_size, dtype)

    def attend(
        layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform
    ) -> Tensor:
        states = kv_cache.layers[layer]
        states.index_copy_(0, writes[1], torch.cat([keys, values], dim=2).index_select(0, writes[0]))
        gathered = states.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        mask = bias(window, kv_cache.group_sizes[layer], states.dtype)
        return attend_tiles(queries.index_select(0, to_tiles), gathered, mask, transform).index_select(0, from_tiles)

    attention = [partial(attend, *entry) for entry in enumerate(model.windows)]
    model.hidden_states(tokens[0], tokens[2], list(map(Mixer, attention, kv_cache.states.prefilling(segments, ends))))
