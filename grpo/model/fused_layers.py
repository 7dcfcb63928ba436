"""Give a model's RMSNorms, RoPE and SwiGLU fused forwards, for packs and decode steps on a GPU.

A layer is recognized by what it computes: its own code runs on a few random numbers, and must agree with a formula in
fused_ops.py. Any other layer keeps its forward, and the padded paths always run the stock ones.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo.model import fused_ops
from grpo.model.forwards import Forwards, replace_forwards

PROBE_WIDTH = 16
PROBE_SCALES = (1e-3, 1, 100)  # small numbers show a norm's epsilon, and large ones a clamp
ROPE_FUNCTION = "apply_rotary_pos_emb"
FUSED_MARK = "takes_fused_rope"  # an attribute of the cosines that a fused attention layer is given


@dataclass
class Fusion:
    """The switches that one model's fused forwards read in each call."""

    is_on: bool = False
    is_sampling: bool = False  # then no gradient is needed, and the rounding need not be the update's
    modules: list[nn.Module] = field(default_factory=list)  # those that have a fused forward

    @contextmanager
    def uninstalled(self) -> Iterator[None]:
        """Take the fused forwards off. The compiler would compile a block again for each module's own."""
        forwards = {module: vars(module).pop("forward") for module in self.modules}
        try:
            yield
        finally:
            replace_forwards(forwards)

    @contextmanager
    def sampling(self, is_on: bool) -> Iterator[None]:
        was_on = self.is_on
        self.is_on = is_on
        self.is_sampling = True
        try:
            yield
        finally:
            self.is_on = was_on
            self.is_sampling = False


def install_fused_forwards(modules: list[nn.Module], fusion: Fusion, is_packed: Callable[[], bool]) -> None:
    """Give each recognized module a forward that is fused while `fusion` is on. Call this before any upcasting."""
    if fusion.modules:
        return
    forwards: Forwards = {}
    for module in modules:
        fused = _fused_norm(module, fusion) or _fused_mlp(module) or _with_fused_rope(module)
        if fused:
            forwards[module] = partial(_fused_or_stock, fusion, is_packed, fused, module.forward)
    fusion.modules = list(forwards)
    replace_forwards(forwards)


