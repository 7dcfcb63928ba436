"""The built-in sampler, which runs the policy's own modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from grpo.model.architecture import short_rope_length
from grpo.model.language_model import LanguageModel
from grpo.sampling.padded import decode_padded
from grpo.sampling.paged import decode_paged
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
