"""The shared-prefix decoder: finished rows leave the batch, and waiting prompts take their place."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from grpo.model.language_model import LanguageModel
from grpo.model.packing import split_packed
from grpo.sampling.cache import PrefixCache
from grpo.sampling.draw import draw_tokens, random_numbers
from grpo.sampling.protocol import NonFiniteLogits
from grpo.sampling.rows import DecoderSettings, group_size, to_completion
from grpo.types import Completion, Request, Sample, SamplingParams

# A GPU runs this many tokens between two looks from the host. A CPU looks after each, at no cost.
GPU_TOKENS_PER_SYNC = 8
KV_LEN_MULTIPLE = 32


def batch_size(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: kernels are chosen and compiled for each shape they meet."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if rows <= power * 3 // 4 else power


def next_logits(
    cache: PrefixCache,
    token_ids: Tensor,
    cells: Tensor,
    rows_of_cells: Tensor,
    prefix_lengths: Tensor,
    ages: Tensor,
    kv_len: int,
) -> Tensor:
    """One token of each row through the model. It reads nothing back to the host, so it compiles to one graph."""
    attend = cache.attention(cells, rows_of_cells, prefix_lengths, ages, kv_len)
    hidden = cache.model.hidden_states(token_ids[:, None], (prefix_lengths + ages)[:, None], attend)
    return cache.model.head(hidden[:, 0])  # [R, vocabulary]


@lru_cache(maxsize=1)
def _compiled_next_logits() -> Callable[..., Tensor]:
    return torch.compile(next_logits, dynamic=True)


@dataclass
class LiveRow:
    request_index: int
    cell: int  # see PrefixCache
    prefix_length: int
    max_tokens: int
    age: int = 0  # tokens drawn so far


class Decoder:
    """Live rows fill the first rows of every tensor. The rows after them may be run too, and are ignored."""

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
        self.group_size = group_size(requests)
        self.max_tokens = max(request.max_tokens for request in requests)
        # A prompt's last token is fed as each row's first, so the first draw is like any other.
        self.prefixes = [request.prompt_ids[:-1] for request in requests[:: self.group_size]]
        self.cache = PrefixCache(model, self.prefixes, self.group_size, self.max_tokens, settings.cache_tokens)
        self.waiting = deque(range(len(self.prefixes)))  # groups
        self.live: list[LiveRow] = []
        self.completions: dict[int, Completion] = {}
        self.next_logits = _compiled_next_logits() if settings.compiled else next_logits
        self.tokens_per_sync = 1 if model.device.type == "cpu" else GPU_TOKENS_PER_SYNC

        rows = self.cache.slots * self.group_size
        with model.device:
            self.stop_ids = torch.tensor(params.stop_ids, dtype=torch.long)
            self.token_ids = torch.zeros(rows, self.max_tokens + 1, dtype=torch.long)  # fed first, then drawn
            self.logprobs = torch.zeros(rows, self.max_tokens)
            self.uniform = torch.zeros(rows, self.max_tokens, dtype=torch.float64)

    def run(self) -> list[Completion]:
        while self.waiting or self.live:
            self._admit()
            ended = self._advance()
            if self.params.on_tokens and not ended[0]:
                self.params.on_tokens(tuple(self.token_ids[0, 1 : self.live[0].age + 1].tolist()))
            self._retire(ended)
        return [self.completions[index] for index in range(len(self.requests))]

    def _admit(self) -> None:
        free_slots = sorted(set(range(self.cache.slots)) - {row.cell // self.group_size for row in self.live})
        if not self.waiting or len(free_slots) < min(len(self.waiting), math.ceil(self.cache.slots / 4)):
            return  # each wave runs the common prefix again, so wait until it is worth it
        slots = free_slots[: len(self.waiting)]
        groups = [self.waiting.popleft() for _ in slots]
        prefixes = [Sample(self.prefixes[group], (), ()) for group in groups]
        for batch in split_packed(prefixes, self.settings.prefill_tokens):
            self.cache.prefill({slots[index]: prefixes[index].prompt_ids for index in batch})
        for slot, group in zip(slots, groups, strict=True):
            first = group * self.group_size
            requests = self.requests[first : first + self.group_size]
            rows = slice(len(self.live), len(self.live) + self.group_size)
            self.token_ids[rows, 0] = requests[0].prompt_ids[-1]
            self.uniform[rows] = random_numbers(requests, self.max_tokens)
            for index, request in enumerate(requests):
                cell = slot * self.group_size + index
                self.live.append(LiveRow(first + index, cell, len(self.prefixes[group]), request.max_tokens))

    def _advance(self) -> list[bool]:
        """Draw a few tokens for each live row, without a host sync between them. Returns which rows have ended."""
        count = min(self.tokens_per_sync, *(row.max_tokens - row.age for row in self.live))
        longest = max(row.age for row in self.live) + count
        kv_len = min(math.ceil(longest / KV_LEN_MULTIPLE) * KV_LEN_MULTIPLE, self.max_tokens)
        size = min(batch_size(len(self.live)), len(self.token_ids))
        # Filler repeats row 0's position and prompt, so it stays within the model's limits.
        padded = self.live + self.live[:1] * (size - len(self.live))
        row_of_cell = [0] * len(self.token_ids)
        for index, row in enumerate(self.live):
            row_of_cell[row.cell] = index
        with self.model.device:
            table = torch.tensor([(row.cell, row.prefix_length, row.age, row.max_tokens) for row in padded])
            rows, rows_of_cells = torch.arange(size), torch.tensor(row_of_cell)
            ended = torch.zeros(size, dtype=torch.bool)
        cells, prefix_lengths, ages, limits = table.unbind(1)

        for _ in range(count):
            fed = self.token_ids[rows, ages]
            logits = self.next_logits(self.cache, fed, cells, rows_of_cells, prefix_lengths, ages, kv_len)
            tokens, logprobs = draw_tokens(logits, self.uniform[rows, ages], self.params)
            self.token_ids[rows, ages + 1], self.logprobs[rows, ages] = tokens, logprobs
            ended |= (tokens[:, None] == self.stop_ids).any(1) | ~logprobs.isfinite()
            ages = ages + 1
        for row in self.live:
            row.age += count
        return (ended | (ages == limits))[: len(self.live)].tolist()

    def _retire(self, ended: list[bool]) -> None:
        """Take each ended row's completion, and move the last live row into its place."""
        for index in reversed([index for index, has_ended in enumerate(ended) if has_ended]):
            row = self.live[index]
            token_ids, logprobs = self.token_ids[index, 1 : row.age + 1], self.logprobs[index, : row.age]
            completion = to_completion(token_ids.tolist(), logprobs.tolist(), self.params.stop_ids, self.policy_version)
            if not all(map(math.isfinite, completion.logprobs)):
                raise NonFiniteLogits(row.request_index)
            self.completions[row.request_index] = completion
            last = self.live.pop()
            if last is not row:
                self.live[index] = last
                self.cache.move_row(len(self.live), index, last.age)
                for table in (self.token_ids, self.logprobs, self.uniform):
                    table[index] = table[len(self.live)]
