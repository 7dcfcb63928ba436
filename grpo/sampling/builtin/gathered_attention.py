"""Attention over the KV cache for several new tokens of each sequence. Each tile gathers the keys that it may see."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from grpo.model.packed.attention import Attend, ScoreTransform, attend_tiles, score_bias
from grpo.sampling.builtin.cache import PagedCache


@dataclass
class GatheredAttention:
    """The attention of one forward pass over a flat row of T tokens, in B tiles of Q queries and K keys."""

    cache: PagedCache
    slots: Tensor  # [B, K]: the slots that each tile reads
    distances: Tensor  # [B, Q, K]: how many positions a key lies before a query; negative if the query cannot see it
    to_tiles: Tensor  # [B * Q]: from the flat row to the padded tiles
    from_tiles: Tensor  # [T]: from the padded tiles back to the flat row
    new_slots: Tensor  # the slots that this pass writes
    sources: Tensor  # the token whose key and value go to each of `new_slots`
    _biases: dict[tuple[int | None, int, torch.dtype], Tensor] = field(default_factory=dict)

    def __call__(self, layer: int, window: int | None) -> Attend:
        return partial(self._attend, layer, window)

    def _attend(
        self, layer: int, window: int | None, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform
    ) -> Tensor:
        states = self.cache.layers[layer]
        states.index_copy_(0, self.new_slots, torch.cat([keys, values], dim=2).index_select(0, self.sources))
        gathered = states.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)
        bias = self._bias(window, self.cache.group_sizes[layer], states.dtype)
        output = attend_tiles(queries.index_select(0, self.to_tiles), gathered, bias, transform)
        return output.index_select(0, self.from_tiles)

    def _bias(self, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        kind = (window, group_size, dtype)
        if kind not in self._biases:
            visible = self.distances >= 0
            if window:
                visible &= self.distances < window
            self._biases[kind] = score_bias(visible, group_size, dtype)
        return self._biases[kind]
