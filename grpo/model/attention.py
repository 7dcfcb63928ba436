"""Attention over a pack, plugged into transformers' models through `AttentionInterface`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from grpo.model.packing import Pack

# (layer, queries [B, heads, T, D], keys and values [B, kv_heads, T, D], scale) -> [B, T, heads, D]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def delegated_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Hand attention to the `attend` that was passed to the model's forward."""
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None


def _prefix_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """Causal, for queries that are the last of the keys. A GPU's kernels need only be told so.

    For the segment `x y` below the prompt `A B C`, [2 queries, 5 keys]:

             A  B  C  x    y
        x    0  0  0  0  -inf
        y    0  0  0  0    0
    """
    if device.type != "cpu":
        return causal_lower_right(queries, keys)
    return torch.full((queries, keys), -torch.inf, dtype=torch.float32).triu_(keys - queries + 1)


def pack_attention(pack: Pack, keep: Callable[[int, Tensor, Tensor], None] | None = None) -> Attend:
    """One fused attention call for each segment, so that no work goes to padding or to other branches.

    `keep` is handed each layer's keys and values, [kv_heads, T, D].
    """
    lengths = [len(segment) for segment in pack.segments]
    mask_of = cache(_prefix_mask)  # for all layers, and all segments of one shape

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if keep:
            keep(layer, key[0], value[0])
        dtype = query.dtype
        if query.device.type == "cpu":  # its fused backward pass is a third faster in fp32
            query, key, value = query.float(), key.float(), value.float()
        queries = query[0].unflatten(0, (key.shape[1], -1))  # [kv_heads, heads / kv_heads, T, D]
        # One split has one backward pass; a slice for each segment would build a whole-pack gradient each.
        keys, values = (states.transpose(0, 1).split(lengths, dim=2) for states in (key, value))
        outputs = []
        for segment_queries, path in zip(queries.split(lengths, dim=2), pack.paths, strict=True):
            seen_keys, seen_values = (
                torch.cat([states[segment] for segment in path], dim=2).expand(-1, queries.shape[1], -1, -1)
                for states in (keys, values)
            )
            mask = mask_of(segment_queries.shape[2], seen_keys.shape[2], query.device) if len(path) > 1 else None
            output = F.scaled_dot_product_attention(
                segment_queries, seen_keys, seen_values, attn_mask=mask, is_causal=mask is None, scale=scale
            )
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)[None].to(dtype)

    return attend
