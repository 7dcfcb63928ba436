"""Choose how many tokens a micro-batch and the KV cache may hold, from the memory that is spare."""

from collections.abc import Callable

import torch

# The smallest budget worth running, and those beyond which a CPU and a GPU get no faster.
BUDGET_RANGES = {"micro_batch_tokens": (256, 2048, 16384), "sampler_cache_tokens": (1024, 16384, 2**20)}
# The share of the spare memory that a budget may take. A GPU's KV cache bounds how many long completions it decodes.
SHARE, GPU_CACHE_SHARE = 0.5, 0.9


def token_budget(key: str, bytes_for: Callable[[int], float], spare_bytes: float, device: torch.device) -> int:
    """Return the largest budget whose `bytes_for(tokens)` fit in its share of the spare memory."""
    (tokens, cpu_most, gpu_most), on_gpu = BUDGET_RANGES[key], device.type != "cpu"
    allowed = spare_bytes * (GPU_CACHE_SHARE if on_gpu and key == "sampler_cache_tokens" else SHARE)
    while tokens < (gpu_most if on_gpu else cpu_most) and bytes_for(2 * tokens) <= allowed:
        tokens *= 2  # only powers of two, so that a small change in the free memory seldom changes the budget
    return tokens
