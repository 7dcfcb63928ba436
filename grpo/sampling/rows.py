"""A request while it is decoded."""

import math
from collections.abc import Sequence

import numpy as np

from grpo.sampling.protocol import NonFiniteLogits
from grpo.types import Completion, Ids, Request, SamplingParams


class Row:
    def __init__(self, index: int, request: Request) -> None:
        self.index, self.request = index, request
        self.token_ids = request.prompt_ids  # and then those that were drawn
        self.logprobs: list[float] = []
        self.has_stopped = False
        self.max_length: int | None = None  # the most tokens that the model may read, for now
        self.slots = np.empty(0, dtype=np.int64)  # where the paged cache holds each position, or will
        self.kept_tokens = 0  # the first ones, which an earlier turn has left in `slots`
        self.first_prompt_ids = request.prompt_ids  # of its first turn
        self._uniform = np.empty(0)

    def take_over(self, earlier: "Row") -> None:
        """Go on from a finished turn, in its slots."""
        self.slots, self.kept_tokens, self.first_prompt_ids = earlier.slots, earlier.position, earlier.first_prompt_ids

    @property
    def drawn(self) -> Ids:
        return self.token_ids[len(self.request.prompt_ids) :]

    @property
    def position(self) -> int:
        """Of the last token, which the model reads next."""
        return len(self.token_ids) - 1

    @property
    def remaining(self) -> int:
        remaining = self.request.max_tokens - len(self.logprobs)
        return min(remaining, self.max_length - self.position) if self.max_length else remaining

    @property
    def is_done(self) -> bool:
        return self.has_stopped or self.remaining <= 0

    def uniform(self, count: int) -> np.ndarray:
        """The next draws' numbers in [0, 1), whatever the rank or batch. NumPy keeps RandomState's stream fixed."""
        if not len(self._uniform):
            self._uniform = np.random.RandomState(list(self.request.rng_key)).random_sample(self.request.max_tokens)
        return self._uniform[len(self.logprobs) : len(self.logprobs) + count]

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[float], params: SamplingParams) -> None:
        """Whatever was drawn after a stop is dropped."""
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise NonFiniteLogits(self.index, self.request.prompt_ids)
            self.token_ids += (token,)
            self.logprobs.append(logprob)
            if params.stops(self.drawn):
                self.has_stopped = True
                return

    def completion(self, policy_version: int) -> Completion:
        return Completion(self.drawn, tuple(self.logprobs), "stop" if self.has_stopped else "length", policy_version)
