from itertools import pairwise

import pytest
import torch

from grpo.model import rounding
from grpo.model.rounding import round_stochastically, store_rounded
from tests.support.launch import assert_identical

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@HALVES
@pytest.mark.parametrize("share", [0.0, 0.01, 0.1, -0.3])
@pytest.mark.parametrize("shape", [(20_000,), (200, 100), (4, 50, 100)])
def test_a_change_far_below_the_last_digit_survives_on_average(dtype, share, shape):
    torch.manual_seed(0)
    base = (1.1 + 0.8 * torch.rand(shape)).to(dtype).float() * torch.randn(shape).sign()
    last_digit = torch.finfo(dtype).eps
    moves = (round_stochastically(base + share * last_digit, dtype) - base) / last_digit
    assert moves.mean() == pytest.approx(share, rel=0.2) and moves.abs().max() == (share != 0)


@HALVES
@pytest.mark.parametrize("seed", range(5))
def test_each_value_becomes_one_of_its_two_neighbours(dtype, seed):
    torch.manual_seed(seed)
    exact = torch.randn(40, 30) * 10.0 ** torch.randint(-7, 4, (40, 30))
    result = round_stochastically(exact, dtype)
    below, above = (torch.nextafter(result, torch.full_like(result, end)).float() for end in (-torch.inf, torch.inf))
    assert result.dtype == dtype and ((below < exact) & (exact < above)).all()


@HALVES
def test_values_that_are_not_finite_stay_so(dtype):
    gpu_nan = torch.full((1000,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(gpu_nan, dtype).isnan().all()
    assert round_stochastically(torch.tensor([torch.inf, -torch.inf]), dtype).tolist() == [torch.inf, -torch.inf]
    assert round_stochastically(torch.tensor(torch.inf), dtype) == torch.inf


def test_the_result_does_not_depend_on_the_chunks_or_the_strides(monkeypatch):
    torch.manual_seed(0)
    weight = torch.randn(5, 6, 7).bfloat16()
    delta = torch.randn(7, 6, 5).permute(2, 1, 0) / 1000
    expected = round_stochastically((weight + delta).contiguous(), torch.bfloat16)
    monkeypatch.setattr(rounding, "CPU_CHUNK_WEIGHTS", 90)
    transposed = weight.mT.contiguous().mT
    store_rounded(transposed, weight, delta)
    store_rounded(weight, weight, delta)
    assert_identical([weight, transposed], [expected, expected])


@HALVES
@pytest.mark.parametrize("seed", range(5))
def test_shards_are_rounded_as_their_whole_is(dtype, seed):
    torch.manual_seed(seed)
    exact = torch.randn(5000)
    result = torch.empty(5000, dtype=dtype)
    for start, end in pairwise([0, *sorted(torch.randint(5000, (4,)).tolist()), 5000]):
        store_rounded(result[start:end], exact[start:end], offset=start)
    assert_identical(result, round_stochastically(exact, dtype))


@pytest.mark.parametrize("width", [576, 896, 1024, 2048, 2560, 4096, 5120])
def test_a_change_to_one_row_or_one_column_survives(width):
    moved = round_stochastically(torch.full((512, width), 1 + 0.1 * 2**-7), torch.bfloat16) > 1
    for shares in (moved.float().mean(0), moved.float().mean(1)):
        assert shares.min() > 0.07 and shares.max() < 0.13
