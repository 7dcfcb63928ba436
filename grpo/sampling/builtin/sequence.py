"""The state of one request while it is decoded. The work for one token never grows with the sequence's length."""

import math
from collections.abc import Sequence

import numpy as np

from grpo.sampling.protocol import NonFiniteLogits
from grpo.types import Completion, FinishReason, Ids, Request, Sample, SamplingParams

NO_ROW = -1


class SequenceState:
    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.sampled: list[int] = []
        self.logprobs: list[float] = []
        self.has_stopped = False
        self.max_length: int | None = None  # the most tokens that the model may read, for now
        self._slot_buffer = np.empty(0, dtype=np.int64)
        self.slots = self._slot_buffer  # each position's slot in the KV cache, written or not
        self.state_row = NO_ROW  # where a hybrid keeps its recurrent states
        self.kept_tokens = 0  # the length of the prefix that an earlier turn has left in the KV cache
        self.rotary_offset = 0  # the RoPE position minus the token's index; negative after an M-RoPE image
        self.policy_version: int | None = None  # of the first token, if an earlier sampling phase drew that
        self._uniform = np.empty(0)

    def go_on_from(self, begun: Completion) -> None:
        """Take up the tokens of an earlier sampling phase."""
        self.sampled = list(begun.token_ids)
        self.logprobs = list(begun.logprobs)
        self.has_stopped = begun.finish_reason == "stop"
        self.policy_version = begun.policy_version if begun.token_ids else None

    def take_over(self, earlier: "SequenceState") -> None:
        """Continue from a finished turn, in its slots of the KV cache and its row of states."""
        self.state_row = earlier.state_row
        self.slots = earlier.slots
        self._slot_buffer = earlier._slot_buffer
        self.kept_tokens = earlier.position

    def leave_cache(self) -> None:
        self.slots = self.slots[:0]
        self.kept_tokens = 0
        self.state_row = NO_ROW

    def add_slots(self, slots: np.ndarray) -> None:
        """Append slots, in constant time on average."""
        held = len(self.slots)
        total = held + len(slots)
        if total > len(self._slot_buffer):
            self._slot_buffer = np.resize(self.slots, 2 * total)
        self._slot_buffer[held:total] = slots
        self.slots = self._slot_buffer[:total]

    @property
    def token_ids(self) -> Ids:
        """A copy of the prompt and the sampled tokens. A decode step must not use it: it takes linear time."""
        return self.request.prompt_ids + self.completion_ids

    @property
    def sharing_key(self) -> Ids:
        """A key that is equal for two sequences as far as they can share keys and values."""
        return self.request.prompt_key + self.completion_ids

    def as_sample(self) -> Sample:
        """Return a sample whose input is the whole sequence."""
        return Sample(self.token_ids, (), (), images=self.request.images)

    @property
    def completion_ids(self) -> Ids:
        return tuple(self.sampled)

    @property
    def last_token(self) -> int:
        return (self.sampled or self.request.prompt_ids)[-1]

    @property
    def position(self) -> int:
        """The position of the last token, which the next decode step reads."""
        return len(self.request.prompt_ids) + len(self.sampled) - 1

    @property
    def rotary_position(self) -> int:
        return self.position + self.rotary_offset

    @property
    def remaining(self) -> int:
        remaining = self.request.max_tokens - len(self.logprobs)
        return min(remaining, self.max_length - self.position) if self.max_length else remaining

    @property
    def is_done(self) -> bool:
        return self.has_stopped or self.remaining <= 0

    def uniform(self, count: int) -> np.ndarray:
        """Return the next tokens' random numbers in [0, 1), which do not depend on the rank or the batch."""
        if not len(self._uniform):  # NumPy keeps RandomState's stream fixed across its versions
            self._uniform = np.random.RandomState(list(self.request.rng_key)).random_sample(self.request.max_tokens)
        return self._uniform[len(self.logprobs) : len(self.logprobs) + count]

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[float], params: SamplingParams) -> None:
        """Append sampled tokens, and drop any that follow a stop."""
        params = params.for_request(self.request)
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise NonFiniteLogits(self.index, self.request.prompt_ids)
            self.sampled.append(token)
            self.logprobs.append(logprob)
            if params.stops(self.sampled):
                self.has_stopped = True
                return

    def completion(self, policy_version: int) -> Completion:
        finish_reason: FinishReason = "stop" if self.has_stopped else "length"
        first_version = policy_version if self.policy_version is None else self.policy_version
        return Completion(self.completion_ids, tuple(self.logprobs), finish_reason, first_version)
