"""The keys and values in the scheduler's slots, and attention over them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo.model.architecture import key_width
from grpo.model.attention import KEYS_MULTIPLE, Attend, Scoring, attend_tiles, round_up, score_bias
from grpo.model.language_model import LanguageModel
from grpo.model.packing import pack_sequences, split_packed
from grpo.sampling.rows import Row
from grpo.sampling.scheduler import GATHERED_PER_SLOT
from grpo.types import Sample


def bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Of the cache's budget, with what attention may gather from it."""
    return 2 * dtype.itemsize * key_width(config) * (config.num_hidden_layers + GATHERED_PER_SLOT)


class Tiles(NamedTuple):
    """B tiles of Q rows each."""

    slots: Tensor  # [B, K]
    visible: Tensor  # [B, Q, K]


class PagedCache:
    """Each layer has a tensor [slots, kv_heads, 2 * D] in the dtype that it computes in, so fp32 if it is upcast.

    A token step writes row r's new key and value to the staging slot `staging + r`, and `commit` then moves those of
    all layers at once. Nothing is cleared: attention never reads a slot that its rows have not written.
    """

    def __init__(self, model: LanguageModel, slots: int, max_rows: int) -> None:
        self.model, self.max_rows = model, max_rows
        self.unused_slot, self.staging = slots, slots + 1
        self.pools: list[Tensor] = []  # layers of one dtype and shape lie in one tensor
        self.layers: dict[int, Tensor] = {}
        self.group_sizes: dict[int, int] = {}  # query heads to a key head

    def prefill(self, stored_tokens: Mapping[Row, int], max_tokens: int) -> None:
        """Run each row's tokens, and store all but the last and those that are stored already."""
        rows = list(stored_tokens)
        for batch in split_packed([Sample(row.token_ids, (), ()) for row in rows], max_tokens):
            self._prefill_pack({rows[index]: stored_tokens[rows[index]] for index in batch})

    def _prefill_pack(self, stored_tokens: Mapping[Row, int]) -> None:
        pack = pack_sequences([row.token_ids for row in stored_tokens])
        new_indices, new_slots = list[int](), list[int]()
        for (row, start), path in zip(stored_tokens.items(), pack.paths, strict=True):
            new_indices += path[start : row.position]
            new_slots += row.slots[start : row.position].tolist()
        indices, slots = torch.tensor([new_indices, new_slots], dtype=torch.long, device=self.model.device)
        states: dict[int, Tensor] = {}

        def keeping(layer: int, attend: Attend, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            states[layer] = torch.cat([key, value], dim=2).index_select(0, indices)
            self.group_sizes[layer] = query.shape[1] // key.shape[1]
            return attend(query, key, value, scoring)

        self.model.run_pack(pack, [partial(keeping, *entry) for entry in enumerate(self.model.pack_attention(pack))])
        if not self.layers:
            self._allocate(states)
        for layer, layer_states in states.items():
            self.layers[layer].index_copy_(0, slots, layer_states)

    def _allocate(self, states: Mapping[int, Tensor]) -> None:
        kinds = defaultdict(list)
        for layer, layer_states in states.items():
            kinds[layer_states.dtype, layer_states.shape[1:]].append(layer)
        for (dtype, shape), layers in kinds.items():
            pool = torch.empty(len(layers), self.staging + self.max_rows, *shape, dtype=dtype, device=self.model.device)
            self.pools.append(pool)
            self.layers |= dict(zip(layers, pool, strict=True))

    def row_tiles(self, table: Tensor, positions: Tensor, window: int | None) -> Tiles:
        """A tile for each row, from its slots by position, `table` [R, L]. Keys stand from the newest back.

        For a row at position 2, with the slots 4 5 6 7 and the staging slot s:

            distance   0 1 2 3
            slots      s 5 4 s      What is hidden reads s too. Slots 6 and 7 may hold another row's old NaN.
            visible    1 1 1 .
        """
        length = min(table.shape[1], round_up(window or table.shape[1], KEYS_MULTIPLE))
        distances = torch.arange(length, device=table.device)
        key_positions = positions[:, None] - distances
        visible = key_positions >= 0
        if window:
            visible &= distances < window
        staging = torch.arange(self.staging, self.staging + len(table), device=table.device)
        slots = torch.where(visible, table.gather(1, key_positions.clamp(min=0)), staging[:, None])
        slots[:, 0] = staging
        return Tiles(slots, visible[:, None])

    def attention(self, tiles_for: Callable[[int | None], list[Tiles]]) -> list[Attend]:
        """Each layer's attention for one token step. `tiles_for(window)` covers the rows, in order."""
        tiles_for = cache(tiles_for)

        @cache
        def calls(window: int | None, group_size: int, dtype: torch.dtype) -> list[tuple[Tensor, int, Tensor]]:
            return [
                (slots, visible.shape[0] * visible.shape[1], score_bias(visible, group_size, dtype))
                for slots, visible in tiles_for(window)
            ]

        attention: list[Attend] = []
        for layer, window in enumerate(self.model.windows):
            states = self.layers[layer]
            layer_calls = calls(window, self.group_sizes[layer], states.dtype)
            attention.append(partial(_attend, states, self.staging, layer_calls))
        return attention

    def commit(self, slots: Tensor, staged_rows: Tensor) -> None:
        for pool in self.pools:
            pool.index_copy_(1, slots, pool[:, self.staging :].index_select(1, staged_rows))


def _attend(
    states: Tensor,
    staging: int,
    calls: list[tuple[Tensor, int, Tensor]],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scoring: Scoring,
) -> Tensor:
    torch.cat([keys, values], dim=2, out=states[staging : staging + len(keys)])
    outputs, start = [], 0
    for slots, rows, bias in calls:
        gathered = states.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        outputs.append(attend_tiles(queries[start : start + rows], gathered, bias, scoring))
        start += rows
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
