"""Token mixers: the only parts of a block in which one token sees another.

A block mixes tokens by attention over keys and values, by a recurrence over a state, or by both. All its other layers
treat each token alone, so they can run on any flat row of tokens. The fast paths pass each block a `Mixer` that knows
which token follows which, and transformers' modules hand their mixing to it:

    the caller            attention                         recurrence
    training, on a pack   model/packed/pack_attention.py    model/packed/segments.py
    the paged sampler     sampling/builtin/cache.py         sampling/builtin/states.py

To serve another kind of recurrence, add its class to recurrences.py and a row to `DELEGATES`. A model whose mixing
escapes these hooks fails the checks in grpo/fast_paths, and takes the padded paths.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from grpo.model.packed.attention import Attend, ScoreTransform
from grpo.model.packed.recurrences import GatedDeltaRule, Mamba2, Recur, ShortConvolution

ATTENTION_NAME = "grpo_shared_prefix"
DELTA_RULE = "torch_chunk_gated_delta_rule"


class Mixer(NamedTuple):
    """One block's token mixing for one forward pass. The block calls the parts that it has."""

    attend: Attend
    recur: Recur


def install_delegates(lm: nn.Module) -> set[str]:
    """Make the model's mixing functions defer to a `mixer` keyword, and return the names of its recurrences.

    The functions are replaced for the whole process. Without that keyword, they call the stock ones.
    """
    AttentionInterface.register(ATTENTION_NAME, _attention)
    # transformers has no such interface for recurrences. Each model's file has its own copy of their functions.
    found = _recurrence_functions(lm)
    for source, name in found:
        stock = getattr(source, name)
        is_installed = getattr(stock, "func", None) is _stock_or_delegate
        if not is_installed:
            delegate = partial(DELEGATES[name], source)
            setattr(source, name, partial(_stock_or_delegate, stock, inspect.unwrap(stock), delegate))
    return {name for _, name in found}


def avoid_recurrence_kernels(lm: nn.Module) -> None:
    """Scan in plain PyTorch from now on, in the whole process, even where a package of kernels is installed."""
    for source, name in _recurrence_functions(lm):
        _, in_pytorch, delegate = getattr(source, name).args
        setattr(source, name, partial(_stock_or_delegate, in_pytorch, in_pytorch, delegate))


def _recurrence_functions(lm: nn.Module) -> list[tuple[Any, str]]:
    sources = {sys.modules.get(type(module).__module__) for module in lm.modules()}
    return [(source, name) for source in sources for name in DELEGATES if hasattr(source, name)]


def _stock_or_delegate(
    stock: Callable[..., Any], in_pytorch: Callable[..., Any], delegate: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    mixer = kwargs.pop("mixer", None)
    if mixer:
        return delegate(mixer.recur, *args, **kwargs)
    # Older transformers would give the host's tensors to an installed kernel, which runs only on a GPU.
    if args and args[0].device.type in ("cpu", "meta"):
        return in_pytorch(*args, **kwargs)
    return stock(*args, **kwargs)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, mixer: Mixer, **options: Any
) -> tuple[Tensor, None]:
    """Delegate attention, whose inputs are [B, heads, T, D]."""
    # A mask or another tensor may change which keys a query sees only in a long sequence, where no check would notice.
    for name, option in (options | {"a mask of its own": mask}).items():
        if isinstance(option, Tensor) and name not in ("s_aux", "position_ids"):
            raise NotImplementedError(f"its attention uses {name}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    transform = ScoreTransform(scale, options.get("softcap"), options.get("s_aux"))
    queries, keys, values = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    if keys.dtype != queries.dtype:  # the keys come from another block, and only one of the two blocks is upcast
        keys = keys.to(queries.dtype)
        values = values.to(queries.dtype)
    output = mixer.attend(queries, keys, values, transform)
    return output.unflatten(0, (query.shape[0], query.shape[2])), None


def _recur(recur: Recur, recurrence: Any, *inputs: Tensor) -> Tensor:
    """Run a recurrence on inputs [B, T, ...] as one flat row of tokens."""
    return recur(recurrence, [tensor.flatten(0, 1) for tensor in inputs]).unflatten(0, inputs[0].shape[:2])


# The delegates take the arguments of transformers' functions, under the same names.


def _short_convolution(
    source: Any, recur: Recur, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: Any = None, **_: Any
) -> Tensor:
    bias = None if bias is None else bias.to(inputs.dtype)
    return _recur(recur, ShortConvolution(source, weight.to(inputs.dtype), bias, activation), inputs.mT).mT


def _gated_delta_rule(
    source: Any, recur: Recur, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    rule = GatedDeltaRule(source, options.get("use_qk_l2norm_in_kernel", False))
    return _recur(recur, rule, value, query, key, g, beta), None


def _mamba2(
    source: Any, recur: Recur, inputs: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    # The step size is computed here, since its bias and lower limit would turn padding's 0 into a real step.
    step_size = torch.clamp(F.softplus(dt.float() + options["dt_bias"]), *options["dt_limit"])
    return _recur(recur, Mamba2(source, A, options["D"], options["chunk_size"]), inputs, step_size, B, C)


DELEGATES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _short_convolution,
    DELTA_RULE: _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
