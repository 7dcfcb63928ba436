"""The built-in sampler, which runs the policy's own modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from grpo.model.architecture import short_rope_length
from grpo.model.language_model import LanguageModel
from grpo.sampling.padded import decode_padded
from grpo.sampling.paged import PagedDecoder, decode_paged
from grpo.sampling.protocol import Generate
from grpo.sampling.rows import Row
from grpo.sampling.settings import SamplerSettings
from grpo.types import Completion, Request, SamplingParams


class BuiltinSampler:
    """`gather_weights` makes a sharded model whole for as long as it is entered."""

    def __init__(
        self,
        model: LanguageModel,
        settings: SamplerSettings,
        gather_weights: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.model, self.settings, self.gather_weights = model, settings, gather_weights
        self.policy_version = 0

    @contextmanager
    def sync_weights(self, policy_version: int) -> Iterator[None]:
        self.policy_version = policy_version
        with self.gather_weights():
            yield

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        rows = decode(self.model, requests, params, self.settings)
        return [row.completion(self.policy_version) for row in rows]

    def multi_turn(self, params: SamplingParams) -> Generate:
        if not self.settings.paged or short_rope_length(self.model.config):
            return partial(self.generate, params=params)  # each turn reads its whole past again
        decoder: PagedDecoder | None = None

        def generate(requests: Sequence[Request]) -> list[Completion]:
            nonlocal decoder
            rows = [Row(index, request) for index, request in enumerate(requests)]
            if decoder is None:
                decoder = PagedDecoder(self.model, rows, params, self.settings, keeps_finished=True)
            else:
                decoder.scheduler.add_later_turns(rows)
            decoder.run()
            return [row.completion(self.policy_version) for row in rows]

        return generate


@torch.no_grad()
def decode(
    model: LanguageModel, requests: Sequence[Request], params: SamplingParams, settings: SamplerSettings
) -> list[Row]:
    rows = [Row(index, request) for index, request in enumerate(requests)]
    decode_rows = decode_paged if settings.paged else decode_padded

    def decode_up_to(max_length: int | None) -> None:
        for row in rows:
            row.max_length = max_length
        if unfinished := [row for row in rows if not row.is_done]:
            decode_rows(model, unfinished, params, settings)

    # Under longrope, short rows run first, up to its limit. Those that pass it are read again with the long ones.
    if limit := short_rope_length(model.config):
        decode_up_to(limit)
    decode_up_to(None)
    return rows
