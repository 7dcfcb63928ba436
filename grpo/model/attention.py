"""Attention by tiles, plugged into transformers' models through `AttentionInterface`.

A tile is a few queries, a list of the keys that any of them sees, and a mask. Packs and the sampler's cache both
attend this way, with the one fused kernel that every device has.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A GPU's kernel would copy a mask, in every layer, whose rows are not a multiple of this.
KEYS_MULTIPLE = 16


class Scoring(NamedTuple):
    """How a product of a query and a key becomes a score."""

    scale: float
    softcap: float | None


# One layer's attention: (queries [T, heads, D], keys and values [T, kv_heads, D], scoring) -> [T, heads, D]
Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


def delegated_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Hand attention to the `attend` that was passed to the block's forward. Its inputs are [B, heads, T, D]."""
    for feature in ("s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
    queries, keys, values = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    return attend(queries, keys, values, scoring).unflatten(0, (query.shape[0], query.shape[2])), None


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def score_bias(visible: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """A mask [B, Q, K], as `attend_tiles` takes it for `group_size` query heads to each key head."""
    bias = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device)
    bias.masked_fill_(visible, 0)
    if visible.shape[1] > 1:  # a single query's row is broadcast
        bias = bias.repeat_interleave(group_size, dim=1)
    return bias[:, None]


def attend_tiles(queries: Tensor, states: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """B tiles in one call. `queries` is [B * Q, heads, D], and `states` [B, K, kv_heads, 2 * D] holds keys and values.

    The G query heads of one key head become more queries, [B, kv_heads, Q * G, D], so no key is repeated for them.
    The kernels compute scores in fp32, so those cannot overflow fp16.
    """
    tiles, _, kv_heads, _ = states.shape
    count, heads, width = queries.shape
    grouped = queries.reshape(tiles, -1, kv_heads, heads // kv_heads, width).transpose(1, 2).flatten(2, 3)
    keys, values = states.transpose(1, 2).split([width, states.shape[3] - width], dim=3)
    if scoring.softcap:  # no fused kernel has it
        scores = torch.tanh(grouped.float() @ keys.float().mT * (scoring.scale / scoring.softcap)) * scoring.softcap
        output = (scores + bias).softmax(-1).to(values.dtype) @ values
    else:
        output = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=bias, scale=scoring.scale)
    return output.unflatten(2, (-1, heads // kv_heads)).transpose(1, 2).reshape(count, heads, -1)
