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
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from grpo.model.packed.attention import KEYS_MULTIPLE, round_up
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.segments import Segment
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.gathered_attention import GatheredAttention
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.states import StateCache

# These two limits bound the mask, which has an entry for each query and key of a pass.
MAX_TILE_QUERIES = 128
MAX_PASS_QUERIES = 2048


class Span(NamedTuple):
    """The positions from `start` up to `end` of sequences that have the same tokens. A span runs once for them all."""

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
            spans = []
            width = 0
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


class _Tiles:
    """The indices of one forward pass, with a tile for each span."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.width = max(span.end - span.start for span in spans)
        keys = round_up(max(span.end for span in spans), KEYS_MULTIPLE)
        self.table = np.empty((len(spans), keys), dtype=np.int64)  # the slots that each tile reads
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.rotary_positions: list[int] = []
        self.new_slots: list[int] = []
        self.sources: list[int] = []  # the token whose key and value go to each of `new_slots`
        self.query_indices: list[int] = []  # from the flat row to the padded tiles
        self.output_indices: list[int] = []  # from the padded tiles back to the flat row
        self.segments: list[Segment] = []
        self.ends: dict[int, int] = {}  # the last token for each row of recurrent states
        for tile, span in enumerate(spans):
            self._add(tile, span)

    def _add(self, tile: int, span: Span) -> None:
        sequences, start, end = span
        first = sequences[0]
        indices = list(range(len(self.token_ids), len(self.token_ids) + end - start))
        self.token_ids += first.token_ids[start:end]
        self.positions += range(start, end)
        self.rotary_positions += range(start + first.rotary_offset, end + first.rotary_offset)
        parent = self.ends.get(first.state_row, StateCache.parent_in(first.state_row))
        self.segments.append(Segment(range(indices[0], indices[-1] + 1), parent))
        for sequence in sequences:
            self.ends[sequence.state_row] = indices[-1]
            self.sources += indices
            self.new_slots += sequence.slots[start:end].tolist()
        self.table[tile] = first.slots[0]
        self.table[tile, :end] = first.slots[:end]
        self.query_indices += indices + indices[-1:] * (self.width - len(indices))
        self.output_indices += range(tile * self.width, tile * self.width + len(indices))


def _run(kv_cache: PagedCache, spans: Sequence[Span]) -> None:
    model = kv_cache.model
    tiles = _Tiles(spans)
    on_device = partial(torch.tensor, device=model.device)
    token_ids, positions, rotary_positions = on_device([[tiles.token_ids], [tiles.positions], [tiles.rotary_positions]])
    to_tiles = on_device(tiles.query_indices)
    key_positions = torch.arange(tiles.table.shape[1], device=model.device)
    attention = GatheredAttention(
        kv_cache,
        slots=on_device(tiles.table),
        distances=positions[0, to_tiles].view(-1, tiles.width, 1) - key_positions,
        to_tiles=to_tiles,
        from_tiles=on_device(tiles.output_indices),
        new_slots=on_device(tiles.new_slots),
        sources=on_device(tiles.sources),
    )
    attends = [attention(layer, window) for layer, window in enumerate(model.windows)]
    recurrences = kv_cache.states.prefilling(tiles.segments, tiles.ends)
    model.hidden_states(token_ids, rotary_positions, list(map(Mixer, attends, recurrences)))