def _fused_or_stock(
    fusion: Fusion,
    is_packed: Callable[[], bool],
    fused: Callable[..., Any],
    stock: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = fused if fusion.is_on and is_packed() else stock
    return forward(*args, **kwargs)


# Norms.


def _fused_norm(norm: nn.Module, fusion: Fusion) -> Callable[..., Tensor] | None:
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not isinstance(eps, float) or [name for name, _ in norm.named_parameters()] != ["weight"]:
        return None
    weight = _random(PROBE_WIDTH)
    stock = _with_stand_ins(norm, weight=weight)
    formulas = {flag: partial(fused_ops.normed, weight=weight, eps=eps, adds_one=flag) for flag in (False, True)}
    for adds_one, formula in formulas.items():
        if _agree(stock, formula, inputs=1):
            return partial(_norm, norm, fusion, eps, adds_one, 0)
    if _agree(stock, lambda hidden, gate: fused_ops.gated(gate, formulas[False](hidden)), inputs=2):
        return partial(_norm, norm, fusion, eps, False, 1)
    return None


def _norm(
    norm: Any, fusion: Fusion, eps: float, adds_one: bool, probed_gates: int, hidden: Tensor, *gates: Any, **others: Any
) -> Tensor:
    weight = norm.weight
    if len(gates) != probed_gates or others or hidden.dtype != weight.dtype or weight.dim() != 1:
        return type(norm).forward(norm, hidden, *gates, **others)
    if fusion.is_sampling and (adds_one or not hidden.is_contiguous()):
        output = fused_ops.rms_norm(hidden, weight, eps, adds_one)
    elif adds_one:  # half precision cannot hold 1 + weight
        output = F.rms_norm(hidden, weight.shape, eps=eps)
        output = output.addcmul(output, weight)
    else:
        output = F.rms_norm(hidden, weight.shape, weight, eps)
    return fused_ops.swiglu(gates[0], output) if gates else output


# SwiGLU.


def _fused_mlp(mlp: nn.Module) -> Callable[..., Tensor] | None:
    children = dict(mlp.named_children())
    if children.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"} or list(children["act_fn"].parameters()):
        return None
    layers = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.flipud}
    stock = _with_stand_ins(mlp, act_fn=children["act_fn"].forward, **layers)
    is_swiglu = _agree(stock, lambda hidden: fused_ops.gated(-hidden, hidden.fliplr()).flipud(), inputs=1)
    return partial(_mlp, mlp) if is_swiglu else None


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(fused_ops.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


# RoPE.


def _with_fused_rope(attention: nn.Module) -> Callable[..., Any] | None:
    """Return a forward that marks the cosines. RoPE is a function in the model's file, which is replaced for good."""
    source = sys.modules.get(type(attention).__module__)
    stock = getattr(source, ROPE_FUNCTION, None)
    if stock is None or not hasattr(attention, "is_causal"):
        return None
    if getattr(stock, "func", None) is not _rope:
        setattr(source, ROPE_FUNCTION, partial(_rope, stock))
    return partial(_marking_cosines, attention.forward)


def _marking_cosines(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    angles = kwargs.get("position_embeddings")
    if isinstance(angles, tuple) and len(angles) == 2 and not angles[0].requires_grad:
        cos = angles[0].detach()
        setattr(cos, FUSED_MARK, True)
        kwargs["position_embeddings"] = (cos, angles[1])
    return forward(*args, **kwargs)


def _rope(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Rotate queries and keys [B, heads, T, D] by the cosines and sines [B, T, R]."""
    is_usual_call = len(args) == 4 and not kwargs and hasattr(args[2], FUSED_MARK)
    if is_usual_call:
        queries, keys, cos, sin = args
        has_usual_shapes = queries.dim() == keys.dim() == 4 and cos.shape[:-1] == queries.shape[::2]
        if has_usual_shapes and _is_half_rotation(stock, queries.shape[3], cos.shape[2]):
            return _rotated(fused_ops.rope, queries, cos, sin), _rotated(fused_ops.rope, keys, cos, sin)
    return stock(*args, **kwargs)


def _rotated(rotate: Callable[..., Tensor], heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows = rotate(heads.transpose(1, 2).flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1), False)
    return rows.unflatten(0, cos.shape[:2]).transpose(1, 2)


@cache
def _is_half_rotation(stock: Callable[..., Any], width: int, rotary_width: int) -> bool:
    """Return whether a model's RoPE pairs each channel with the one half the rotary width away, as Llama's does."""
    heads = _random(2, 1, 3, 5, width)
    angles = _random(2, 1, 5, rotary_width)
    return _equal(
        lambda: torch.stack(stock(*heads, *angles)),
        lambda: torch.stack([_rotated(fused_ops.rotated, own, *angles) for own in heads]),
    )


# Probing.


def _with_stand_ins(module: nn.Module, **attributes: Any) -> Callable[..., Any]:
    """Return the module's own forward, with other weights or layers. Its real ones may be sharded."""
    stand_in = copy.copy(module)
    vars(stand_in).update(attributes)
    return partial(type(module).forward, stand_in)


def _agree(stock: Callable[..., Any], formula: Callable[..., Tensor], *, inputs: int) -> bool:
    values = _random(inputs, len(PROBE_SCALES), PROBE_WIDTH) * torch.tensor(PROBE_SCALES, device="cpu")[:, None]
    return _equal(partial(stock, *values), partial(formula, *values))


def _equal(stock: Callable[[], Any], formula: Callable[[], Tensor]) -> bool:
    try:
        return torch.allclose(stock(), formula(), rtol=1e-4, atol=1e-6)
    except Exception:  # a layer of another kind may fail in any way on these inputs
        return False


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32, device="cpu")
