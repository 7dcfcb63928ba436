"""Round trained weights to half precision without losing what they have learned.

A short run moves a weight by far less than the gap between two bf16 numbers, so rounding to nearest puts it back where
it started. Stochastic rounding takes the next number with a chance equal to the share of the gap that the weight has
crossed. A layer sums over many weights, and so its output keeps the change.
"""

import torch
from torch import Tensor

# Weights rounded at once: what fits a CPU's cache, or what keeps a GPU busy. One layer's experts may be 2**29.
CPU_CHUNK_WEIGHTS = 2**20
GPU_CHUNK_WEIGHTS = 2**24
ROUNDING_BYTES = 20  # of temporaries, for each of those weights
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 number
# The steps of the R2 sequence, whose sums modulo 1 spread evenly along every row and every column.
ROW_STEP = 0.7548776662466927
COLUMN_STEP = 0.5698402909980532


def round_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight in `dtype`. A value that `dtype` can hold stays as it is."""
    if weight.dtype == dtype or dtype not in DROPPED_BITS:
        return weight.to(dtype)
    result = torch.empty_like(weight, dtype=dtype)
    store_sum(result, weight)
    return result


@torch.no_grad()
def store_sum(target: Tensor, weight: Tensor, delta: Tensor | None = None) -> None:
    """Write `weight + delta` to `target`, rounded stochastically. Autograd does not see the write.

    The noise depends only on an element's place, so every rank, every layout and a resumed run get the same bits.
    """
    rows = torch.atleast_2d(target.data)
    if not rows.numel():
        return
    budget = CPU_CHUNK_WEIGHTS if target.device.type == "cpu" else GPU_CHUNK_WEIGHTS
    step = max(1, budget // rows[0].numel())
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        exact = torch.atleast_2d(weight)[part].float()
        if delta is not None:
            exact = exact + torch.atleast_2d(delta)[part]
        rows[part] = _rounded(exact, target.dtype, start) if target.dtype in DROPPED_BITS else exact


def _rounded(exact: Tensor, dtype: torch.dtype, start: int) -> Tensor:
    """Add noise to the bits that `dtype` lacks, and then clear them. `start` is this part's place in its tensor."""
    gap = 2 ** DROPPED_BITS[dtype]
    row_count = exact.shape[:-1].numel()
    first_row = start * row_count // len(exact)
    by_row = _sequence(first_row, row_count, ROW_STEP, gap, exact.device).view(*exact.shape[:-1], 1)
    by_column = _sequence(0, exact.shape[-1], COLUMN_STEP, gap, exact.device)
    noise = (by_row + by_column).bitwise_and_(gap - 1)
    bits = noise.add_(exact.view(torch.int32)).bitwise_and_(-gap)
    return torch.where(exact.isnan(), exact, bits.view(torch.float32))  # the sum may turn a NaN's bits into a number


def _sequence(first: int, count: int, step: float, gap: int, device: torch.device) -> Tensor:
    places = torch.arange(first + 1, first + count + 1, dtype=torch.float64, device=device)
    return places.mul_(step).frac_().mul_(gap).int()
