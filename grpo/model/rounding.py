"""Round trained weights to half precision without losing what they have learned.

A short run moves a weight by far less than the gap between two bf16 numbers, so rounding to nearest puts it back where
it started. Stochastic rounding takes the next number with a chance equal to the share of the gap that the weight has
crossed. A layer sums over many weights, and so its output keeps the change.
"""

import math

import torch
from torch import Tensor

# Weights rounded at once: what fits a CPU's cache, or what keeps a GPU busy. One layer's experts may be 2**29.
CPU_CHUNK_WEIGHTS = 2**20
GPU_CHUNK_WEIGHTS = 2**24
ROUNDING_BYTES = 20  # the temporary memory that rounding takes for each weight of a chunk
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # the low bits of an fp32 number that each dtype lacks
QUIET_NAN = 0x7FC00000
# The noise is the R2 sequence on a grid of this width, laid over the flattened tensor. It spreads evenly over [0, 1).
GRID_WIDTH = 1024
ROW_STEP = 0.7548776662466927
COLUMN_STEP = 0.5698402909980532


def round_stochastically(weight: Tensor, dtype: torch.dtype, *, draw: int = 0) -> Tensor:
    """Return the weight in `dtype`. A value that `dtype` can hold stays as it is. Each `draw` has its own noise."""
    if weight.dtype == dtype or dtype not in DROPPED_BITS:
        return weight.to(dtype)
    result = weight.new_empty(weight.shape, dtype=dtype)
    store_rounded(result, weight, offset=draw * GRID_WIDTH)
    return result


@torch.no_grad()
def store_rounded(target: Tensor, weight: Tensor, delta: Tensor | None = None, *, offset: int = 0) -> None:
    """Write `weight + delta` to `target`, rounded stochastically. Autograd does not see the write.

    The noise depends only on an element's index in the flattened tensor. So every rank, every layout, a resumed run and
    an export get the same bits. If `target` is a shard, `offset` is the index of its first element.
    """
    result = target.data.contiguous()
    flat_weight = weight.reshape(-1)
    flat_delta = None if delta is None else delta.reshape(-1)
    size = CPU_CHUNK_WEIGHTS if target.device.type == "cpu" else GPU_CHUNK_WEIGHTS
    for start in range(0, target.numel(), size):
        chunk = slice(start, start + size)
        exact = flat_weight[chunk].to(target.device, torch.float32)
        if flat_delta is not None:
            exact = exact + flat_delta[chunk]
        if target.dtype in DROPPED_BITS:
            exact = _rounded(exact, target.dtype, offset + start)
        result.view(-1)[chunk] = exact
    if not target.is_contiguous():
        target.data.copy_(result)


def _rounded(exact: Tensor, dtype: torch.dtype, offset: int) -> Tensor:
    """Add noise to the bits that `dtype` lacks, and then clear them."""
    gap = 2 ** DROPPED_BITS[dtype]
    first_row, first_column = divmod(offset, GRID_WIDTH)
    end = first_column + len(exact)
    by_row = _sequence(first_row, math.ceil(end / GRID_WIDTH), ROW_STEP, gap, exact.device)
    by_column = _sequence(0, GRID_WIDTH, COLUMN_STEP, gap, exact.device)
    noise = (by_row[:, None] + by_column).view(-1)[first_column:end].bitwise_and_(gap - 1)
    bits = exact.view(torch.int32).clamp(max=QUIET_NAN)  # a GPU's NaN has every bit set, so the sum would overflow
    return bits.add_(noise).bitwise_and_(-gap).view(torch.float32)


def _sequence(first: int, count: int, step: float, gap: int, device: torch.device) -> Tensor:
    places = torch.arange(first + 1, first + count + 1, dtype=torch.float64, device=device)
    return places.mul_(step).frac_().mul_(gap).int()
