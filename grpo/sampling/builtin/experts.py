"""A mixture of experts in a decode step on a GPU, where transformers would copy an expert's weights for each row.

transformers' grouped matmul reads each expert once, but only Hopper and later cards have its kernel, and only in bf16.
Elsewhere it syncs with the host, so in a CUDA graph transformers gathers a copy of the weights for every token. A
decode step has few rows and is bound by reading weights, so running all experts on all rows is far cheaper than that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from grpo.model.language_model import LanguageModel

DENSE = "grpo_every_expert"


@contextmanager
def decoding_experts(model: LanguageModel) -> Iterator[None]:
    """Fix the experts' implementation. transformers' own choice may differ between a capture and the step before."""
    config, device = model.config, model.device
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
    chosen = linear("down_proj", inner)[top_k_index, torch.arange(len(hidden), device=hidden.device)[:, None]]
    return (chosen * top_k_weights[:, :, None]).sum(1).to(hidden.dtype)
