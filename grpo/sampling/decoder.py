"""The shared-prefix decoder: finished rows leave the batch, and waiting prompts take their place."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from grpo.model.language_model import LanguageModel
from grpo.model.packing import Pair, split_pairs
from grpo.sampling.cache import PrefixCache
from grpo.sampling.draw import draw_tokens, random_numbers
from grpo.sampling.protocol import NonFiniteLogits, Request, Rollout, SamplingOptions, finish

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
    owners: Tensor,
    prefix_lengths: Tensor,
    ages: Tensor,
    kv_len: int,
) -> Tensor:
    """One token of each row through the model. It reads nothing back to the host, so it compiles to one graph."""
    attend = cache.attention(cells, owners, prefix_lengths, ages, kv_len)
    hidden = cache.model.hidden_states(token_ids[:, None], (prefix_lengths + ages)[:, None], attend)
    return cache.model.head(hidden[:, 0])  # [R, vocabulary]


@lru_cache(maxsize=1)
def _compiled_next_logits() -> Callable[..., Tensor]:
    return torch.compile(next_logits, dynamic=True)


@dataclass
class LiveRow:
    request: int
    cell: int
    age: int = 0  # tokens drawn so far


class Decoder:
    """Live rows fill the first places of every tensor. The places after them may be run too, and are ignored."""

    def __init__(self, model: LanguageModel, requests: list[Request], options: SamplingOptions) -> None:
        self.model, self.requests, self.options = model, requests, options
        self.group = options.num_generations
        # A prompt's last token is fed as each row's first, so the first draw is like any other.
        self.prefixes = [request.prompt_ids[:-1] for request in requests]
        self.cache = PrefixCache(model, self.prefixes, self.group, options.max_tokens, options.cache_tokens)
        self.waiting = deque(range(len(requests)))
        self.live: list[LiveRow] = []
        self.rollouts: dict[tuple[int, int], Rollout] = {}
        self.next_logits = _compiled_next_logits() if options.compiled else next_logits
        self.tokens_per_sync = 1 if model.device.type == "cpu" else GPU_TOKENS_PER_SYNC

        rows = self.cache.slots * self.group
        with model.device:
            self.stop_ids = torch.tensor(options.stop_ids, dtype=torch.long)
            self.token_ids = torch.zeros(rows, options.max_tokens + 1, dtype=torch.long)  # fed first, then drawn
            self.logprobs = torch.zeros(rows, options.max_tokens)
            self.uniform = torch.zeros(rows, options.max_tokens, dtype=torch.float64)

    def run(self) -> list[list[Rollout]]:
        while self.waiting or self.live:
            self._admit()
            ended = self._advance()
            if self.options.on_tokens and not ended[0]:
                self.options.on_tokens(tuple(self.token_ids[0, 1 : self.live[0].age + 1].tolist()))
            self._retire(ended)
        return [[self.rollouts[request, i] for i in range(self.group)] for request in range(len(self.requests))]

    def _admit(self) -> None:
        free = sorted(set(range(self.cache.slots)) - {row.cell // self.group for row in self.live})
        if not self.waiting or len(free) < min(len(self.waiting), math.ceil(self.cache.slots / 4)):
            return  # each wave runs the common prefix again, so wait until it is worth it
        wave = [(slot, self.waiting.popleft()) for slot in free[: len(self.waiting)]]
        pairs = [Pair(self.prefixes[request], ()) for _, request in wave]
        for batch in split_pairs(pairs, self.options.prefill_tokens, packed=True):
            self.cache.prefill({wave[i][0]: pairs[i].prompt for i in batch})
        for slot, request in wave:
            rows = slice(len(self.live), len(self.live) + self.group)
            self.token_ids[rows, 0] = self.requests[request].prompt_ids[-1]
            self.uniform[rows] = random_numbers(self.requests[request], self.options)
            self.live += [LiveRow(request, slot * self.group + index) for index in range(self.group)]

    def _advance(self) -> list[bool]:
        """Draw a few tokens for each live row, without a host sync between them. Returns which rows have ended."""
        oldest = max(row.age for row in self.live)
        count = min(self.tokens_per_sync, self.options.max_tokens - oldest)
        kv_len = min(math.ceil((oldest + count) / KV_LEN_MULTIPLE) * KV_LEN_MULTIPLE, self.options.max_tokens)
        size = min(batch_size(len(self.live)), len(self.token_ids))
        # Filler repeats row 0's position and prompt, so it stays within the model's limits.
        padded = self.live + self.live[:1] * (size - len(self.live))
        rows_of_cells = [0] * len(self.token_ids)
        for place, row in enumerate(self.live):
            rows_of_cells[row.cell] = place
        with self.model.device:
            table = torch.tensor([(row.cell, len(self.prefixes[row.request]), row.age) for row in padded])
            places, owners = torch.arange(size), torch.tensor(rows_of_cells)
            ended = torch.zeros(size, dtype=torch.bool)
        cells, prefix_lengths, ages = table.unbind(1)

        for _ in range(count):
            logits = self.next_logits(
                self.cache, self.token_ids[places, ages], cells, owners, prefix_lengths, ages, kv_len
            )
            tokens, logprobs = draw_tokens(logits, self.uniform[places, ages], self.options)
            self.token_ids[places, ages + 1], self.logprobs[places, ages] = tokens, logprobs
            ended |= (tokens[:, None] == self.stop_ids).any(1) | ~logprobs.isfinite()
            ages = ages + 1
        for row in self.live:
            row.age += count
        return (ended | (ages == self.options.max_tokens))[: len(self.live)].tolist()

    def _retire(self, ended: list[bool]) -> None:
        for place in reversed([place for place, has_ended in enumerate(ended) if has_ended]):
            row = self.live[place]
            token_ids, logprobs = self.token_ids[place, 1 : row.age + 1], self.logprobs[place, : row.age]
            rollout = finish(self.requests[row.request], token_ids.tolist(), logprobs.tolist(), self.options)
            if not all(map(math.isfinite, rollout.logprobs)):
                raise NonFiniteLogits(row.request)
            self.rollouts[row.request, row.cell % self.group] = rollout
            last = self.live.pop()
            if last is not row:
                self.live[place] = last
                self.cache.move_row(len(self.live), place, last.age)
                for table in (self.token_ids, self.logprobs, self.uniform):
                    table[place] = table[len(self.live)]
