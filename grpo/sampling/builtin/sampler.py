"""The built-in sampler, which runs the policy's own modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from grpo.model.architecture import short_rope_length
from grpo.model.language_model import LanguageModel
from grpo.runtime.hardware import release_idle_memory
from grpo.sampling.builtin.padded import decode_padded
from grpo.sampling.builtin.paged import KeptRunner, PagedDecoder
from grpo.sampling.builtin.pausing import PausingDecoding
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.builtin.weights import SamplingWeights
from grpo.sampling.protocol import Decoding, Generate
from grpo.types import Completion, Request, SamplingParams


@dataclass
class BuiltinSampler:
    """A `Sampler` on the policy itself. `gather_weights` all-gathers a sharded model while it is entered."""

    model: LanguageModel
    settings: SamplerSettings
    gather_weights: Callable[[], AbstractContextManager[object]] = nullcontext
    policy_version: int = 0
    kept: KeptRunner = field(default_factory=KeptRunner)
    weights: SamplingWeights = field(default_factory=SamplingWeights)

    @contextmanager
    def sync_weights(self, policy_version: int) -> Iterator[None]:
        self.policy_version = policy_version
        if self.model.vision and self.model.vision.trains:
            self.model.forget_images()
        with self.gather_weights(), self.weights.prepared(self.model, self.settings):
            yield
        if not self.settings.keeps_addresses:
            self.kept.drop_if_stale(self.model)
        release_idle_memory(self.model.device)

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        sequences = decode(self.model, requests, params, self.settings, self.kept)
        return [sequence.completion(self.policy_version) for sequence in sequences]

    def multi_turn(self, params: SamplingParams) -> Generate:
        if not self._keeps_cache:
            return partial(self.generate, params=params)  # each turn prefills its whole history again
        decoder: PagedDecoder | None = None

        def generate(requests: Sequence[Request]) -> list[Completion]:
            nonlocal decoder
            sequences = _sequences(self.model, requests)
            if decoder and decoder.scheduler.can_take(sequences):
                decoder.scheduler.add_later_turns(sequences)
            else:
                decoder = None  # free the old KV cache before the new one takes any memory
                decoder = PagedDecoder(self.model, sequences, params, self.settings, self.kept, keeps_finished=True)
            decoder.run()
            return [sequence.completion(self.policy_version) for sequence in sequences]

        return generate

    def go_on(
        self, requests: Sequence[Request], begun: Sequence[Completion], params: SamplingParams, rows: int
    ) -> Decoding:
        settings = replace(self.settings, max_sequences=min(rows, self.settings.max_sequences))
        sequences = _sequences(self.model, requests)
        for sequence, completion in zip(sequences, begun, strict=True):
            sequence.go_on_from(completion)

        def make_decoder(unfinished: list[SequenceState]) -> PagedDecoder | None:
            if self._keeps_cache:
                return PagedDecoder(self.model, unfinished, params, settings, self.kept, keeps_finished=False)
            _decode_to_the_end(self.model, unfinished, params, settings, self.kept)
            return None

        return PausingDecoding(self.model, sequences, make_decoder, self.policy_version)

    @property
    def _keeps_cache(self) -> bool:
        """Whether one paged decoder can serve a sequence from its start to its end."""
        return self.settings.paged and not short_rope_length(self.model.config)


def decode(
    model: LanguageModel,
    requests: Sequence[Request],
    params: SamplingParams,
    settings: SamplerSettings,
    kept: KeptRunner | None = None,
) -> list[SequenceState]:
    sequences = _sequences(model, requests)
    _decode_to_the_end(model, sequences, params, settings, kept)
    return sequences


@torch.no_grad()
def _decode_to_the_end(
    model: LanguageModel,
    sequences: Sequence[SequenceState],
    params: SamplingParams,
    settings: SamplerSettings,
    kept: KeptRunner | None,
) -> None:
    def decode_up_to(max_length: int | None) -> None:
        for sequence in sequences:
            sequence.max_length = max_length
        unfinished = [sequence for sequence in sequences if not sequence.is_done]
        try:
            if unfinished and settings.paged:
                PagedDecoder(model, unfinished, params, settings, kept, keeps_finished=False).run()
            elif unfinished:
                decode_padded(model, unfinished, params, settings)
        finally:  # after an overflow, a sequence at the limit must not count as done
            for sequence in sequences:
                sequence.max_length = None

    # Longrope changes its frequencies beyond a limit, so decode up to that limit first. Sequences that pass the limit
    # are then prefilled again, with the long frequencies.
    limit = short_rope_length(model.config)
    if limit:
        decode_up_to(limit)
    decode_up_to(None)


def _sequences(model: LanguageModel, requests: Sequence[Request]) -> list[SequenceState]:
    sequences = [SequenceState(index, request) for index, request in enumerate(requests)]
    vision = model.vision
    if vision:
        for sequence in sequences:
            sequence.rotary_offset = vision.rotary_offset(sequence.as_sample())
    return sequences
