"""The sampler that training, evaluation and generation share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from grpo.distributed.hardware import free_bytes, native_precisions
from grpo.model.language_model import LanguageModel
from grpo.model.upcast import replaced_forward
from grpo.sampling.decoder import Decoder
from grpo.sampling.padded import decode_padded
from grpo.sampling.protocol import Request, Rollout, SamplingOptions

MAX_PREPACKED_BYTES = 2**31


@torch.no_grad()
def sample(model: LanguageModel, requests: list[Request], options: SamplingOptions) -> list[list[Rollout]]:
    """`options.num_generations` rollouts for each request. It involves no other rank."""
    if not requests:
        return []
    if not model.packed:
        return decode_padded(model, requests, options)
    with nullcontext() if options.compiled else _prepacked(model):
        return Decoder(model, requests, options).run()


@contextmanager
def _prepacked(model: LanguageModel) -> Iterator[None]:
    """On a CPU, oneDNN would otherwise reorder every weight for every token. The copy is made only if it is cheap."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    dtype, size = model.head.weight.dtype, sum(layer.weight.nbytes for layer in layers)
    usable = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and "bf16" in native_precisions(model.device))
    with ExitStack() as stack:
        if usable and native and size < min(MAX_PREPACKED_BYTES, free_bytes(model.device) / 2):
            for layer in layers:
                weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
                stack.enter_context(replaced_forward(layer, partial(_packed_linear, weight, layer.bias)))
        yield


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
