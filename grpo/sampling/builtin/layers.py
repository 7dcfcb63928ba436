"""Faster forwards that the model's linear layers, blocks and experts get while it samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from grpo.model.adapters.saved_weights import ROWS
from grpo.model.forwards import Forwards
from grpo.model.language_model import LanguageModel
from grpo.runtime.hardware import free_bytes, native_precisions

MAX_PREPACKED_BYTES = 2**31

DENSE = "grpo_every_expert"  # the name under which transformers knows `every_expert`


def prepacked_linears(model: LanguageModel) -> Forwards:
    """Return CPU forwards with prepacked weights, if that copy is cheap. oneDNN reorders plain ones for every token."""
    layers = [layer for layer in model.text_modules() if type(layer) is nn.Linear and not hasattr(layer, ROWS)]
    dtype = model.head.weight.dtype
    size = sum(layer.weight.nbytes for layer in layers)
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


def compiled_blocks(model: LanguageModel) -> Forwards:
    """Return compiled forwards. A block's weights and KV cache are arguments, so one compilation serves all blocks."""
    return {block: partial(_compiled_block(), block) for block in model.blocks.values()}


@cache
def _compiled_block() -> Callable[..., Any]:
    return torch.compile(run_block, dynamic=True)


def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def decoding_experts(model: LanguageModel) -> Iterator[None]:
    """Fix the implementation of a mixture of experts for decode steps on a GPU.

    transformers' grouped matmul reads each expert once, but only Hopper and later cards have its kernel, and only in
    bf16. Elsewhere the grouped matmul syncs with the host, so in a CUDA graph transformers gathers a copy of the
    weights for every token. A decode step has few rows and is bound by reading weights, so running all experts on all
    rows is far cheaper. transformers' own choice may also differ between a capture and the step before it.
    """
    config = model.config
    device = model.device
    stock = getattr(config, "_experts_implementation", None)
    ExpertsInterface.register(DENSE, every_expert)
    if device.type != "cpu":
        is_grouped = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
        is_bf16 = model.head.weight.dtype == torch.bfloat16
        config._experts_implementation = "grouped_mm" if is_grouped and is_bf16 else DENSE
    try:
        yield
    finally:
        config._experts_implementation = stock


def every_expert(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run each expert on all of `hidden` [B, H], and add up the outputs of each row's chosen ones."""

    def linear(name: str, inputs: Tensor) -> Tensor:
        weight = getattr(experts, name)
        output = inputs.to(weight.dtype).expand(len(weight), -1, -1).bmm(weight if experts.is_transposed else weight.mT)
        return output + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else output

    if experts.has_gate:
        inner = experts._apply_gate(linear("gate_up_proj", hidden).flatten(0, 1)).unflatten(0, (-1, len(hidden)))
    else:
        inner = experts.act_fn(linear("up_proj", hidden))
    rows = torch.arange(len(hidden), device=hidden.device)[:, None]
    chosen = linear("down_proj", inner)[top_k_index, rows]
    return (chosen * top_k_weights[:, :, None]).sum(1).to(hidden.dtype)
