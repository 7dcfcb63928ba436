"""A decode step's attention in plain PyTorch, with fixed shapes. It copies every sequence's keys in every layer.

It serves a GPU that cannot run the Triton kernel, and compiled blocks on a CPU.
"""

from functools import cache, partial

import torch
from torch import Tensor

from grpo.model.packed.attention import KEYS_MULTIPLE, Attend, ScoreTransform, attend_tiles, round_up, score_bias
from grpo.sampling.builtin.cache import PagedCache


class TileAttention:
    """One step's attention, for B sequences whose slots by position are in `table` [B, L].

    Sequence i's new key and value go to the slot `staging + i`, and `commit` then moves those of all layers at once.
    """

    def __init__(self, kv_cache: PagedCache, table: Tensor, positions: Tensor) -> None:
        self.kv_cache = kv_cache
        tiles = cache(partial(_tiles, table, positions, kv_cache.staging))

        @cache
        def slots_and_bias(window: int | None, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
            slots, visible = tiles(window)
            return slots, score_bias(visible[:, None], group_size, dtype)

        self.slots_and_bias = slots_and_bias

    def __call__(self, layer: int, window: int | None) -> Attend:
        states = self.kv_cache.layers[layer]
        slots, bias = self.slots_and_bias(window, self.kv_cache.group_sizes[layer], states.dtype)
        return partial(_attend, states, self.kv_cache.staging, slots, bias)

    def commit(self, new_slots: Tensor) -> None:
        for pool in self.kv_cache.pools:
            pool.index_copy_(1, new_slots, pool.narrow(1, self.kv_cache.staging, len(new_slots)).clone())


def _tiles(table: Tensor, positions: Tensor, first_staging: int, window: int | None) -> tuple[Tensor, Tensor]:
    """Return each sequence's slots, newest first, and which of them it sees.

    For a sequence at position 2, with the slots 4 5 6 7 and the staging slot s:

        distance   0 1 2 3
        slots      s 5 4 s      Masked keys read s too: slots 6 and 7 may hold another sequence's old NaN.
        visible    1 1 1 .
    """
    length = min(table.shape[1], round_up(window or table.shape[1], KEYS_MULTIPLE))
    distances = torch.arange(length, device=table.device)
    key_positions = positions[:, None] - distances
    visible = key_positions >= 0
    if window:
        visible &= distances < window
    staging = torch.arange(first_staging, first_staging + len(table), device=table.device)
    slots = torch.where(visible, table.gather(1, key_positions.clamp(min=0)), staging[:, None])
    slots[:, 0] = staging
    return slots, visible


def _attend(
    states: Tensor,
    staging: int,
    slots: Tensor,
    bias: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    transform: ScoreTransform,
) -> Tensor:
    torch.cat([keys, values], dim=2, out=states[staging : staging + len(keys)])
    gathered = states.index_select(0, slots.flatten()).unflatten(0, slots.shape)
    return attend_tiles(queries, gathered, bias, transform)
