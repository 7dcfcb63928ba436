"""A policy term with the KL term and the entropy bonus, over the unpadded completion tokens of one micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.config.sections import LossConfig
from grpo.objective.terms import Normalizer, PolicyTerm

MAX_EXPONENT = 10.0
MAX_LOG_WEIGHT = 20.0  # keeps a weight finite where no upper bound is set


@dataclass(frozen=True)
class LossInputs:
    """The T tokens of C completions, concatenated. Tokens that the loss mask hides are left out."""

    logprobs: Tensor  # [T] under the current policy
    old_logprobs: Tensor | None  # [T] before the step's first update; None while the policy has not moved
    reference_logprobs: Tensor | None  # [T]; None when beta is 0
    lengths: Tensor  # [C]
    advantages: Tensor  # [C]
    weights: Tensor  # [C] the weight of each of a completion's tokens, from `token_weights`
    sampler_logprobs: Tensor | None = None  # [T] as the sampler reported them; None for demonstrations
    entropy: Tensor | None = None  # [T]; it has a gradient under entropy_coef, or a user's loss
    high_entropy: Tensor | None = None  # [T] whether top_entropy_quantile keeps the token; None keeps all
    kept_tokens: int = 1  # how many tokens top_entropy_quantile keeps in the whole mini-batch
    teacher_kl: Tensor | None = None  # [T] over the whole vocabulary; None without a teacher

    def per_token(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.lengths, output_size=len(self.logprobs))  # [C] -> [T]


Loss = tuple[Tensor, dict[str, Tensor]]  # the loss, and sums over tokens for the log


def token_weights(lengths: Sequence[int], normalizer: Normalizer, max_completion_length: int) -> list[float]:
    """Return the weight of a token in each of an update's completions. `lengths` count the tokens in the loss.

    sequence: the mean of the completions' means. GRPO, from DeepSeekMath, https://arxiv.org/abs/2402.03300
    token: the mean over all tokens. DAPO, https://arxiv.org/abs/2503.14476
    constant: the sum over a constant. Dr. GRPO, https://arxiv.org/abs/2503.20783
    """
    if normalizer == "sequence":
        return [1 / (len(lengths) * max(length, 1)) for length in lengths]
    total = len(lengths) * max_completion_length if normalizer == "constant" else sum(lengths)
    return [1 / max(total, 1)] * len(lengths)


def bounded_exp(exponent: Tensor) -> Tensor:
    """Return `exp`, continued linearly above MAX_EXPONENT. A clamp would leave a far-off token without a gradient."""
    bounded = exponent.clamp(max=MAX_EXPONENT)
    return bounded.exp() * (1 + (exponent - bounded))


def k3(log_ratio: Tensor) -> Tensor:
    """Estimate KL(p, q) from log q - log p of tokens that p drew. It is from http://joschu.net/blog/kl-approx.html"""
    return bounded_exp(log_ratio) - log_ratio - 1


def policy_loss(inputs: LossInputs, term: PolicyTerm, config: LossConfig, *, corrects_sampler: bool = False) -> Loss:
    """Return GRPO's loss. With `corrects_sampler`, the policy term has the trainer-to-sampler importance weight."""
    logprobs = inputs.logprobs
    old_logprobs = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
    token_log_ratio = logprobs - old_logprobs
    log_ratio = token_log_ratio
    if config.importance_sampling_level == "sequence":  # GSPO, https://arxiv.org/abs/2507.18071
        log_ratio = inputs.per_token(torch.segment_reduce(log_ratio, "mean", lengths=inputs.lengths))
    ratio = bounded_exp(log_ratio)
    bounded = log_ratio > MAX_EXPONENT

    terms, metrics = term(
        ratio=ratio,
        advantages=inputs.per_token(inputs.advantages),
        old_logprobs=old_logprobs,
        config=config,
        logprobs=logprobs,
        reference_logprobs=inputs.reference_logprobs,
        sampler_logprobs=inputs.sampler_logprobs,
        entropy=inputs.entropy,
        lengths=inputs.lengths,
    )
    sums = {name if name == "clipped" else f"loss/{name}": values.detach().sum() for name, values in metrics.items()}
    if inputs.high_entropy is not None:  # "Beyond the 80/20 Rule", https://arxiv.org/abs/2506.01939
        terms = terms * inputs.high_entropy
    if corrects_sampler and inputs.sampler_logprobs is not None:
        weights, is_outside = importance_weights(old_logprobs - inputs.sampler_logprobs, inputs.lengths, config)
        terms = terms * weights
        sums |= {"importance_weight": weights.sum(), "importance_cut": is_outside.sum()}
    if inputs.reference_logprobs is not None:
        gap = inputs.reference_logprobs - logprobs
        kl = k3(gap)
        bounded |= gap > MAX_EXPONENT
        if config.use_bias_correction_kl:  # DeepSeek-V3.2, https://arxiv.org/abs/2512.02556
            kl = kl * bounded_exp(token_log_ratio)
            bounded |= token_log_ratio > MAX_EXPONENT
        terms = terms + config.beta * kl
        sums["kl"] = kl.detach().sum()
    loss = (terms * inputs.per_token(inputs.weights)).sum()
    if inputs.teacher_kl is not None:
        teacher_loss, teacher_sums = distillation_loss(inputs, config)
        loss = loss + teacher_loss
        sums |= teacher_sums
    if config.entropy_coef and inputs.entropy is not None:
        entropy = inputs.entropy if inputs.high_entropy is None else inputs.entropy * inputs.high_entropy
        loss = loss - config.entropy_coef * entropy.sum() / max(inputs.kept_tokens, 1)
    return loss, sums | {"bounded": bounded.sum()}


