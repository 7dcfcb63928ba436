"""The `TextModel` of grpo/data/task.py, on a loaded model: a beam search for lines, and the log-probs of texts."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, islice, pairwise
from typing import TypeVar

import torch
from torch import Tensor

from grpo.data.task import FoundLine, LineRequest
from grpo.inference.beam_search import BeamSearch
from grpo.inference.model import LoadedModel, sampling_phase
from grpo.model.matmul import bf16_matmul_in_fp32
from grpo.sampling.builtin.branches import open_branches, trees_at_once
from grpo.sampling.protocol import NonFiniteLogits
from grpo.training.batches import by_sample
from grpo.types import Example, Ids, Sample

Item = TypeVar("Item")
Result = TypeVar("Result")

NEXT_TOKENS = 24  # the likeliest tokens with which a beam may go on
LOCATION = "A prompt of the search"


class LoadedTextModel:
    """All ranks make the same calls. Each works on its shard, unless the model is split, and gets all results."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded

    def search_lines(self, requests: Sequence[LineRequest], beams: int) -> list[list[FoundLine]]:
        for request in requests:
            self._check_length(request.prompt, request.max_tokens)
        return self._on_all_ranks(partial(self._search, width=beams), requests)

    def logprobs(self, texts: Sequence[Sequence[str]]) -> list[list[float]]:
        for pieces in texts:
            self._check_length("".join(pieces), 0)
        return self._on_all_ranks(self._logprobs, texts)

    def _check_length(self, text: str, added_tokens: int) -> None:
        self.loaded.checked_length(Example(LOCATION, {"prompt": self.loaded.prompts.as_plain_text(text)}), added_tokens)

    def _encode(self, text: str) -> Ids:
        prompts = self.loaded.prompts
        return prompts.encode(prompts.as_plain_text(text))

    def _on_all_ranks(self, work: Callable[[list[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        loaded = self.loaded
        if not items:
            return []
        own = list(items) if loaded.is_split else loaded.world.shard(items)
        with sampling_phase(), torch.no_grad(), loaded.sampler.sync_weights(policy_version=0):
            results = loaded.episodes.guarded(lambda: work(own) if own else [], [Example(LOCATION, {})])
        return results if loaded.is_split else loaded.world.merge(results)

    def _search(self, requests: list[LineRequest], width: int) -> list[list[FoundLine]]:
        sampler = self.loaded.sampler
        prompts = [self._encode(request.prompt) for request in requests]
        slots = max(map(len, prompts)) + width * (1 + max(request.max_tokens for request in requests))
        size = trees_at_once(sampler.model, sampler.settings, width, slots)
        order = sorted(range(len(requests)), key=prompts.__getitem__)  # prompts that begin alike are prefilled once
        found: dict[int, list[FoundLine]] = {}
        with self.loaded.console.progress_bar("Searching", 0, len(requests), unit="line") as bar:
            for start in range(0, len(order), size):
                batch = order[start : start + size]
                lines = self._search_together([requests[i] for i in batch], [prompts[i] for i in batch], width)
                found |= dict(zip(batch, lines, strict=True))
                bar.update(len(batch))
        return [found[index] for index in range(len(requests))]

    def _search_together(self, requests: list[LineRequest], prompts: list[Ids], width: int) -> list[list[FoundLine]]:
        sampler = self.loaded.sampler
        stop_ids = self.loaded.prompts.stop_ids
        decode = cache(partial(self.loaded.files.tokenizer.decode, clean_up_tokenization_spaces=False))
        searches = [
            BeamSearch(request, prompt[-1], width, decode, stop_ids)
            for request, prompt in zip(requests, prompts, strict=True)
        ]
        steps = 1 + max(request.max_tokens for request in requests)
        with bf16_matmul_in_fp32(sampler.model):
            branches = open_branches(sampler.model, sampler.settings, prompts, width, steps)
            while any(search.beams for search in searches):
                logits = branches.step([search.growth for search in searches])
                logprobs, tokens = logits.log_softmax(-1).topk(min(NEXT_TOKENS, logits.shape[1]))
                if logprobs.isnan().any():
                    raise NonFiniteLogits(0, prompts[0])
                rows = zip(tokens.tolist(), logprobs.tolist(), strict=True)
                predictions = (list(zip(*row, strict=True)) for row in rows)
                for search in searches:
                    search.advance(list(islice(predictions, len(search.beams))))
        return [search.found for search in searches]

    def _logprobs(self, texts: list[Sequence[str]]) -> list[list[float]]:
        """Tokenize each text whole, as the model has learned it. A token across two pieces counts for the first."""
        samples = []
        piece_ends = []
        for pieces in texts:
            beginnings = [self._encode(beginning) for beginning in accumulate(pieces)]
            given = len(beginnings[0])
            token_ids = beginnings[-1]
            samples.append(Sample(token_ids[:given], token_ids[given:], (True,) * (len(token_ids) - given)))
            piece_ends.append([len(beginning) - given for beginning in beginnings])
        logprobs = self._token_logprobs(samples)
        return [
            [sum(logprobs[sample][start:end]) for start, end in pairwise(ends)]
            for sample, ends in zip(samples, piece_ends, strict=True)
        ]

    def _token_logprobs(self, samples: list[Sample]) -> dict[Sample, list[float]]:
        values: dict[Sample, list[float]] = {sample: [] for sample in samples}
        with_tokens = [sample for sample in samples if sample.completion_ids]
        for batch, logprobs in self._passes(with_tokens):
            if logprobs.isnan().any():
                raise NonFiniteLogits(0, batch[0].prompt_ids)
            values |= {sample: part.tolist() for sample, part in by_sample(batch, logprobs).items()}
        return values

    def _passes(self, samples: list[Sample]) -> list[tuple[list[Sample], Tensor]]:
        """Return each batch with its tokens' log-probs. A split output layer runs only in the stock forward pass."""
        sampler = self.loaded.sampler
        model = sampler.model
        run = model.plain_logprobs if self.loaded.is_split else model.forward
        with model.using_packs(model.packed and not self.loaded.is_split), bf16_matmul_in_fp32(model):
            batches = model.split(samples, sampler.settings.prefill_tokens)
            return [(batch, run(batch, temperature=1.0)[0]) for batch in batches]
