"""A Triton kernel for one token of a linear recurrence. It reads each state from its row once, and writes it once.

    state  = exp(log_decay) * state
    state += key x beta * (value - key . state)      the delta rule; Mamba-2 leaves out `key . state`
    output = query . state

Triton would compile a kernel's type annotations, so it has none.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE_VALUES = 32  # the columns of a state that one program holds
NORM_EPSILON = tl.constexpr(1e-6)  # transformers' own


def launch(pool: Tensor, output: Tensor, inputs: list[Tensor], is_delta_rule: bool, normalises: bool) -> None:
    """Advance the states in `pool` [rows, heads, K, V], which may have any strides. The `inputs` are contiguous."""
    reads, writes, queries, keys, values, log_decays, betas = inputs
    count, key_heads, key_width = keys.shape
    _, heads, value_width = values.shape
    advance[count, heads, triton.cdiv(value_width, TILE_VALUES)](
        pool, output, reads, writes, queries, keys, values, log_decays, betas,
        **constants(heads, key_heads, key_width, value_width, pool.stride(), is_delta_rule, normalises),
    )  # fmt: skip


def constants(
    heads: int,
    key_heads: int,
    key_width: int,
    value_width: int,
    strides: tuple[int, ...],
    is_delta_rule: bool,
    normalises: bool,
) -> dict[str, float]:
    return {
        "HEADS": heads, "KEY_HEADS": key_heads, "K": key_width, "V": value_width,
        "PADDED_K": triton.next_power_of_2(key_width), "TILE_V": TILE_VALUES, "IS_DELTA_RULE": is_delta_rule,
        "NORMALISES": normalises, "SCALE": key_width**-0.5 if is_delta_rule else 1.0,
    } | dict(zip(("ROW_STRIDE", "HEAD_STRIDE", "KEY_STRIDE", "VALUE_STRIDE"), strides, strict=True))  # fmt: skip


@triton.jit
def advance(
    pool, output, reads, writes, queries, keys, values, log_decays, betas,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PADDED_K: tl.constexpr,
    TILE_V: tl.constexpr, IS_DELTA_RULE: tl.constexpr, NORMALISES: tl.constexpr, SCALE: tl.constexpr,
    ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    own_head = tl.program_id(1)
    head = sequence * HEADS + own_head
    key_head = sequence * KEY_HEADS + own_head // (HEADS // KEY_HEADS)
    channels = tl.arange(0, PADDED_K)
    columns = tl.program_id(2) * TILE_V + tl.arange(0, TILE_V)
    is_key = channels < K
    is_value = columns < V

    query = tl.load(queries + key_head * K + channels, mask=is_key, other=0.0).to(tl.float32)
    key = tl.load(keys + key_head * K + channels, mask=is_key, other=0.0).to(tl.float32)
    value = tl.load(values + head * V + columns, mask=is_value, other=0.0).to(tl.float32)
    if NORMALISES:
        query /= tl.sqrt(tl.sum(query * query) + NORM_EPSILON)
        key /= tl.sqrt(tl.sum(key * key) + NORM_EPSILON)

    tile = pool + own_head * HEAD_STRIDE + channels[:, None] * KEY_STRIDE + columns[None, :] * VALUE_STRIDE
    is_inside = is_key[:, None] & is_value[None, :]
    state = tl.load(tile + tl.load(reads + sequence) * ROW_STRIDE, mask=is_inside, other=0.0)
    state *= tl.exp(tl.load(log_decays + head).to(tl.float32))
    if IS_DELTA_RULE:
        value -= tl.sum(state * key[:, None], 0)
    state += key[:, None] * (value * tl.load(betas + head).to(tl.float32))[None, :]
    tl.store(tile + tl.load(writes + sequence) * ROW_STRIDE, state, mask=is_inside)
    result = tl.sum(state * query[:, None], 0) * SCALE
    tl.store(output + head * V + columns, result.to(output.dtype.element_ty), mask=is_value)
