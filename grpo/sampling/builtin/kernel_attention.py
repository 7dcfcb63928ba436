"""A decode step's attention on a GPU, by a Triton kernel that reads and writes the KV cache in place.

The kernel finds a layer's cache through its address in a tensor, and each sequence's length in another. So a CUDA graph
depends on neither, and outlives the cache, which is freed while the model trains.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.model.packed.attention import Attend, ScoreTransform


class KernelAttention(NamedTuple):
    """One step's attention, for B sequences."""

    addresses: Tensor  # [layers, 1]: where each layer's cache starts
    table: Tensor  # [rows, L]: slots by position
    rows: Tensor  # [B]: each sequence's row of the table
    cached: Tensor  # [B]: how many of its tokens are in the cache
    new_slots: Tensor  # [B]: where its new key and value go

    def __call__(self, layer: int, window: int | None) -> Attend:
        return partial(_attend, self._replace(addresses=self.addresses[layer]), window or 0)


def _attend(
    step: KernelAttention, window: int, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform
) -> Tensor:
    return decode_attention(
        queries, keys, values, *step, transform.sinks, transform.scale, transform.softcap or 0.0, window
    )


# A custom operator is opaque to torch.compile. It declares no mutation, since no other operation of a step touches the
# KV cache that it writes.
@torch.library.custom_op("grpo::decode_attention", mutates_args=())
def decode_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    address: Tensor,
    table: Tensor,
    rows: Tensor,
    cached: Tensor,
    new_slots: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
) -> Tensor:
    from grpo.sampling.builtin.triton_kernels import launch

    queries = queries.contiguous()
    keys = keys.contiguous()
    if not values[0].is_contiguous():  # a joined projection leaves gaps between the rows, which need no copy
        values = values.contiguous()
    return launch(queries, keys, values, address, table, rows, cached, new_slots, sinks, scale, softcap, window)


@decode_attention.register_fake
def _output_like(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])
