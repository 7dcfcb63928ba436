"""Find where an fp16 forward pass overflows, and compute that block in fp32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.model.forwards import Forwards, hiding_weight, replace_forwards
from grpo.model.language_model import LanguageModel
from grpo.model.vision.towers import renamer, tower_modules


@contextmanager
def watch(model: LanguageModel) -> Iterator[list[str]]:
    """Yield a list that receives the name of the first module whose output or input gradient is not finite."""
    found: list[str] = []

    def check(name: str, tensor: Tensor) -> None:
        if not found and not tensor.isfinite().all():
            found.append(name)

    def after_forward(name: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor):
            check(name, output)
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
            inputs[0].register_hook(partial(check, name))

    with ExitStack() as hooks:
        for name, module in model.lm.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(after_forward, name)))
        model.is_watched = True
        model.forget_images()  # so that the tower runs too
        try:
            yield found
        finally:
            model.is_watched = False


def is_cast(layer: nn.Module) -> bool:
    """Return whether `upcast` or `all_in_fp32` has wrapped this layer's forward."""
    return getattr(layer.forward, "func", None) is _cast_forward


def block_of(model: LanguageModel, module_name: str) -> str:
    """Return the name of the transformer block or the tower that holds a module, or else the module's own."""
    blocks = (*model.blocks, *tower_modules(model.lm))
    return next((block for block in blocks if _within(module_name, block)), module_name)


def upcast(model: LanguageModel, blocks: Sequence[str]) -> None:
    """Compute `blocks` in fp32 from now on. Their output promotes the residual stream after them."""
    # The weights stay as they are stored and are cast on the fly, so the engine sees no change.
    if blocks:
        rename = renamer(model.lm)
        blocks = [rename(block) for block in blocks]
    if blocks and not model.upcast_blocks:
        model.wrap_blocks(_with_fp32_norms)
        _cast_layers(model, partial(_is_upcast, model.upcast_blocks))
    model.upcast_blocks.extend(block for block in blocks if block not in model.upcast_blocks)
    model.forget_images()


def all_in_fp32(model: LanguageModel) -> ExitStack:
    """Compute every layer in fp32 inside a `with` block, without an fp32 copy of the model."""
    undo = _cast_layers(model, lambda name: True)
    # Some blocks read a norm's or a convolution's weight, or its dtype, without calling that layer. Such weights are
    # small, so they are cast in place.
    for layer in model.lm.modules():
        for weight in layer.parameters(recurse=False):
            if weight.dim() <= 1 or isinstance(layer, nn.Conv1d):
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()
    return undo


def _with_fp32_norms(block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a block, with its norms' weights in fp32 if its input is in fp32.

    Nemotron-H's blocks cast their input to their norm's dtype, which would undo the promotion of the residual stream.
    """
    children = block.children() if hidden.dtype == torch.float32 else ()
    weights = {child: getattr(child, "weight", None) for child in children}
    norms = {norm: weight for norm, weight in weights.items() if isinstance(weight, Tensor) and weight.dim() == 1}
    for norm, weight in norms.items():
        # A weight that ZeRO-3 has not gathered yet is empty, and must get no gradient through this copy.
        vars(norm)["weight"] = (weight if weight.numel() else weight.detach()).float()
    try:
        return type(block).forward(block, hidden, *args, **kwargs)
    finally:
        for norm in norms:
            vars(norm).pop("weight", None)


def _within(name: str, block: str) -> bool:
    return name == block or name.startswith(block + ".")


def _is_upcast(blocks: list[str], name: str) -> bool:
    return any(_within(name, block) for block in blocks)


def _cast_layers(model: LanguageModel, is_upcast: Callable[[str], bool]) -> ExitStack:
    """Wrap each module that has weights of its own, so that it computes in fp32 whenever `is_upcast` names it."""
    forwards: Forwards = {
        layer: partial(_cast_forward, layer, layer.forward, partial(is_upcast, name))
        for name, layer in model.lm.named_modules()
        if list(layer.parameters(recurse=False)) and not isinstance(layer, nn.Embedding)
    }
    return replace_forwards(forwards)


def _cast_forward(
    layer: nn.Module, forward: Callable[..., Any], is_upcast: Callable[[], bool], *args: Any, **kwargs: Any
) -> Any:
    weights = dict(layer.named_parameters(recurse=False))
    is_norm = all(weight.dim() <= 1 for weight in weights.values())
    # A norm must read a promoted residual stream in fp32. Its output is small, so the next layer can cast it back.
    in_fp32 = is_upcast() or (is_norm and any(getattr(arg, "dtype", None) == torch.float32 for arg in args))
    dtype = torch.float32 if in_fp32 else next(iter(weights.values())).dtype
    args = tuple(arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)
    # torch's attention, which pools SigLIP's features, reads its output layer's weights without calling that layer.
    owners = [layer, layer.out_proj] if isinstance(layer, nn.MultiheadAttention) else [layer]
    with ExitStack() as undo:
        for owner in owners:
            for name, weight in owner.named_parameters(recurse=False):
                current = vars(owner).get(name, weight) if weight.dim() > 1 else weight  # an adapter may be folded in
                undo.enter_context(hiding_weight(owner, name, current.to(dtype)))
        return forward(*args, **kwargs)