def distillation_loss(inputs: LossInputs, config: LossConfig) -> Loss:
    """Return on-policy distillation's loss: GKD with the reverse KL, https://arxiv.org/abs/2306.13649"""
    assert inputs.teacher_kl is not None
    loss = config.teacher_coef * (inputs.teacher_kl * inputs.per_token(inputs.weights)).sum()
    return loss, {"teacher_kl": inputs.teacher_kl.detach().sum()}


def balancing_loss(probabilities: Tensor, expert_shares: Tensor, routed_tokens: int) -> Tensor:
    """Return a micro-batch's part of Switch Transformer's auxiliary loss, https://arxiv.org/abs/2101.03961

    `probabilities` are the routers', summed over this micro-batch. The share of tokens that chose each expert, and the
    number of tokens, are those of the whole update, so that the sum does not depend on how the update is divided.
    """
    return len(expert_shares) * (expert_shares * probabilities).sum() / routed_tokens


@torch.enable_grad()
def try_term(term: PolicyTerm, config: LossConfig) -> None:
    """Raise before the model loads if the term fails on made-up tokens."""
    logprobs = torch.linspace(-2, -1, 5, requires_grad=True)
    other_logprobs = logprobs.detach() - 0.1
    inputs = LossInputs(
        logprobs=logprobs,
        old_logprobs=other_logprobs,
        reference_logprobs=other_logprobs if config.beta else None,
        lengths=torch.tensor([2, 3]),
        advantages=torch.tensor([1.0, -1.0]),
        weights=torch.ones(2),
        sampler_logprobs=other_logprobs,
        entropy=torch.ones(5, requires_grad=True),
    )
    policy_loss(inputs, term, config)


def supervised_loss(inputs: LossInputs) -> Loss:
    """Return the warm start's cross-entropy."""
    return -(inputs.logprobs * inputs.per_token(inputs.weights)).sum(), {}


def importance_weights(log_ratio: Tensor, lengths: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Return each token's importance weight, and whether the weight was out of bounds.

    The weights correct for completions from a different implementation of the policy, or from older weights.
    `log_ratio` [T] is the trainer's log-prob minus the sampler's, for completions of `lengths` [C] tokens.

    truncate: truncated importance sampling, from Yao et al.'s blog post, https://fengyao.notion.site/off-policy-rl
    mask: masked importance sampling. By token it is IcePop, https://arxiv.org/abs/2510.18855, and by sequence it is
    from Liu et al.'s blog post "When Speed Kills Stability", https://richardli.xyz/rl-collapse
    """
    level, _, action = config.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        sums = torch.segment_reduce(log_ratio, "sum", lengths=lengths)
        log_ratio = sums.repeat_interleave(lengths, output_size=len(log_ratio))
    weights = log_ratio.clamp(max=MAX_LOG_WEIGHT).exp()
    low = config.vllm_importance_sampling_clip_min or 0.0
    high = config.vllm_importance_sampling_clip_max or math.inf
    is_outside = (weights < low) | (weights > high)
    if action == "truncate":
        return weights.clamp(low, high), is_outside
    return weights.masked_fill(is_outside, 0.0), is_outside
