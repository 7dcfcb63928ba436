"""QLoRA: the blocks' frozen weights in 4 bits, through bitsandbytes, which is imported only when it is used."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from grpo.model.adapters.layers import frozen_linear
from grpo.model.language_model import LanguageModel, text_blocks


class QuantizedLinear(nn.Module):
    """A 4-bit linear layer that computes in its input's dtype."""

    adds_delta = True  # its `forward` takes an adapter's output

    def __init__(self, layer: nn.Linear, device: torch.device, quant_type: str) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        # The weight is not a parameter, so the engine neither casts nor saves it.
        weight = layer.weight.detach().to(device, torch.float32)
        self.packed, self.state = quantize_4bit(weight, quant_type=quant_type)
        self.bias = layer.bias

    def dequantized(self, dtype: torch.dtype = torch.float32) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        state = copy.copy(self.state)
        state.dtype = dtype
        return dequantize_4bit(self.packed, state)

    def forward(self, inputs: Tensor, delta: Tensor | None = None) -> Tensor:
        if delta is None:
            output = _QuantizedMatmul.apply(inputs, self)
        else:  # bitsandbytes' own matmul would round before the adapter's output is added
            output = frozen_linear(inputs, lambda dtype: self.dequantized(dtype).T, delta)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """A matmul from 4 bits. Only its backward pass dequantizes the weight, and it keeps no copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        from bitsandbytes import matmul_4bit

        ctx.layer = layer
        return matmul_4bit(inputs, layer.packed.T, layer.state)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.dequantized(grad.dtype), None


def quantize_blocks(model: LanguageModel, device: torch.device, quant_type: str) -> None:
    for name, layer in quantized_layers(model.lm):
        model.lm.set_submodule(name, QuantizedLinear(layer, device, quant_type))


def round_to_4_bits(lm: Any, quant_type: str) -> None:
    """Give a plain model, with its adapter not yet merged, the weights that the adapter saw under QLoRA."""
    for _, layer in quantized_layers(lm):
        layer.weight.data = QuantizedLinear(layer, layer.weight.device, quant_type).dequantized(layer.weight.dtype)


def quantized_layers(lm: Any) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the blocks' linear layers, except an adapter's, and an MoE router, whose weight may be read directly."""
    for prefix, block in text_blocks(lm).items():
        for name, layer in list(block.named_modules(prefix=prefix)):
            belongs_to_adapter = hasattr(layer, "is_saved") or "lora_" in name or ".modules_to_save." in name
            is_router = name.endswith(("gate", "router"))
            if type(layer) is nn.Linear and not belongs_to_adapter and not is_router:
                yield name, layer


def dequantized_weights(model: LanguageModel, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yield the dequantized weights that the adapters were trained with, under their names as parameters."""
    for name, layer in model.lm.named_modules():
        if isinstance(layer, QuantizedLinear):
            yield f"{name}.weight", layer.dequantized(model.head.weight.dtype).to(device)
