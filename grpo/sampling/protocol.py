"""What the rest of the trainer knows about a sampler."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from grpo.errors import SamplerError
from grpo.types import Completion, Ids, Request, SamplingParams

Generate = Callable[[Sequence[Request]], list[Completion]]


class Sampler(Protocol):
    """It lives as long as the run."""

    def sync_weights(self, policy_version: int) -> AbstractContextManager[None]:
        """Inside this context, `generate` draws from the policy's current weights. All ranks enter it together."""

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        """A completion for each request, in order. It holds no collective, so ranks finish independently."""

    def multi_turn(self, params: SamplingParams) -> Generate:
        """A `generate` that keeps its cache between calls.

        Each later request continues one of the call before, and ends no later than that one could have.
        """


class SamplerOverflow(SamplerError):
    """This sampler cannot keep the model's numbers finite, now or later. The built-in one has to take over."""


class NonFiniteLogits(Exception):
    """A row's logits hold NaN or infinity, so nothing may be drawn from them."""

    def __init__(self, request_index: int, prompt_ids: Ids) -> None:
        super().__init__(request_index)
        self.request_index, self.prompt_ids = request_index, prompt_ids
