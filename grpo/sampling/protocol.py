"""What the rest of the trainer knows about a sampler."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from grpo.errors import SamplerError
from grpo.types import Completion, Ids, Request, SamplingParams

Generate = Callable[[Sequence[Request]], list[Completion]]


class Sampler(Protocol):
    """A source of completions from the policy. It lives as long as the run."""

    def sync_weights(self, policy_version: int) -> AbstractContextManager[None]:
        """Return a context in which `generate` samples from the current weights. All ranks enter it together."""

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        """Return a completion for each request, in order. It runs no collective, so ranks finish independently."""

    def multi_turn(self, params: SamplingParams) -> Generate:
        """Return a `generate` that keeps its KV cache between calls.

        A later request with `earlier_tokens` continues an earlier one. Any other begins a new sequence.
        """


@runtime_checkable
class ConcurrentSampler(Sampler, Protocol):
    """A sampler on other devices. It takes requests one by one, and open requests outlast a change of its weights."""

    restarts: int  # how often the sampler has lost its weights, and with them all open requests
    max_requests: int  # the most requests that this rank should have open at once

    @property
    def busy_seconds(self) -> float:
        """The time in which the sampler has had at least one of this rank's requests to work on."""

    def submit(self, request: Request, params: SamplingParams) -> Future[Completion]:
        """Start a completion. The weights must have been synced once."""

    def verify(self) -> None:
        """Raise unless the completions so far came from the trainer's weights. It runs no collective."""


class Decoding(Protocol):
    """Requests that are being decoded. It must not outlive the `sync_weights` that it was made in."""

    def advance(self, steps: int) -> list[bool]:
        """Decode about this many steps, the first requests first. Return whether each request has ended."""

    def completions(self) -> list[Completion]:
        """Return what each request has got so far. The `finish_reason` of an unfinished one is "length"."""


@runtime_checkable
class PausingSampler(Sampler, Protocol):
    """A sampler on the learner's devices, whose completions can pause for an update and go on under the new weights."""

    def go_on(
        self, requests: Sequence[Request], begun: Sequence[Completion], params: SamplingParams, rows: int
    ) -> Decoding:
        """Continue each request after the tokens that it has, `rows` at a time. Nothing else is kept from before."""


class WeightsLost(SamplerError):
    """The sampler has restarted. Its completions since the last `verify` are void, and the next sync loads it again."""


class SamplerOverflow(SamplerError):
    """This sampler cannot keep the model's numbers finite, now or later. The built-in one has to take over."""


class NonFiniteLogits(Exception):
    """A sequence's logits hold NaN or infinity, so nothing may be sampled from them."""

    def __init__(self, request_index: int, prompt_ids: Ids) -> None:
        super().__init__(request_index)
        self.request_index = request_index
        self.prompt_ids = prompt_ids
