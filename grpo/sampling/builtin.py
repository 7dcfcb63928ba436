"""The built-in sampler, which runs the policy's own modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from grpo.distributed.hardware import free_bytes, native_precisions
from grpo.model.language_model import LanguageModel
from grpo.model.upcast import replaced_forward
from grpo.sampling.decoder import Decoder
from grpo.sampling.padded import PaddedDecoder
from grpo.sampling.rows import DecoderSettings
from grpo.types import Completion, Request, SamplingParams

MAX_PREPACKED_BYTES = 2**31


class BuiltinSampler:
    """`gather_weights` makes a sharded model whole for as long as it is entered."""

    def __init__(
        self,
        model: LanguageModel,
        settings: DecoderSettings,
        gather_weights: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.model, self.settings, self.gather_weights = model, settings, gather_weights
        self.policy_version = 0

    @contextmanager
    def sync_weights(self, policy_version: int) -> Iterator[None]:
        self.policy_version = policy_version
        with self.gather_weights():
            yield

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        if not requests:
            return []
        if not self.model.packed:
            return PaddedDecoder(self.model, requests, params, self.settings, self.policy_version).run()
        with nullcontext() if self.settings.compiled else _prepacked(self.model):
            return Decoder(self.model, requests, params, self.settings, self.policy_version).run()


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
