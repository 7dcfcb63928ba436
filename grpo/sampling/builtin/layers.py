"""Faster forwards that some of the model's modules get while it samples."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo.model.adapters.saved_weights import ROWS
from grpo.model.forwards import Forwards
from grpo.model.language_model import LanguageModel
from grpo.runtime.hardware import free_bytes, native_precisions

MAX_PREPACKED_BYTES = 2**31


def prepacked_linears(model: LanguageModel) -> Forwards:
    """Return CPU forwards with prepacked weights, if the copy is cheap. oneDNN would reorder them for every token."""
    layers = [layer for layer in model.text_modules() if type(layer) is nn.Linear and not hasattr(layer, ROWS)]
    dtype, size = model.head.weight.dtype, sum(layer.weight.nbytes for layer in layers)
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return {}
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and "bf16" in native_precisions(model.device))
    if not is_native or size >= min(MAX_PREPACKED_BYTES, free_bytes(model.device) / 2):
        return {}
    return {
        layer: partial(_packed_linear, torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32), layer.bias)
        for layer in layers
    }


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor, delta: Tensor | None = None) -> Tensor:
    """Run a linear layer. oneDNN adds an adapter's output, `delta`, before it rounds."""
    if delta is None:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(inputs, delta.to(inputs.dtype), weight, bias, "add")


def fused_norms(model: LanguageModel) -> Forwards:
    """Return forwards that compute Llama's RMSNorm, which most families copy, in one GPU operation instead of eight."""
    norms: list[Any] = [module for module in model.text_modules() if type(module).__name__.endswith("RMSNorm")]
    return {
        norm: partial(F.rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon)
        for norm in norms
        if hasattr(norm, "variance_epsilon") and hasattr(norm, "weight")
    }


def compiled_blocks(model: LanguageModel) -> Forwards:
    """Return compiled forwards. A block's weights and KV cache are arguments, so one compilation serves all blocks."""
    return {block: partial(_compiled_block(), block) for block in model.blocks.values()}


@cache
def _compiled_block() -> Callable[..., Any]:
    return torch.compile(run_block, dynamic=True)


def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)
