"""Attention over a pack by flash attention kernels, which take no mask.

Each branch of the tree is one sequence for the kernel, with its ancestors' keys in front of its own. A shared run that
would be copied too often in that way is cut off: all its descendants, which are adjacent in the pack, attend to it in a
further call, and the two results are merged by their log-sum-exps. For a prompt P, with completions a, b and c, of
which b and c both begin with s:

    pack    P P P P a a s b b c c

            queries          keys
    causal  P P P P          P P P P
            a a              a a
            s b b            s b b
            c c              s c c        A short shared run is copied. The mask is aligned to the last key.
    full    a a s b b c c    P P P P      A long one is cut off.

Given the merged output and log-sum-exp, each call's backward pass yields its share of the exact gradient.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo.model.packed.attention import ScoreTransform
from grpo.model.packed.packing import Pack
from grpo.model.packed.segments import START, pack_segments

MAX_GPU_WIDTH = 256
# A shared run is cut off if its copies would be more than this share of the tokens that see it.
MAX_COPIED_SHARE = 0.25
aten = torch.ops.aten


class Branch(NamedTuple):
    """One sequence for the kernel, as indices in the pack."""

    queries: range
    keys: list[int]


def has_flash(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))


def can_serve(
    device: torch.device, queries: Tensor, values: Tensor, transform: ScoreTransform, window: int | None
) -> bool:
    """Return whether the kernel of a device that `has_flash` takes this layer."""
    width = queries.shape[2]
    if transform.softcap or values.shape[2] > width:
        return False
    if device.type == "cpu":
        return window is None
    return queries.dtype != torch.float32 and width <= MAX_GPU_WIDTH and width % 8 == 0


def branches_of(pack: Pack, window: int | None, max_copied_share: float) -> tuple[list[Branch], list[list[Branch]]]:
    """Return the causal branches, which cover the pack in order, and the full ones, in lists that share no query."""
    segments = pack_segments(pack, max_tokens=len(pack.token_ids))
    # These three are keyed by a segment's last token.
    leaves: Counter[int] = Counter()  # the number of leaves at or below the segment
    uncut: dict[int, list[int]] = {START: []}  # the keys that its children copy, since they are not cut off
    cuts = {START: 0}  # the number of cuts at or above it
    for tokens, parent in reversed(segments):
        leaves.setdefault(tokens[-1], 1)
        leaves[parent] += leaves[tokens[-1]]

    causal: list[Branch] = []
    full = defaultdict(list)
    for tokens, parent in segments:
        last = tokens[-1]
        keys = [*uncut[parent], *tokens]
        if uncut[parent] and parent == tokens.start - 1:  # a first child goes on in its parent's branch
            causal[-1] = Branch(range(causal[-1].queries.start, tokens.stop), [*causal[-1].keys, *tokens])
        elif window:
            first_visible = max(0, len(uncut[parent]) - window + 1)
            causal.append(Branch(tokens, keys[first_visible:]))
        else:
            causal.append(Branch(tokens, keys))
        descendants = range(tokens.stop, pack.subtree_ends[last])
        copies = len(keys) * (leaves[last] - 1)
        is_cut = not window and copies > max_copied_share * (len(keys) + len(descendants))
        if is_cut:
            full[cuts[parent]].append(Branch(descendants, keys))
        uncut[last] = [] if is_cut else keys
        cuts[last] = cuts[parent] + is_cut
    return causal, list(full.values())


class _Call:
    """One call of the kernel. A GPU's takes many branches. A CPU's takes one, which must be square if it is causal."""

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, window: int | None, *, is_causal: bool
    ) -> None:
        self.is_causal = is_causal
        self.on_cpu = device.type == "cpu"
        self.queries = torch.tensor([index for branch in branches for index in branch.queries], device=device)
        self.keys = torch.tensor([index for branch in branches for index in branch.keys], device=device)
        query_lengths = [len(branch.queries) for branch in branches]
        key_lengths = [len(branch.keys) for branch in branches]
        offsets = [[0, *accumulate(query_lengths)], [0, *accumulate(key_lengths)]]
        query_starts, key_starts = torch.tensor(offsets, dtype=torch.int32, device=device)
        self.shape = (query_starts, key_starts, max(query_lengths), max(key_lengths))
        self.window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        """Return the output [Q, heads, D] and the log-sum-exps [Q, heads] of this call's queries, keys and values."""
        if self.on_cpu:
            results = aten._scaled_dot_product_flash_attention_for_cpu(
                *map(_batched, inputs), 0.0, self.is_causal, scale=scale
            )
            return _unbatched(results[0]), _unbatched(results[1])
        output, log_sums, *_ = aten._flash_attention_forward(
            *inputs, *self.shape, 0.0, self.is_causal, False, scale=scale, **self.window
        )
        return output, log_sums.T

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sums: Tensor, scale: float
    ) -> Sequence[Tensor]:
        if self.on_cpu:
            tensors = map(_batched, (grad, *inputs, output, log_sums))
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tensors, 0.0, self.is_causal, scale=scale
            )
            return list(map(_unbatched, grads))
        rng_state = grad.new_empty(2, dtype=torch.uint64)  # never read, since there is no dropout
        return aten._flash_attention_backward(
            grad, *inputs, output, log_sums.T.contiguous(), *self.shape, 0.0, self.is_causal, rng_state, rng_state,
            scale=scale, **self.window,
        )  # fmt: skip

    def select(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        return [_rows(queries, self.queries), keys.index_select(0, self.keys), values.index_select(0, self.keys)]


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Select the rows of a call's queries. A call that has all queries has them in order, and needs no copy."""
    return tensor if len(indices) == len(tensor) else tensor.index_select(0, indices)


def _batched(tensor: Tensor) -> Tensor:
    return tensor.float().transpose(0, 1)[None]  # a CPU's kernel is faster in fp32


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


class FlashAttention:
    """The `Attend` of all layers that have this `window`, and for which `can_serve` holds."""

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        on_cpu = device.type == "cpu"
        causal, full = branches_of(pack, window, 0 if on_cpu else MAX_COPIED_SHARE)
        causal_calls = [[branch] for branch in causal] if on_cpu else [causal]
        full_calls = [[branch] for branches in full for branch in branches] if on_cpu else full
        self.causal = [_Call(branches, device, window, is_causal=True) for branches in causal_calls]
        self.full = [_Call(branches, device, None, is_causal=False) for branches in full_calls]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        value_width = values.shape[2]
        if value_width < keys.shape[2]:  # as in DeepSeek V3; the kernels want one width
            values = F.pad(values, (0, keys.shape[2] - value_width))
        output = _MergedAttention.apply(queries.contiguous(), keys, values, transform.sinks, self, transform.scale)
        return output[:, :, :value_width]


class _MergedAttention(torch.autograd.Function):
    """Attention by several calls of the kernel, whose outputs are merged by their log-sum-exps."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        calls: FlashAttention,
        scale: float,
    ) -> Tensor:
        results = [call.forward(call.select(queries, keys, values), scale) for call in calls.causal]
        if len(results) == 1:
            output, log_sums = results[0]
        else:
            output, log_sums = (torch.cat(parts) for parts in zip(*results, strict=True))
        for call in calls.full:
            more, more_log_sums = call.forward(call.select(queries, keys, values), scale)
            so_far = log_sums[call.queries]
            share = (more_log_sums - so_far).sigmoid_()[:, :, None]
            output[call.queries] = output[call.queries].float().lerp_(more.float(), share).to(output.dtype)
            log_sums[call.queries] = so_far.logaddexp(more_log_sums)
        if sinks is not None:
            output = output * (log_sums - sinks).sigmoid_()[:, :, None]
            log_sums = log_sums.logaddexp(sinks.float())
        output = output.to(queries.dtype).contiguous()
        ctx.save_for_backward(queries, keys, values, sinks, output, log_sums)
        ctx.calls = calls
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks, output, log_sums = ctx.saved_tensors
        grad = grad.contiguous()
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        for call in (*ctx.calls.causal, *ctx.calls.full):
            own_grad, own_output, own_log_sums = (_rows(tensor, call.queries) for tensor in (grad, output, log_sums))
            grads = call.backward(own_grad, call.select(*inputs), own_output, own_log_sums, ctx.scale)
            for total, indices, part in zip(totals, (call.queries, call.keys, call.keys), grads, strict=True):
                total.index_add_(0, indices, part.float())
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            sinks_grad = -((sinks - log_sums).exp() * (grad.float() * output).sum(2)).sum(0).to(sinks.dtype)
        return *(total.to(grad.dtype) for total in totals), sinks_grad, None, None
