"""Decode requests a few steps at a time, from where an earlier sampling phase has left them."""

from collections.abc import Callable, Sequence

from grpo.model.language_model import LanguageModel
from grpo.sampling.builtin.paged import PagedDecoder
from grpo.sampling.builtin.sequence import SequenceState
from grpo.types import Completion


class PausingDecoding:
    """A `Decoding` on the paged decoder, which is made when it is first needed.

    `make_decoder` may instead decode the sequences to their ends and return None, for a model that cannot pause.
    """

    def __init__(
        self,
        model: LanguageModel,
        sequences: Sequence[SequenceState],
        make_decoder: Callable[[list[SequenceState]], PagedDecoder | None],
        policy_version: int,
    ) -> None:
        self.model = model
        self.sequences = sequences
        self.policy_version = policy_version
        self._make_decoder = make_decoder
        self._decoder: PagedDecoder | None = None
        self._made_for: object = None  # a decoder is void once the model is watched, or a block is upcast

    def advance(self, steps: int) -> list[bool]:
        numerics = (self.model.is_watched, *self.model.upcast_blocks)
        unfinished = [sequence for sequence in self.sequences if not sequence.is_done]
        if unfinished and numerics != self._made_for:
            self._decoder = None  # free the old KV cache first
            for sequence in unfinished:
                sequence.leave_cache()
            self._decoder = self._make_decoder(unfinished)
        if unfinished and self._decoder:
            self._made_for = None  # an error leaves the KV cache ahead of some sequences
            self._decoder.run(steps)
            self._made_for = numerics
        return [sequence.is_done for sequence in self.sequences]

    def completions(self) -> list[Completion]:
        return [sequence.completion(self.policy_version) for sequence in self.sequences]
