"""The reverse KL from a teacher over the whole vocabulary, computed in chunks, so that no logits are kept.

With the student's logits s and probabilities p, and the teacher's logits t:

    KL       = sum of p (s - t), minus logsumexp(s), plus logsumexp(t)
    dKL / ds = p (log p - log q - KL)
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo.model.architecture import LogitTransform
from grpo.model.head import HeadGradients, Targets, chunked_logprobs, vocabulary_chunks


class Logits(NamedTuple):
    """The logits of T tokens, in the form of their last hidden states and the output layer."""

    hidden: Tensor  # [T, hidden]
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    def chunk(self, rows: slice) -> Tensor:
        bias = None if self.bias is None else self.bias[rows]
        return self.transform.apply_(F.linear(self.hidden, self.weight[rows], bias).float())


def kept_for_later(logits: Logits, _token_ids: Tensor) -> Logits:
    """Return logits that outlast the pass. ZeRO-3 frees a gathered weight, but not a tensor that shares its memory."""
    bias = None if logits.bias is None else logits.bias.detach()
    return logits._replace(weight=logits.weight.detach(), bias=bias)


def beside_teacher(
    teacher: Logits, student: Logits, token_ids: Tensor, *, trains_entropy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's log-prob, the entropy, and the KL from the teacher."""
    rows = torch.arange(len(token_ids), device=token_ids.device)
    targets = Targets(rows, token_ids, student.transform, trains_entropy)
    logprobs, entropy = chunked_logprobs(targets, student.hidden, student.weight, student.bias)
    return logprobs, entropy, reverse_kl(student, teacher)


def reverse_kl(student: Logits, teacher: Logits) -> Tensor:
    """Return KL(student, teacher) for each token. Rows that only one output layer has are padding, and left out."""
    return _ChunkedReverseKl.apply(*student, teacher)


def _chunks(student: Logits, teacher: Logits) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for rows in vocabulary_chunks(student.hidden, min(len(student.weight), len(teacher.weight))):
        yield rows, student.chunk(rows), teacher.chunk(rows)


class _ChunkedReverseKl(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, teacher: Logits
    ) -> Tensor:
        log_masses = []  # each chunk's log-sum-exp
        teacher_log_masses = []
        mean_gaps = []  # each chunk's mean of s - t, weighted by the student's probability
        for _, logits, teacher_logits in _chunks(Logits(hidden, weight, bias, transform), teacher):
            teacher_log_masses.append(teacher_logits.logsumexp(1))
            gaps = teacher_logits.neg_().add_(logits)
            peak = logits.amax(1)
            probs = logits.sub_(peak[:, None]).exp_()
            mass = probs.sum(1)
            log_masses.append(peak + mass.log())
            mean_gaps.append(probs.mul_(gaps).sum(1) / mass)
        log_mass = torch.stack(log_masses)  # [chunks, T]
        normaliser = log_mass.logsumexp(0)
        mean_gap = ((log_mass - normaliser).exp() * torch.stack(mean_gaps)).sum(0)
        ctx.save_for_backward(hidden, weight, bias, normaliser, mean_gap)
        ctx.transform = transform
        ctx.teacher = teacher
        return mean_gap - normaliser + torch.stack(teacher_log_masses).logsumexp(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normaliser, mean_gap = ctx.saved_tensors
        grad = grad[:, None] * ctx.transform.scale
        vocabulary = min(len(weight), len(ctx.teacher.weight))
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad, vocabulary)
        for rows, logits, teacher_logits in _chunks(Logits(hidden, weight, bias, ctx.transform), ctx.teacher):
            slope = ctx.transform.softcap_slope(logits)
            centred_gaps = teacher_logits.neg_().add_(logits).sub_(mean_gap[:, None])  # log p - log q - KL
            logits_grad = logits.sub_(normaliser[:, None]).exp_().mul_(centred_gaps).mul_(grad)
            gradients.add(rows, logits_grad, slope)
        return *gradients.totals(), None, None
