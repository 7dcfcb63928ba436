"""Run the linear layers that read one input, such as a block's query, key and value projections, as one matmul.

The joined weight is no copy: the layers' weights lie one after another in memory. ZeRO's flat buffer has them so, and
any others are moved there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo.model.adapters.lora import stock_name
from grpo.model.forwards import Forwards, is_gathered_copy
from grpo.model.language_model import LanguageModel
from grpo.model.survey import survey

_siblings_by_model: WeakKeyDictionary[LanguageModel, list[list[nn.Linear]]] = WeakKeyDictionary()


def joined_projections(model: LanguageModel, *, is_merged: bool) -> Forwards:
    """Return forwards with which the first of some siblings computes the outputs of all. The model must be whole."""
    forwards: Forwards = {}
    for layers in _siblings(model):
        if not is_merged and any(hasattr(layer, "adds_delta") for layer in layers):
            continue  # an adapter adds its output inside its layer's own matmul
        joined = [_joined(tensors) for tensors in _weights_and_biases(layers)]
        if all(tensor is not None for tensor in joined):
            projection = _JoinedProjection(layers, *joined)
            forwards |= {layer: partial(projection.forward, layer, layer.forward) for layer in layers}
    return forwards


def weights_to_join(model: LanguageModel) -> list[list[nn.Parameter]]:
    return [tensors for layers in _siblings(model) for tensors in _weights_and_biases(layers)]


def move_into(buffer: Tensor, weights: Sequence[nn.Parameter]) -> None:
    """Make the weights consecutive parts of a flat buffer, with the values that they have now."""
    for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.data = part.view(weight.shape).copy_(weight.data)


class _JoinedProjection:
    def __init__(self, layers: list[nn.Linear], weight: Any, bias: Tensor | None = None) -> None:
        self.layers = layers
        self.widths = [len(layer.weight) for layer in layers]
        self.weight = weight
        self.bias = bias
        self.inputs: Tensor | None = None
        self.outputs: dict[nn.Linear, Tensor] = {}  # those of `inputs` that their layers have not yet taken

    def forward(self, layer: nn.Linear, stock: Callable[..., Tensor], inputs: Tensor, *delta: Tensor) -> Tensor:
        if delta:  # the start-up checks do not merge an adapter
            return stock(inputs, *delta)
        if inputs is not self.inputs or layer not in self.outputs:
            self.inputs = inputs
            outputs = F.linear(inputs, self.weight, self.bias).split(self.widths, dim=-1)
            self.outputs = dict(zip(self.layers, outputs, strict=True))
        output = self.outputs.pop(layer)
        if not self.outputs:
            self.inputs = None
        return output


def _siblings(model: LanguageModel) -> list[list[nn.Linear]]:
    """Run one token, and group the linear layers of each module by the tensor that they were given."""
    if model in _siblings_by_model:
        return _siblings_by_model[model]
    names = {layer: name for name, layer in model.named_modules() if type(layer) is nn.Linear and ".lora_" not in name}
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks, model.fusion.sampling(is_on=False):
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]})))
        survey(model)
    groups = defaultdict(list)
    for layer, name in names.items():
        if layer in inputs:
            parent = stock_name(name).rpartition(".")[0]
            groups[parent, id(inputs[layer]), layer.bias is None].append(layer)
    _siblings_by_model[model] = [layers for layers in groups.values() if len(layers) > 1]
    return _siblings_by_model[model]


def _weights_and_biases(layers: list[nn.Linear]) -> list[list[Any]]:
    weights = [layer.weight for layer in layers]
    return [weights] if layers[0].bias is None else [weights, [layer.bias for layer in layers]]


def _joined(weights: list[nn.Parameter]) -> Tensor | None:
    """Return one view of all the weights, or None if they lie apart in a buffer that the engine owns."""
    first = weights[0].data
    if not _are_consecutive(weights):
        if not all(map(_may_move, weights)):
            return None
        move_into(first.new_empty(sum(map(torch.numel, weights))), weights)
        first = weights[0].data
    return first.as_strided((sum(map(len, weights)), *first.shape[1:]), first.stride())


def _are_consecutive(weights: list[nn.Parameter]) -> bool:
    return all(weight.is_contiguous() for weight in weights) and all(
        earlier.untyped_storage() is later.untyped_storage()
        and earlier.storage_offset() + earlier.numel() == later.storage_offset()
        for earlier, later in pairwise(weights)
    )


def _may_move(weight: nn.Parameter) -> bool:
    if hasattr(weight, "ds_tensor"):
        return is_gathered_copy(weight)
    return weight.untyped_storage().nbytes() == weight.nbytes
