"""Replace each `auto` setting of memory with the fastest value that fits."""

from dataclasses import replace
from typing import Any

from grpo.memory.estimate import Estimate
from grpo.runtime.budgets import token_budget

# What each setting is taken to be until its turn comes.
PROVISIONAL = {
    "gradient_checkpointing": False,
    "micro_batch_tokens": 1,
    "sampler_merges_adapter": False,
    "sampler_cache_tokens": 1,
}
# The shares of the free memory that an allocator can use: for the many tensors of an update, and at the most.
USABLE_SHARE, MOST_USABLE_SHARE = 0.9, 0.95


def with_choices(asked: Estimate) -> Estimate:
    """Return the estimate for a config that has no `auto` left."""
    automatic = [key for key in PROVISIONAL if getattr(asked.config, key) == "auto"]
    estimate = changed(asked, **{key: PROVISIONAL[key] for key in automatic})
    for key in automatic:
        estimate = changed(estimate, **{key: _choose(key, estimate)})
    return estimate


def changed(estimate: Estimate, **settings: Any) -> Estimate:
    return replace(estimate, config=estimate.config.replace(**settings))


def _choose(key: str, estimate: Estimate) -> int | bool:
    target = estimate.target
    share = MOST_USABLE_SHARE if key == "sampler_cache_tokens" else USABLE_SHARE
    spare = share * target.free_bytes - sum(estimate.states.values()) - estimate.libraries
    if key == "gradient_checkpointing":
        return estimate.phases["the update"] > spare
    if key == "micro_batch_tokens":
        return token_budget(key, estimate.activations, spare - estimate.gradients_in_update, target.device)
    spare -= estimate.phases["sampling"]
    if key == "sampler_merges_adapter":
        return bool(estimate.size.adapted) and not estimate.config.load_in_4bit and estimate.merge_bytes <= spare / 2
    return token_budget(key, lambda tokens: tokens * estimate.cache_bytes_per_token, spare, target.device)
