"""Which rows run, and which slots of the cache each one has. No tensor is touched here.

With pages of 4 slots, two rows of the prompt ABCDEF and one of ABG. Each stores its last prompt token itself:

    page     0          1          2          3
    slots    A B C D    E F p q    F r s .    G t . .

    row 0    0 1 2 3 4 5 6 7       ABCDEF pq
    row 1    0 1 2 3 4 8 9 10 11   ABCDEF rs, and room for one more
    row 2    0 1 12 13 14 15       ABG t, and room for two
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from grpo.model.packing import shared_length
from grpo.sampling.pages import PAGE_TOKENS, Pages, pages_for
from grpo.sampling.rows import Row
from grpo.sampling.settings import MAX_ROWS

# Attention gathers one layer's keys for every row, shared or not: at most this many for each slot of the cache.
GATHERED_PER_SLOT = 8


class Scheduler:
    """A row is admitted if `reserve`, a share of every running row's `max_tokens`, still fits.

    If the pages run out all the same, the newest row gives its own back, and is prefilled again later. With
    `keeps_finished`, a finished row holds its pages for its next turn, until another row needs them.
    """

    def __init__(self, rows: Sequence[Row], cache_tokens: int, reserve: float, *, keeps_finished: bool = False) -> None:
        self.keeps_finished, self.finished = keeps_finished, list[Row]()
        self.waiting, self.running, self.reserve = deque(rows), list[Row](), reserve
        self.max_length = max(row.position + row.remaining for row in rows)
        prompts = {row.token_ids for row in rows}
        all_at_once = sum(pages_for(len(ids)) for ids in prompts) + sum(pages_for(row.remaining) for row in rows)
        pages = max(pages_for(self.max_length), min(cache_tokens // PAGE_TOKENS, all_at_once))
        self.pages, self.slots = Pages(pages), pages * PAGE_TOKENS
        self.max_rows = min(len(rows), MAX_ROWS, max(1, GATHERED_PER_SLOT * cache_tokens // self.max_length))
        self._rows_after_last_wave = 0

    def add_later_turns(self, rows: Sequence[Row]) -> None:
        """Each takes over the slots of the finished row that it continues. Those that find theirs go first."""
        finished = defaultdict(list)
        for row in self.finished:
            finished[row.token_ids].append(row)
        for row in rows:
            if earlier := finished[row.token_ids[: row.request.earlier_tokens]]:
                row.take_over(earlier.pop())
        for ended in finished.values():
            for row in ended:
                self._release(row)
        self.finished, self.waiting = [], deque(sorted(rows, key=lambda row: not row.kept_tokens))

    def admit(self) -> dict[Row, int]:
        """The rows that start, or start again, and how many of each one's first tokens are stored already."""
        if not self.waiting or len(self.running) > self._rows_after_last_wave * 3 / 4:
            return {}  # a prefill is a pass of its own, so wait until it is worth it
        admitted = {}
        reserved = sum(self._reserved_pages(row, len(row.slots)) for row in self.running)
        same_prompt = {row.request.prompt_ids: row for row in self.running}
        while self.waiting and len(self.running) < self.max_rows:
            row = self.waiting[0]
            slots = row.slots
            if self.running and not row.kept_tokens:
                donor = same_prompt.get(row.request.prompt_ids, self.running[-1])
                slots = donor.slots[: shared_length(row.token_ids[:-1], donor.token_ids[:-1])]
            if reserved + self._reserved_pages(row, len(slots)) > len(self.pages.free):
                if self._evict_finished() or (not self.running and self._evict_waiting()):
                    continue
                break
            if not row.kept_tokens:
                self.pages.share(slots)
            row.slots = np.concatenate([slots, self.pages.take(pages_for(len(row.token_ids) - len(slots)))])
            reserved += self._reserved_pages(row, len(row.slots))
            self.running.append(self.waiting.popleft())
            same_prompt[row.request.prompt_ids], admitted[row] = row, row.kept_tokens or len(slots)
        self._rows_after_last_wave = len(self.running)
        return admitted

    def make_room(self, tokens: int) -> None:
        """Give each running row the slots for this many more tokens."""

        def missing_pages(row: Row) -> int:
            return pages_for(row.position + tokens - len(row.slots))

        while sum(map(missing_pages, self.running)) > len(self.pages.free):
            if not (self._evict_finished() or self._evict_waiting()):
                self.waiting.appendleft(self._release(self.running.pop()))
        for row in self.running:
            if pages := missing_pages(row):
                row.slots = np.concatenate([row.slots, self.pages.take(pages)])

    def retire(self) -> None:
        for row in self.running:
            if row.has_stopped and self.keeps_finished:
                self.finished.append(row)
            elif row.is_done:
                self._release(row)
        self.running = [row for row in self.running if not row.is_done]

    def _evict_finished(self) -> bool:
        if not self.finished:
            return False
        self._release(self.finished.pop())
        return True

    def _evict_waiting(self) -> bool:
        """Take the earlier turns from the row that would run last. It is then prefilled whole."""
        for row in reversed(self.waiting):
            if row.kept_tokens:
                self._release(row)
                return True
        return False

    def _reserved_pages(self, row: Row, slots_held: int) -> int:
        expected_tokens = min(row.remaining, math.ceil(self.reserve * row.request.max_tokens))
        return pages_for(row.position + expected_tokens - slots_held)

    def _release(self, row: Row) -> Row:
        self.pages.release(row.slots)
        row.slots, row.kept_tokens = np.empty(0, dtype=np.int64), 0
        return row
