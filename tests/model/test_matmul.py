import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.model import matmul
from tests.model.test_log_probs import random_samples
from tests.support.tiny import make_lm, wrap


class ProductDtypes(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__:
            self.seen |= {args[0].dtype}
        return func(*args, **(kwargs or {}))


def test_bf16_matmuls_through_fp32_give_the_same_log_probs_and_gradients(monkeypatch):
    results = []
    for is_slow in (False, True):
        monkeypatch.setattr(matmul, "_has_slow_bf16", lambda is_slow=is_slow: is_slow)
        model = wrap(make_lm("biased head").bfloat16())
        with ProductDtypes() as dtypes, matmul.bf16_matmul_in_fp32(model):
            logprobs = model(random_samples(0), 1.0)[0]
            logprobs.sin().sum().backward()
        assert (torch.bfloat16 not in dtypes.seen) == is_slow
        results.append((logprobs, torch.cat([weight.grad.flatten().float() for weight in model.parameters()])))
    for native, through_fp32 in zip(*results, strict=True):
        assert (native - through_fp32).norm() < 0.01 * native.norm()
