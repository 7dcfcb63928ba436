"""Importance weights for completions that were drawn by another implementation of the policy, or by an older one."""

import math

import torch
from torch import Tensor

from grpo.config.recipe import Config

MAX_LOG_WEIGHT = 20.0  # keeps a weight finite where no upper bound is set


def importance_weights(log_ratio: Tensor, lengths: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether the bounds cut it.

    `log_ratio` [T] is the trainer's log-prob less the sampler's, for completions of `lengths` [C] tokens.
    """
    level, _, action = config.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        sums = torch.segment_reduce(log_ratio, "sum", lengths=lengths)
        log_ratio = sums.repeat_interleave(lengths, output_size=len(log_ratio))
    weights = log_ratio.clamp(max=MAX_LOG_WEIGHT).exp()
    low, high = config.vllm_importance_sampling_clip_min or 0.0, config.vllm_importance_sampling_clip_max or math.inf
    is_cut = (weights < low) | (weights > high)
    if action == "truncate":
        return weights.clamp(low, high), is_cut
    return weights.masked_fill(is_cut, 0.0), is_cut
