"""The decoder for models that the shared-prefix one cannot serve exactly. It runs the stock forward pass."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from transformers import Cache

from grpo.model.language_model import LanguageModel
from grpo.sampling.draw import draw_tokens, random_numbers
from grpo.sampling.protocol import NonFiniteLogits
from grpo.sampling.rows import MAX_ROWS, DecoderSettings, group_size, to_completion
from grpo.types import Completion, Request, SamplingParams


class PaddedDecoder:
    def __init__(
        self,
        model: LanguageModel,
        requests: Sequence[Request],
        params: SamplingParams,
        settings: DecoderSettings,
        policy_version: int,
    ) -> None:
        self.model, self.requests, self.params = model, requests, params
        self.settings, self.policy_version = settings, policy_version
        self.max_tokens = max(request.max_tokens for request in requests)

    def run(self) -> list[Completion]:
        """Only prompts of one length share a batch: some models cannot ignore padding on the left."""
        by_length = defaultdict(list)
        for index, request in enumerate(self.requests):
            by_length[len(request.prompt_ids)].append(index)
        group = group_size(self.requests)
        completions: dict[int, Completion] = {}
        for length, indices in by_length.items():
            fitting_rows = min(MAX_ROWS, self.settings.cache_tokens // (length + self.max_tokens))
            batch_size = max(1, fitting_rows // group) * group
            for start in range(0, len(indices), batch_size):
                completions |= self._decode(indices[start : start + batch_size])
        return [completions[index] for index in range(len(self.requests))]

    def _decode(self, indices: list[int]) -> dict[int, Completion]:
        requests, params = [self.requests[index] for index in indices], self.params
        uniform = random_numbers(requests, self.max_tokens).to(self.model.device)
        token_ids, logprobs = torch.zeros_like(uniform, dtype=torch.long), torch.zeros_like(uniform)
        with self.model.device:
            inputs = torch.tensor([request.prompt_ids for request in requests])
            limits = torch.tensor([request.max_tokens for request in requests])
            stop_ids = torch.tensor(params.stop_ids, dtype=torch.long)
            live = torch.arange(len(requests))
        cache: dict[str, Cache] = {}
        for age in range(self.max_tokens):
            output = self.model.lm(input_ids=inputs, use_cache=True, logits_to_keep=1, **cache)
            tokens, token_logprobs = draw_tokens(output.logits[:, -1], uniform[live, age], params)
            if not token_logprobs.isfinite().all():
                raise NonFiniteLogits(indices[int(live[~token_logprobs.isfinite()][0])])
            token_ids[live, age], logprobs[live, age] = tokens, token_logprobs.double()
            if params.on_tokens:
                params.on_tokens(tuple(token_ids[live[0], : age + 1].tolist()))
            unfinished = (~torch.isin(tokens, stop_ids) & (age + 1 < limits[live])).nonzero()[:, 0]
            if not len(unfinished):
                break
            if isinstance(output.get("cache"), Cache):
                inputs, cache = tokens[:, None], {"cache": output.cache}
                if len(unfinished) < len(live):
                    output.cache.reorder_cache(unfinished)
            else:  # a model without a standard cache reads its whole text again
                inputs = torch.cat([inputs, tokens[:, None]], dim=1)
            inputs, live = inputs[unfinished], live[unfinished]
        rows = zip(indices, limits.tolist(), token_ids.tolist(), logprobs.tolist(), strict=True)
        return {
            index: to_completion(row_ids[:limit], row_logprobs[:limit], params.stop_ids, self.policy_version)
            for index, limit, row_ids, row_logprobs in rows
        }
