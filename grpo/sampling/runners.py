"""Two ways to run a token step. A CPU saves arithmetic, and a GPU saves calls from the host."""

from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import torch

from grpo.model.attention import KEYS_MULTIPLE, round_up
from grpo.model.language_model import LanguageModel
from grpo.sampling.cache import PagedCache, Tiles
from grpo.sampling.draw import draw_tokens
from grpo.sampling.graphs import Graphs
from grpo.sampling.rows import Row
from grpo.sampling.scheduler import Scheduler
from grpo.types import SamplingParams

Draws = tuple[list[list[int]], list[list[float]]]  # each row's tokens, and their log-probs

ROWS_PER_TILE = 8
LEAST_SHARING = 3  # rows are joined if that divides the keys to read by this much
FEWEST_ROWS, SHORTEST_TABLE = 8, 256


class Runner(Protocol):
    tokens_per_sync: int

    def decode(self, rows: Sequence[Row], count: int) -> Draws:
        """Draw `count` tokens for each row, which has the slots for them."""


class SharingRunner:
    """Rows with the same history run once until they part, and rows of one prompt read its keys together."""

    tokens_per_sync = 1

    def __init__(self, model: LanguageModel, cache: PagedCache, params: SamplingParams) -> None:
        self.model, self.cache, self.params = model, cache, params

    def decode(self, rows: Sequence[Row], count: int) -> Draws:
        distinct = list({row.token_ids: row for row in rows}.values())
        numbers = {row.token_ids: number for number, row in enumerate(distinct)}
        sources = torch.tensor([numbers[row.token_ids] for row in rows])
        token_ids, positions = torch.tensor([(row.token_ids[-1], row.position) for row in distinct]).unbind(1)
        table = torch.from_numpy(_slot_table(distinct, int(positions.max()) + 1))

        def tiles_for(window: int | None) -> list[Tiles]:
            return _shared_tiles(self.cache.row_tiles(table, positions, window), distinct)

        logits = self.model.next_logits(token_ids, positions, self.cache.attention(tiles_for))
        self.cache.commit(torch.tensor([row.slots[row.position] for row in rows]), sources)
        uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows]))
        tokens, logprobs = draw_tokens(logits[sources], uniform, self.params)
        return tokens[:, None].tolist(), logprobs[:, None].tolist()


def _shared_tiles(row_tiles: Tiles, rows: Sequence[Row]) -> list[Tiles]:
    """Join a few rows of one prompt into one tile, where that saves more in reading than it wastes in arithmetic."""
    tiles, start = [], 0
    for _, members in groupby(rows, key=lambda row: row.first_prompt_ids):
        end = start + len(list(members))
        for slots, visible in zip(*(part[start:end].split(ROWS_PER_TILE) for part in row_tiles), strict=True):
            length = int(visible.sum(-1).max())
            slots, visible = slots[:, :length], visible[:, :, :length]
            joined, columns = slots.unique(return_inverse=True)
            if len(joined) * LEAST_SHARING > slots.numel():
                tiles.append(Tiles(slots.contiguous(), visible))
                continue
            joined_visible = torch.zeros(len(slots), len(joined), dtype=torch.bool).scatter_(1, columns, True)
            tiles.append(Tiles(joined[None], joined_visible[None]))
        start = end
    return tiles


class FixedShapeRunner:
    """Steps read and write fixed buffers and never the host, so they can be compiled, captured and run ahead.

    The rows and the table's length are rounded up to powers of two, which leaves a few shapes.
    """

    tokens_per_sync = 8

    def __init__(
        self, model: LanguageModel, cache: PagedCache, params: SamplingParams, scheduler: Scheduler, *, graphs: bool
    ) -> None:
        self.model, self.cache, self.params = model, cache, params
        self.max_length = round_up(scheduler.max_length, KEYS_MULTIPLE)
        self.graphs = Graphs() if graphs else None
        rows, columns = cache.max_rows, self.tokens_per_sync
        with model.device:
            self.table = torch.zeros(rows, self.max_length, dtype=torch.long)
            self.state = torch.zeros(3, rows, dtype=torch.long)  # the last token, its position, and the next column
            self.new_slots, self.tokens = torch.zeros(2, rows, columns, dtype=torch.long)
            self.uniform = torch.zeros(rows, columns, dtype=torch.float64)
            self.logprobs = torch.zeros(rows, columns)
            self.row_numbers = torch.arange(rows)

    def decode(self, rows: Sequence[Row], count: int) -> Draws:
        size = min(_power_of_two(len(rows), FEWEST_ROWS), self.cache.max_rows)
        length = min(_power_of_two(max(row.position for row in rows) + count, SHORTEST_TABLE), self.max_length)
        self._upload(rows, size, length, count)
        for _ in range(count):
            if self.graphs:
                self.graphs.run(self._step, size, length)
            else:
                self._step(size, length)
        return self.tokens[: len(rows), :count].tolist(), self.logprobs[: len(rows), :count].tolist()

    def _upload(self, rows: Sequence[Row], size: int, length: int, count: int) -> None:
        """Filler rows repeat the first row, so they compute nothing that a real row does not. They store nothing."""
        padded = [*rows, *[rows[0]] * (size - len(rows))]
        new_slots = np.stack([row.slots[row.position : row.position + count] for row in padded])
        new_slots[len(rows) :] = self.cache.unused_slot
        for buffer, values in (
            (self.table[:size, :length], _slot_table(padded, length)),
            (self.state[:, :size], np.array([(row.token_ids[-1], row.position, 0) for row in padded]).T),
            (self.new_slots[:size, :count], new_slots),
            (self.uniform[:size, :count], np.stack([row.uniform(count) for row in padded])),
        ):
            buffer.copy_(torch.from_numpy(values))

    def _step(self, size: int, length: int) -> None:
        token_ids, positions, columns = self.state[:, :size]
        rows, table = self.row_numbers[:size], self.table[:size, :length]
        attention = self.cache.attention(lambda window: [self.cache.row_tiles(table, positions, window)])
        logits = self.model.next_logits(token_ids, positions, attention)
        self.cache.commit(self.new_slots[rows, columns], rows)
        tokens, logprobs = draw_tokens(logits, self.uniform[rows, columns], self.params)
        self.tokens[rows, columns], self.logprobs[rows, columns] = tokens, logprobs
        token_ids.copy_(tokens)
        self.state[1:, :size].add_(1)


def _slot_table(rows: Sequence[Row], length: int) -> np.ndarray:
    table = np.zeros((len(rows), length), dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row.slots)] = row.slots[:length]
    return table


def _power_of_two(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())
