"""What a sampler is asked and what it answers. The rest of a step knows nothing else about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from grpo.model.packing import Ids

MAX_ROWS = 512  # decoded at once, whatever the cache allows: each holds several copies of its logits


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    draw: int  # the prompt's place in the stream of prompts; with the seed, it keys the randomness


@dataclass(frozen=True)
class SamplingOptions:
    num_generations: int
    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: tuple[int, ...] = (0,)
    step: int = 0
    cache_tokens: int = 16384
    prefill_tokens: int = 2048
    compiled: bool = False
    on_tokens: Callable[[Ids], None] | None = None  # is shown the first live completion as it grows


@dataclass(frozen=True)
class Rollout:
    prompt_ids: Ids
    completion_ids: Ids  # with its first stop token
    logprobs: tuple[float, ...]  # at the sampling temperature, before top-k and top-p
    finish_reason: Literal["stop", "length"]
    step: int  # the step whose weights drew it


class NonFiniteLogits(Exception):
    """A row's logits hold NaN or infinity, so nothing may be drawn from them. The argument is the request's index."""


def finish(request: Request, token_ids: list[int], logprobs: list[float], options: SamplingOptions) -> Rollout:
    """The rollout of a row, which may have run on past its stop token."""
    stop = next((index for index, token in enumerate(token_ids) if token in options.stop_ids), None)
    end = len(token_ids) if stop is None else stop + 1
    reason: Literal["stop", "length"] = "length" if stop is None else "stop"
    return Rollout(request.prompt_ids, tuple(token_ids[:end]), tuple(logprobs[:end]), reason, options.step)
