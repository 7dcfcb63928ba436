"""Attention by tiles.

A tile is a few queries, a list of the keys that any of them sees, and a mask. Packs and the KV cache both
attend this way, with the one fused kernel that every device has.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A GPU's kernel would copy the mask in every layer if the length of its rows were not a multiple of this.
KEYS_MULTIPLE = 16


class ScoreTransform(NamedTuple):
    """The scale and soft cap that turn the dot product of a query and a key into an attention score."""

    scale: float
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: a learned score that joins each softmax, and has no value


# One layer's attention: (queries [T, heads, D], keys and values [T, kv_heads, D], transform) -> [T, heads, D]
Attend = Callable[[Tensor, Tensor, Tensor, ScoreTransform], Tensor]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def score_bias(visible: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Convert a mask [B, Q, K] to the additive bias of `attend_tiles`, with `group_size` query heads per KV head."""
    bias = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device)
    bias.masked_fill_(visible, 0)
    if visible.shape[1] > 1:  # a single query's row is broadcast
        bias = bias.repeat_interleave(group_size, dim=1)
    return bias[:, None]


def attend_tiles(queries: Tensor, states: Tensor, bias: Tensor, transform: ScoreTransform) -> Tensor:
    """Attend in B tiles at once. `queries` is [B * Q, heads, D], and `states` (keys, values) [B, K, kv_heads, 2 * D].

    The G query heads of one KV head become more queries, [B, kv_heads, Q * G, D], so no key is repeated for them.
    The kernels compute scores in fp32, so those cannot overflow fp16.
    """
    if transform.sinks is not None:
        return _attend_with_sinks(queries, states, bias, transform, transform.sinks)
    tiles, _, kv_heads, _ = states.shape
    count, heads, width = queries.shape
    grouped = queries.reshape(tiles, -1, kv_heads, heads // kv_heads, width).transpose(1, 2).flatten(2, 3)
    keys, values = states.transpose(1, 2).split([width, states.shape[3] - width], dim=3)
    if transform.softcap:  # no fused kernel has a soft cap
        cap = transform.softcap
        scores = torch.tanh(grouped.float() @ keys.float().mT * (transform.scale / cap)) * cap
        output = (scores + bias).softmax(-1).to(values.dtype) @ values
    else:
        output = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=bias, scale=transform.scale)
    return output.unflatten(2, (-1, heads // kv_heads)).transpose(1, 2).reshape(count, heads, -1)


def _attend_with_sinks(
    queries: Tensor, states: Tensor, bias: Tensor, transform: ScoreTransform, sinks: Tensor
) -> Tensor:
    """Attend with the same kernel, by making the sink one more key, whose value is 0.

    Queries get a new channel that holds their head's sink. Only the new key is not 0 there, so its score is the sink.
    """
    width = queries.shape[2]
    extra = 8  # a GPU's kernel takes widths that are a multiple of 8
    sink_channels = F.pad((sinks / transform.scale).to(queries.dtype)[:, None], (0, extra - 1))
    queries = torch.cat([queries, sink_channels.expand(len(queries), -1, -1)], dim=2)
    # The new key goes first, with masked ones that keep the number of keys aligned.
    keys, values = (F.pad(part, (0, extra, 0, 0, KEYS_MULTIPLE, 0)) for part in states.tensor_split([width], dim=3))
    keys[:, 0, :, width].fill_(1)
    bias = F.pad(bias, (KEYS_MULTIPLE, 0))
    bias[..., 1:KEYS_MULTIPLE].fill_(-torch.inf)
    output = attend_tiles(queries, torch.cat([keys, values], dim=3), bias, transform._replace(sinks=None))
    return output[:, :, :-extra]


def key_owner(keys_by_layer: dict[int, Tensor], layer: int, keys: Tensor) -> int:
    """Note a layer's keys, and return the first layer that had the same tensor. Gemma 4's last layers reuse keys."""
    keys_by_layer[layer] = keys
    return next(owner for owner, own in keys_by_layer.items() if own.untyped_storage() is keys.untyped_storage())
