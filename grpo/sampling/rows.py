"""What both decoders share: how requests become rows of a batch, and how a row becomes a completion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from grpo.types import Completion, Ids, Request

MAX_ROWS = 512  # decoded at once, whatever the cache allows: each holds several copies of its logits


@dataclass(frozen=True)
class DecoderSettings:
    cache_tokens: int = 16384
    prefill_tokens: int = 2048
    compiled: bool = False


def group_size(requests: Sequence[Request]) -> int:
    """The largest n such that each n requests in a row belong to one draw of one prompt."""
    runs = groupby(requests, key=lambda request: (request.prompt_ids, request.rng_key[:-1]))
    return math.gcd(*(len(list(run)) for _, run in runs))


def to_completion(token_ids: list[int], logprobs: list[float], stop_ids: Ids, policy_version: int) -> Completion:
    """The row may have run on past its stop token."""
    for length, token in enumerate(token_ids, 1):
        if token in stop_ids:
            return Completion(tuple(token_ids[:length]), tuple(logprobs[:length]), "stop", policy_version)
    return Completion(tuple(token_ids), tuple(logprobs), "length", policy_version)
