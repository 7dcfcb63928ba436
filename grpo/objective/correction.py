"""Importance sampling for completions from a different implementation of the policy, or from older weights."""

import math

import torch
from torch import Tensor

from grpo.config.sections import LossConfig

MAX_LOG_WEIGHT = 20.0  # keeps a weight finite where no upper bound is set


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
