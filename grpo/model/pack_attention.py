"""Attention over a pack, cut into tiles of equal length wherever its branches lie.

A pack is in depth-first order, so a tile's queries see only the tile itself and the ancestors of its first token.
For the pack in packing.py, in tiles of three:

    keys   A B x        A B x u y D
    A      1 . .     u  1 1 1 1 . .
    B      1 1 .     y  1 1 1 . 1 .
    x      1 1 1     D  1 . . . . 1
"""

from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpo.model.attention import KEYS_MULTIPLE, Scoring, attend_tiles, round_up, score_bias
from grpo.model.packing import Pack

CPU_TILE_TOKENS, GPU_TILE_TOKENS = 128, 256


class PackAttention:
    """The `Attend` of all layers that have this `window`.

    A GPU takes all tiles in one call, each padded to the most keys. A CPU takes one at a time, with no padding.
    With `recompute`, the tiles' copies of their keys are made again in the backward pass, and not kept for it.
    """

    def __init__(self, pack: Pack, window: int | None, device: torch.device, *, recompute: bool) -> None:
        self.recompute = recompute
        length = len(pack.token_ids)
        size = CPU_TILE_TOKENS if device.type == "cpu" else min(GPU_TILE_TOKENS, round_up(length, KEYS_MULTIPLE))
        positions, ends = torch.tensor(pack.positions), torch.tensor(pack.subtree_ends)
        queries = list(torch.arange(length).split(size))
        keys = [_keys_of(tile, positions, ends, window) for tile in queries]
        if device.type == "cpu":
            self.padding = 0
            calls = [_Call(tile[None], seen[None]) for tile, seen in zip(queries, keys, strict=True)]
        else:
            self.padding = size - len(queries[-1])
            queries[-1] = F.pad(queries[-1], (0, self.padding), value=length - 1)
            padded_keys = nn.utils.rnn.pad_sequence(keys, batch_first=True, padding_value=-1)
            padded_keys = F.pad(padded_keys, (0, -padded_keys.shape[1] % KEYS_MULTIPLE), value=-1)
            calls = [_Call(torch.stack(queries).to(device), padded_keys.to(device))]
        self.calls = calls
        self.key_indices = torch.cat([call.keys.flatten() for call in calls]).clamp(min=0)
        masks = [call.visible(positions.to(device), ends.to(device), window) for call in calls]
        self.biases = cache(lambda group_size, dtype: [score_bias(mask, group_size, dtype) for mask in masks])

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        attend = partial(self._attend, scoring=scoring)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(attend, queries, keys, values, use_reentrant=False, preserve_rng_state=False)
        return attend(queries, keys, values)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        biases = self.biases(queries.shape[1] // keys.shape[1], queries.dtype)
        # One gather and one split have one backward pass. A gather for each call would make a whole gradient each.
        states = torch.cat([keys, values], dim=2).index_select(0, self.key_indices)
        if self.padding:
            queries = F.pad(queries, (0, 0, 0, 0, 0, self.padding))
        if len(self.calls) == 1:
            return attend_tiles(queries, states.unflatten(0, self.calls[0].keys.shape), biases[0], scoring)[: len(keys)]
        tile_queries = queries.split([call.queries.numel() for call in self.calls])
        tile_states = states[None].split([call.keys.numel() for call in self.calls], dim=1)
        return torch.cat([attend_tiles(*tile, scoring) for tile in zip(tile_queries, tile_states, biases, strict=True)])


class _Call(NamedTuple):
    """The tiles of one call of the kernel, as indices in the pack."""

    queries: Tensor  # [B, Q]
    keys: Tensor  # [B, K], padded with -1

    def visible(self, positions: Tensor, subtree_ends: Tensor, window: int | None) -> Tensor:
        queries, keys = self.queries[:, :, None], self.keys[:, None, :]
        visible = (keys >= 0) & (keys <= queries) & (queries < subtree_ends[keys])
        if window:
            visible &= positions[keys] > positions[queries] - window
        return visible


def _keys_of(tile: Tensor, positions: Tensor, subtree_ends: Tensor, window: int | None) -> Tensor:
    start = int(tile[0])
    is_ancestor = subtree_ends[:start] > start
    if window:
        is_ancestor &= positions[:start] > positions[tile].min() - window
    return torch.cat([is_ancestor.nonzero()[:, 0], tile])
