"""Flash-Decoding (https://pytorch.org/blog/flash-decoding/) over a table of slots.

`attend_split` runs for each sequence, KV head and split of the cached keys, so that one long sequence still fills the
GPU. It reads each key once, for all query heads that share it. `merge_splits` then joins the splits with the new
token's own key and with any sink, and writes the new key and value to the cache. Triton would compile a kernel's
type annotations, so they have none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SPLITS = 16
MIN_SPLIT_KEYS = 128
TILE_BYTES = 2**14  # of the keys that a program holds at once. Old cards have 64 KB of shared memory
STAGES = 2  # tiles that are being loaded at once


def launch(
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
    """Attend with contiguous queries [B, heads, D], keys, and rows of values. A `softcap` or `window` of 0 is none."""
    count, heads, width = queries.shape
    _, kv_heads, value_width = values.shape
    partials = queries.new_empty(count, heads, SPLITS, value_width, dtype=torch.float32)
    log_sums = queries.new_empty(count, heads, SPLITS, dtype=torch.float32)
    output = queries.new_empty(count, heads, value_width)
    shared, for_splits = constants(heads, kv_heads, width, value_width, queries.itemsize, has_softcap=softcap > 0)
    attend_split[count, kv_heads, SPLITS](
        queries, address, table, rows, cached, partials, log_sums, table.stride(0), window or 2**30, scale, softcap,
        **shared, **for_splits, num_stages=STAGES,
    )  # fmt: skip
    merge_splits[count, heads](
        queries, keys, values, address, new_slots, sinks, partials, log_sums, output, values.stride(0), scale, softcap,
        **shared,
    )  # fmt: skip
    return output


def constants(
    heads: int, kv_heads: int, width: int, value_width: int, itemsize: int, *, has_softcap: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the compile-time constants of both kernels, and those of `attend_split` alone."""

    def padded(size: int) -> int:  # a matmul's sides are powers of two, from 16 up
        return max(16, triton.next_power_of_2(size))

    shared = {
        "KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "D": width, "DV": value_width, "PADDED_D": padded(width),
        "PADDED_DV": padded(value_width), "SPLITS": SPLITS, "HAS_SOFTCAP": has_softcap,
    }  # fmt: skip
    tile_keys = min(64, padded(TILE_BYTES // itemsize // padded(max(width, value_width))))
    return shared, {"PADDED_GROUP": padded(heads // kv_heads), "TILE_KEYS": tile_keys, "MIN_SPLIT_KEYS": MIN_SPLIT_KEYS}


@triton.jit
def _transformed(products, scale, softcap, HAS_SOFTCAP: tl.constexpr):
    scores = products * scale
    if HAS_SOFTCAP:
        scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap  # tanh
    return scores


@triton.jit
def _cache_at(address, like):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def attend_split(
    queries, address, table, rows, cached, partials, log_sums, table_stride, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr, SPLITS: tl.constexpr, HAS_SOFTCAP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    TILE_KEYS: tl.constexpr, MIN_SPLIT_KEYS: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    length = tl.load(cached + sequence).to(tl.int32)
    first = tl.maximum(length + 1 - window, 0)
    split_keys = tl.maximum(tl.cdiv(length - first, SPLITS * TILE_KEYS) * TILE_KEYS, MIN_SPLIT_KEYS)
    start = first + split * split_keys
    end = tl.minimum(start + split_keys, length)

    members = tl.arange(0, PADDED_GROUP)
    channels = tl.arange(0, PADDED_D)
    value_channels = tl.arange(0, PADDED_DV)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + members
    is_head = members < GROUP
    if start >= end:
        tl.store(log_sums + heads * SPLITS + split, float("-inf"), mask=is_head)
        return

    query = tl.load(
        queries + heads[:, None] * D + channels[None, :], mask=is_head[:, None] & (channels < D)[None, :], other=0.0
    )
    cache = _cache_at(address, queries)
    own_slots = table + tl.load(rows + sequence) * table_stride
    peak = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    mass = tl.zeros([PADDED_GROUP], tl.float32)
    weighted = tl.zeros([PADDED_GROUP, PADDED_DV], tl.float32)
    for tile in range(start, end, TILE_KEYS):
        positions = tile + tl.arange(0, TILE_KEYS)
        is_seen = positions < end
        slots = tl.load(own_slots + positions, mask=is_seen, other=0)
        entries = cache + (slots[:, None] * KV_HEADS + kv_head) * (D + DV)
        keys = tl.load(entries + channels[None, :], mask=is_seen[:, None] & (channels < D)[None, :], other=0.0)
        is_value = is_seen[:, None] & (value_channels < DV)[None, :]
        values = tl.load(entries + D + value_channels[None, :], mask=is_value, other=0.0)

        scores = _transformed(tl.dot(query, tl.trans(keys), input_precision="ieee"), scale, softcap, HAS_SOFTCAP)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        mass = mass * shrink + tl.sum(weights, 1)
        peak = new_peak

    tl.store(log_sums + heads * SPLITS + split, peak + tl.log(mass), mask=is_head)
    results = partials + (heads[:, None] * SPLITS + split) * DV + value_channels[None, :]
    tl.store(results, weighted / mass[:, None], mask=is_head[:, None] & (value_channels < DV)[None, :])


@triton.jit
def merge_splits(
    queries, keys, values, address, new_slots, sinks, partials, log_sums, output, value_stride, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PADDED_D: tl.constexpr,
    PADDED_DV: tl.constexpr, SPLITS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    own_head = tl.program_id(1)
    head = sequence * KV_HEADS * GROUP + own_head
    kv_head = own_head // GROUP
    channels = tl.arange(0, PADDED_D)
    value_channels = tl.arange(0, PADDED_DV)
    splits = tl.arange(0, SPLITS)
    is_key = channels < D
    is_value = value_channels < DV
    query = tl.load(queries + head * D + channels, mask=is_key, other=0.0)
    key = tl.load(keys + (sequence * KV_HEADS + kv_head) * D + channels, mask=is_key, other=0.0)
    value = tl.load(values + sequence * value_stride + kv_head * DV + value_channels, mask=is_value, other=0.0)
    if own_head % GROUP == 0:
        entry = _cache_at(address, queries) + (tl.load(new_slots + sequence) * KV_HEADS + kv_head) * (D + DV)
        tl.store(entry + channels, key, mask=is_key)
        tl.store(entry + D + value_channels, value, mask=is_value)

    score = _transformed(tl.sum(query.to(tl.float32) * key.to(tl.float32)), scale, softcap, HAS_SOFTCAP)
    split_log_sums = tl.load(log_sums + head * SPLITS + splits)
    peak = tl.maximum(score, tl.max(split_log_sums))
    weights = tl.exp(split_log_sums - peak)
    own_weight = tl.exp(score - peak)
    mass = tl.sum(weights) + own_weight
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + own_head).to(tl.float32) - peak)
    results = partials + (head * SPLITS + splits[:, None]) * DV + value_channels[None, :]
    is_result = (split_log_sums != float("-inf"))[:, None] & is_value[None, :]
    weighted = tl.sum(weights[:, None] * tl.load(results, mask=is_result, other=0.0), 0)
    weighted += own_weight * value.to(tl.float32)
    tl.store(output + head * DV + value_channels, (weighted / mass).to(output.dtype.element_ty), mask=is_value)
