"""Prefill what an environment has appended to rows whose earlier turns are in the cache.

The new tokens of all rows run as one flat sequence. For attention, each row's are a tile, padded to the longest. With
a row that has 2 tokens stored and 2 new ones, and a row that has 1 and 1:

    token       0  1  2         tile   queries   slots      visible
    positions   2  3  1         0      0 1       4 5 6 7    1 1 1 .   1 1 1 1
    new slots   6  7  9         1      2 2       8 9 8 8    1 1 . .   1 1 . .      Padding repeats what the row has.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo.model.attention import KEYS_MULTIPLE, Scoring, attend_tiles, round_up, score_bias
from grpo.sampling.cache import PagedCache
from grpo.sampling.rows import Row

# These bound the mask, which has an entry for each query and key of a pass.
MAX_TILE_QUERIES, MAX_PASS_QUERIES = 128, 2048


class Stretch(NamedTuple):
    """The positions from `start` up to `end` of rows that have the same tokens. They run once for all."""

    rows: list[Row]
    start: int
    end: int


def extend(kv_cache: PagedCache, rows: Sequence[Row], max_tokens: int) -> None:
    """Store each row's tokens from `kept_tokens` on, but for the last."""
    stretches: list[Stretch] = []
    width = 0
    for stretch in _stretches(rows):
        length = stretch.end - stretch.start
        is_full = (len(stretches) + 1) * max(width, length) > min(max_tokens, MAX_PASS_QUERIES)
        if stretches and (is_full or len(stretches) == kv_cache.max_rows):
            _run(kv_cache, stretches)
            stretches, width = [], 0
        stretches.append(stretch)
        width = max(width, length)
    if stretches:
        _run(kv_cache, stretches)


def _stretches(rows: Sequence[Row]) -> Iterator[Stretch]:
    alike = defaultdict(list)
    for row in rows:
        alike[row.token_ids, row.kept_tokens].append(row)
    for same in alike.values():
        for start in range(same[0].kept_tokens, same[0].position, MAX_TILE_QUERIES):
            yield Stretch(same, start, min(start + MAX_TILE_QUERIES, same[0].position))


def _run(kv_cache: PagedCache, stretches: Sequence[Stretch]) -> None:
    model = kv_cache.model
    width = max(end - start for _, start, end in stretches)
    table = np.empty((len(stretches), round_up(max(end for _, _, end in stretches), KEYS_MULTIPLE)), dtype=np.int64)
    token_ids, positions, sources, new_slots, query_indices, output_indices = (list[int]() for _ in range(6))
    for tile, (rows, start, end) in enumerate(stretches):
        indices = list(range(len(token_ids), len(token_ids) + end - start))
        token_ids += rows[0].token_ids[start:end]
        positions += range(start, end)
        for row in rows:
            sources += indices
            new_slots += row.slots[start:end].tolist()
        table[tile] = rows[0].slots[0]
        table[tile, :end] = rows[0].slots[:end]
        query_indices += indices + indices[-1:] * (width - len(indices))
        output_indices += range(tile * width, tile * width + len(indices))

    on_device = partial(torch.tensor, device=model.device)
    tokens, writes = on_device([[token_ids], [positions]]), on_device([sources, new_slots])
    slots, to_tiles, from_tiles = on_device(table), on_device(query_indices), on_device(output_indices)
    distances = tokens[1, 0, to_tiles].view(-1, width, 1) - torch.arange(table.shape[1], device=model.device)

    @cache
    def bias(window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        visible = distances >= 0
        return score_bias(visible & (distances < window) if window else visible, group_size, dtype)

    def attend(
        layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        states = kv_cache.layers[layer]
        states.index_copy_(0, writes[1], torch.cat([keys, values], dim=2).index_select(0, writes[0]))
        gathered = states.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        mask = bias(window, kv_cache.group_sizes[layer], states.dtype)
        return attend_tiles(queries.index_select(0, to_tiles), gathered, mask, scoring).index_select(0, from_tiles)

    model.hidden_states(tokens[0], tokens[1], [partial(attend, *entry) for entry in enumerate(model.windows)])
