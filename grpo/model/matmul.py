"""Run bf16 matmuls in fp32, on CPUs where that is the faster way to the same result."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.model.language_model import LanguageModel

MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.mm.out)


def bf16_matmul_in_fp32(model: LanguageModel) -> AbstractContextManager[object]:
    """Run a whole pass's bf16 matmuls in fp32, if that is faster.

    The sampler does not use this, since its matmuls have too few rows to repay the cast of the weights.
    """
    if model.device.type == "cpu" and model.head.weight.dtype == torch.bfloat16 and _has_slow_bf16():
        return _MatmulInFp32()
    return nullcontext()


@cache
def _has_slow_bf16() -> bool:
    """Detect a CPU without bf16 instructions, or an Intel one without AMX, where they run at half of fp32's rate."""
    if not torch.cpu._is_avx512_bf16_supported():
        return True
    cpu_info = Path("/proc/cpuinfo")  # a timing could choose differently when the run resumes
    if not cpu_info.exists():
        return False
    text = cpu_info.read_text()
    return "GenuineIntel" in text and "amx_bf16" not in text


class _MatmulInFp32(TorchDispatchMode):
    """A mode that upcasts bf16 matmuls. The bf16 kernel accumulates in fp32 too, so only the sum's order differs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func not in MATMULS or args[0].dtype != torch.bfloat16:
            return func(*args, **options)
        out: Tensor | None = options.pop("out", None)
        product = func.overloadpacket(*(matrix.float() for matrix in args), **options)
        return product.bfloat16() if out is None else out.copy_(product)
