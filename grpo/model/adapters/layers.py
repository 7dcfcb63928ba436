"""Make peft's LoRA layers keep a small adapter's effect in half precision.

peft rounds the base layer's output, and then adds the adapter's. The base output is already a bf16 number, so the sum
rounds back to it unless the adapter's output exceeds half the gap to the next bf16 number. Merging loses an adapter in
the same way.

    a linear layer       the adapter's output is added inside the matmul, which accumulates in fp32 and rounds once
    any other layer      the sum of the two outputs is rounded stochastically
    experts, a merge     the sum of the two weights is rounded stochastically
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpo.model.forwards import hiding_weight, replace_forwards
from grpo.model.rounding import DROPPED_BITS, round_stochastically, store_rounded

ReadMatrix = Callable[[torch.dtype], Tensor]  # returns a frozen weight as [inputs, outputs], in this dtype


def lora_layers(lm: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in lm.named_modules() if hasattr(module, "lora_A")}


def adapted_weight(layer: Any) -> nn.Parameter:
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def keep_small_changes(lm: nn.Module) -> None:
    """Replace the forward pass of the model's LoRA layers, and the merge that peft's `merge_and_unload` makes."""
    for layer in lora_layers(lm).values():
        base = layer.get_base_layer()
        if hasattr(layer, "parameter_name"):
            replace_forwards({layer: partial(_experts_forward, layer)})
        elif isinstance(base, nn.Linear | Conv1D | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            replace_forwards({layer: partial(_adapted_forward, layer)})
        else:
            continue
        if type(base) in (nn.Linear, Conv1D):
            replace_forwards({base: partial(_linear_forward, base)})
            base.adds_delta = True
        layer.unload_and_optionally_merge_module = partial(_unload, layer)


def frozen_linear(inputs: Tensor, read_matrix: ReadMatrix, delta: Tensor) -> Tensor:
    """Return `inputs @ matrix + delta`, rounded once."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    delta_rows = delta.reshape(-1, delta.shape[-1]).to(inputs.dtype)
    if torch.is_grad_enabled():
        return _FrozenAddmm.apply(delta_rows, rows, read_matrix).view(delta.shape)
    return torch.addmm(delta_rows, rows, read_matrix(inputs.dtype)).view(delta.shape)


class _FrozenAddmm(torch.autograd.Function):
    """An `addmm` that reads its weight again in the backward pass, so that no gathered or dequantized copy is kept."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, inputs: Tensor, read_matrix: ReadMatrix) -> Tensor:
        ctx.read_matrix = read_matrix
        return torch.addmm(delta, inputs, read_matrix(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs_grad = grad @ ctx.read_matrix(grad.dtype).T if ctx.needs_input_grad[1] else None
        return grad, inputs_grad, None


def _linear_forward(base: Any, inputs: Tensor, delta: Tensor | None = None) -> Tensor:
    """Run a base layer, and add the adapter's output `delta` inside the matmul.

    This replaces the layer's `forward`, and so finds the weight gathered under ZeRO-3, and cast in an upcast block.
    """
    if delta is None:
        output = inputs @ base.weight if isinstance(base, Conv1D) else nn.functional.linear(inputs, base.weight)
    elif base.weight.requires_grad:  # a user has unfrozen the weight in a model object
        output = inputs @ _matrix(base, inputs.dtype) + delta.to(inputs.dtype)
    else:
        output = frozen_linear(inputs, partial(_matrix, base), delta)
    return output if base.bias is None else output + base.bias  # added to `delta`, a large bias would swallow it


def _matrix(base: Any, dtype: torch.dtype) -> Tensor:
    weight = base.weight.to(dtype)
    return weight if isinstance(base, Conv1D) else weight.T


def _plain_adapter(layer: Any, options: dict[str, Any]) -> str | None:
    """Return the layer's one active adapter, or None in any other state that a user's model object may be in."""
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    is_plain = not (layer.disable_adapters or layer.merged or layer.lora_variant or "adapter_names" in options)
    return adapters[0] if is_plain and len(adapters) == 1 else None


def _adapted_forward(layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    adapter = _plain_adapter(layer, kwargs)
    if adapter is None:
        return type(layer).forward(layer, inputs, *args, **kwargs)
    down = layer.lora_A[adapter]
    cast_inputs = inputs.to(down.weight.dtype) if layer.cast_input_dtype_enabled else inputs
    reduced = down(layer.lora_dropout[adapter](cast_inputs))
    delta = layer.lora_B[adapter](reduced * layer.scaling[adapter])
    base = layer.base_layer
    if getattr(base, "adds_delta", False):
        return base(inputs, delta)
    output = base(inputs, *args, **kwargs)
    result = output + delta.to(output.dtype)
    store_rounded(result, output, delta)
    return result


def _experts_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run experts, or a router, with the adapter folded into their weight for this call."""
    adapter = _plain_adapter(layer, kwargs)
    if adapter is None:
        return type(layer).forward(layer, *args, **kwargs)
    weight = layer.get_param()
    delta = layer.get_delta_weight(adapter)
    folded = weight + delta
    if weight.dtype in DROPPED_BITS and not weight.is_meta:
        store_rounded(folded, weight, delta)
    del delta
    with hiding_weight(layer.get_base_layer(), layer.parameter_name, folded):
        return layer.base_layer(*args, **kwargs)


def _unload(layer: Any, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> nn.Module:
    """Return the stock layer, with the adapter merged in fp32 if `merge`. Several adapters may wrap one module."""
    while hasattr(layer, "lora_A"):
        if merge:
            weight = adapted_weight(layer)
            dtype = weight.dtype
            weight.data = weight.data.float()
            layer.merge(safe_merge=safe_merge, adapter_names=adapter_names)
            weight.data = round_stochastically(weight.data, dtype)
        layer = layer.base_layer
    if vars(layer).pop("adds_delta", False):
        del layer.forward
    return layer
