"""The output layer and its softmax, computed forwards and backwards in chunks of the vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo.model.architecture import LogitTransform

# Logits held at once: what fits a CPU's cache, or what keeps a GPU busy.
CPU_CHUNK_LOGITS = 2**20
GPU_CHUNK_LOGITS = 2**26


class Targets(NamedTuple):
    """The T tokens whose log-probs are wanted. Samples with a shared prefix may ask for several of one hidden state."""

    rows: Tensor  # [T] the index of the hidden state that predicts each token
    token_ids: Tensor  # [T]
    transform: LogitTransform
    trains_entropy: bool = False


def head_forward(head: nn.Linear, hidden: Tensor, read: Callable[[Tensor, Tensor, Any], Any] = F.linear) -> Any:
    """Return the head's logits, or what `read(hidden, weight, bias)` computes in their place."""
    # This replaces the module's forward, so that ZeRO-3 all-gathers the weight as it does for any other layer.
    return read(hidden, head.weight, head.bias)


def chunked_logprobs(targets: Targets, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return ChunkedLogProbs.apply(hidden, weight, bias, targets)


def vocabulary_chunks(hidden: Tensor, vocabulary: int) -> list[slice]:
    budget = CPU_CHUNK_LOGITS if hidden.device.type == "cpu" else GPU_CHUNK_LOGITS
    width = max(1, budget // len(hidden) // 256) * 256
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield each chunk's slice, its fp32 logits [N, width], each target's column [T], and whether the chunk has it."""
    for chunk in vocabulary_chunks(hidden, len(weight)):
        logits = F.linear(hidden, weight[chunk], None if bias is None else bias[chunk]).float()
        offsets = targets.token_ids - chunk.start
        columns = offsets.clamp(0, logits.shape[1] - 1)
        yield chunk, targets.transform.apply_(logits), columns, columns == offsets


class HeadGradients:
    """The gradients of the hidden states and the output layer, built from those of each chunk's logits."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needs_grad: Sequence[bool], vocabulary: int
    ) -> None:
        """The chunks will cover the first `vocabulary` rows. Any later ones are padding, and get no gradient."""
        self.hidden = hidden
        self.weight = weight
        allocate = torch.empty_like if vocabulary == len(weight) else torch.zeros_like
        self.hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        self.weight_grad = allocate(weight) if needs_grad[1] else None
        self.bias_grad = allocate(bias) if bias is not None and needs_grad[2] else None

    def add(self, chunk: slice, logits_grad: Tensor, softcap_slope: Tensor | None) -> None:
        if softcap_slope is not None:
            logits_grad.mul_(softcap_slope)
        logits_grad = logits_grad.to(self.weight.dtype)
        self.hidden_grad += logits_grad @ self.weight[chunk]
        if self.weight_grad is not None:
            torch.mm(logits_grad.T, self.hidden, out=self.weight_grad[chunk])
        if self.bias_grad is not None:
            self.bias_grad[chunk] = logits_grad.sum(0)

    def totals(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.hidden_grad.to(self.hidden.dtype), self.weight_grad, self.bias_grad


class ChunkedLogProbs(torch.autograd.Function):
    """Log-probs and entropies, chunked by vocabulary so that backward writes each row of the weight's gradient once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        chosen = hidden.new_zeros(len(targets.rows), dtype=torch.float32)
        log_masses = []  # each chunk's log-sum-exp
        mean_logits = []  # each chunk's mean logit, weighted by probability
        for _, logits, columns, inside in _chunks(hidden, weight, bias, targets):
            chosen = torch.where(inside, logits[targets.rows, columns], chosen)
            peak = logits.amax(1, keepdim=True)
            probs = logits.sub_(peak).exp()
            mass = probs.sum(1, keepdim=True)
            log_masses.append(peak + mass.log())
            mean_logits.append(peak + probs.mul_(logits).sum(1, keepdim=True) / mass)
        log_mass = torch.cat(log_masses, 1)  # [N, chunks]
        normaliser = log_mass.logsumexp(1, keepdim=True)  # [N, 1]
        row_entropy = ((log_mass - normaliser).exp() * (normaliser - torch.cat(mean_logits, 1))).sum(1, keepdim=True)
        entropy = row_entropy[targets.rows, 0]
        ctx.save_for_backward(hidden, weight, bias, normaliser, row_entropy)
        ctx.targets = targets
        if not targets.trains_entropy:
            ctx.mark_non_differentiable(entropy)
        return chosen - normaliser[targets.rows, 0], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normaliser, row_entropy = ctx.saved_tensors
        targets = ctx.targets
        grad = grad * targets.transform.scale
        normaliser_grad = grad.new_zeros(len(hidden)).index_add_(0, targets.rows, -grad)[:, None]
        if targets.trains_entropy:
            entropy_grad = entropy_grad * targets.transform.scale
            entropy_grad = grad.new_zeros(len(hidden)).index_add_(0, targets.rows, entropy_grad)[:, None]
        gradients = HeadGradients(hidden, weight, bias, ctx.needs_input_grad, len(weight))
        for chunk, logits, columns, inside in _chunks(hidden, weight, bias, targets):
            slope = targets.transform.softcap_slope(logits)
            logprobs = logits.sub_(normaliser)
            factor = normaliser_grad
            if targets.trains_entropy:  # the entropy's slope is -p (log p + entropy)
                factor = normaliser_grad - entropy_grad * (logprobs + row_entropy)
            logits_grad = logprobs.exp_().mul_(factor)
            logits_grad.index_put_((targets.rows, columns), grad * inside, accumulate=True)
            gradients.add(chunk, logits_grad, slope)
        return *gradients.totals(), None
