"""A block's elementwise work as operators that read each input once. torch's compiler makes each into one GPU kernel.

The compiler sees only these formulas, on tensors without gradients, so a model costs a few short compilations. Each
formula computes in fp32 and rounds once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_COMPILATIONS = 64  # of one formula. Each dtype, width and memory layout takes one, and so does a single row


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    """Apply RoPE to the first R channels of `heads` [N, heads, D], with `cos` and `sin` [N, R]."""
    width = heads.shape[2]
    half = cos.shape[1] // 2
    channels = torch.arange(width, device=heads.device)
    partners = torch.where(channels < 2 * half, (channels + half) % (2 * half), channels)
    cos = F.pad(cos.float(), (0, width - 2 * half), value=1)
    sin = F.pad(sin.float(), (0, width - 2 * half))
    signed_sin = torch.where(channels < half, -sin, sin)
    if is_backward:
        signed_sin = signed_sin[:, partners]
    return (heads.float() * cos[:, None] + heads.float()[:, :, partners] * signed_sin[:, None]).to(heads.dtype)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up.float()).to(up.dtype)


def gated_gradients(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.float().sigmoid()
    silu = gate.float() * sigmoid
    gate_grad = grad.float() * up.float() * (sigmoid + silu * (1 - sigmoid))
    return gate_grad.to(gate.dtype), (grad.float() * silu).to(up.dtype)


def normed(hidden: Tensor, weight: Tensor, eps: float, adds_one: bool) -> Tensor:
    scale = weight.float() + 1 if adds_one else weight.float()
    inverse_rms = (hidden.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (hidden.float() * inverse_rms * scale).to(hidden.dtype)


@cache
def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    # A timing, or a kernel that another model has left in the cache, would choose the order of a sum. A resumed run
    # could then round differently.
    return torch.compile(formula, dynamic=True, options={"deterministic": True, "fx_graph_cache": False})


@torch.no_grad()
def _run(formula: Callable[..., Any], *arguments: Any) -> Any:
    detached = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
    torch._dynamo.mark_static(detached[0], detached[0].dim() - 1)  # each width gets a kernel that is tuned for it
    with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
        return compiled(formula)(*detached)


@torch.library.custom_op("grpo::rope", mutates_args=())
def rope(heads: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    return _run(rotated, heads, cos, sin, is_backward).contiguous()


@torch.library.custom_op("grpo::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. Only the two inputs are saved for the backward pass."""
    return _run(gated, gate, up).contiguous()


@torch.library.custom_op("grpo::swiglu_backward", mutates_args=())
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad, up_grad = _run(gated_gradients, grad, gate, up)
    return gate_grad.contiguous(), up_grad.contiguous()


@torch.library.custom_op("grpo::rms_norm", mutates_args=())
def rms_norm(hidden: Tensor, weight: Tensor, eps: float, adds_one: bool) -> Tensor:
    """An RMSNorm without a backward pass. Unlike torch's, it copies no strided input, and can scale by 1 + weight."""
    return _run(normed, hidden, weight, eps, adds_one).contiguous()


def _empty_like(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


rope.register_fake(_empty_like)
rms_norm.register_fake(_empty_like)
swiglu.register_fake(lambda gate, up: _empty_like(up))
swiglu_backward.register_fake(lambda grad, gate, up: (_empty_like(gate), _empty_like(up)))
rope.register_autograd(
    lambda ctx, grad: (rope(grad, *ctx.saved_tensors, True), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3]),
)
swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
