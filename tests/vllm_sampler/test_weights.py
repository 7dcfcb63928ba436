import pytest
import torch

from grpo.sampling.vllm.worker import Checksum


def checksum(tensors):
    total = Checksum()
    list(total.of(tensors.items()))
    return str(total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_checksum_sees_one_last_digit_and_not_the_order(dtype):
    torch.manual_seed(0)
    tensors = {"a": torch.randn(7, 5).to(dtype).T, "b": torch.randn(3).to(dtype), "scalar": torch.tensor(True)}
    before = checksum(tensors)
    assert checksum({name: tensors[name].contiguous() for name in reversed(tensors)}) == before
    assert checksum({"a": tensors["b"], "b": tensors["a"], "scalar": tensors["scalar"]}) != before
    tensors["b"][1] = torch.nextafter(tensors["b"][1], torch.tensor(9, dtype=dtype))
    assert checksum(tensors) != before
