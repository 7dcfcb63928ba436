"""Decide which sequences run, and which slots of the KV cache each one has. No tensor is touched here.

With pages of 4 slots, two sequences of the prompt ABCDEF and one of ABG. None shares its last prompt token:

    page         0          1          2          3
    slots        A B C D    E F p q    F r s .    G t . .

    sequence 0   0 1 2 3 4 5 6 7       ABCDEF pq
    sequence 1   0 1 2 3 4 8 9 10 11   ABCDEF rs, and room for one more
    sequence 2   0 1 12 13 14 15       ABG t, and room for two
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain

import numpy as np

from grpo.model.packed.packing import shared_length
from grpo.sampling.builtin.sequence import NO_ROW, SequenceState
from grpo.sampling.builtin.settings import MAX_SEQUENCES

# Tiles gather one layer's keys for every sequence, shared or not: at most this many per slot of the KV cache.
GATHERED_PER_SLOT = 8

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return max(0, -(-tokens // PAGE_TOKENS))


def _room(sequence: SequenceState) -> int:
    return sequence.remaining + sequence.request.later_tokens


class Pages:
    """The page allocator, with a reference count for each page. A page is free once no sequence holds a slot in it.

    A slot holds one token, and page p is the PAGE_TOKENS slots from p * PAGE_TOKENS.
    """

    def __init__(self, count: int) -> None:
        self.holders = np.zeros(count, dtype=np.int64)
        self.free = list(reversed(range(count)))  # the lowest go first, so pages that are taken together are adjacent

    def take(self, count: int) -> np.ndarray:
        """Allocate `count` free pages, and return their slots."""
        pages = np.array([self.free.pop() for _ in range(count)], dtype=np.int64)
        self.holders[pages] = 1
        return (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()

    def share(self, slots: np.ndarray) -> None:
        self.holders[np.unique(slots // PAGE_TOKENS)] += 1

    def release(self, slots: np.ndarray) -> None:
        pages = np.unique(slots // PAGE_TOKENS)
        self.holders[pages] -= 1
        self.free += pages[self.holders[pages] == 0].tolist()
        self.free.sort(reverse=True)


class Scheduler:
    """Continuous batching: a sequence is admitted if there is room for the share `reserve` of each `max_tokens`.

    If the pages still run out, the newest sequence is preempted: it frees its pages, and is prefilled again later. With
    `keeps_finished`, a finished sequence keeps its pages for its next turn, unless it is evicted to make room.

    With `has_states`, a sequence also holds one of `max_sequences` rows of recurrent states, for as long as its pages.
    """

    def __init__(
        self,
        sequences: Sequence[SequenceState],
        cache_tokens: int,
        reserve: float,
        *,
        max_sequences: int = MAX_SEQUENCES,
        keeps_finished: bool = False,
        has_states: bool = False,
        gathers_keys: bool = False,
    ) -> None:
        self.reserve = reserve
        self.keeps_finished = keeps_finished
        self.has_states = has_states
        self.waiting = deque(sequences)
        self.running: list[SequenceState] = []
        self.finished: list[SequenceState] = []
        self.idle: list[SequenceState] = []  # finished ones that an agent may still come back to, the oldest first
        self.max_length = max(sequence.position + _room(sequence) for sequence in sequences)
        self.most_at_once = len(sequences)
        prompts = {sequence.request.prompt_key for sequence in sequences}
        prompt_pages = sum(pages_for(len(ids)) for ids in prompts)
        own_pages = sum(pages_for(len(sequence.sampled) + _room(sequence)) for sequence in sequences)
        all_at_once = prompt_pages + own_pages
        pages = max(pages_for(self.max_length), min(cache_tokens // PAGE_TOKENS, all_at_once))
        self.pages = Pages(pages)
        self._may_take_all_room = set(sequences) if pages >= all_at_once else set()
        self.slots = pages * PAGE_TOKENS
        most_gathered = max(1, GATHERED_PER_SLOT * cache_tokens // self.max_length) if gathers_keys else MAX_SEQUENCES
        self.max_sequences = min(len(sequences), max_sequences, most_gathered)
        self.free_rows = list(reversed(range(self.max_sequences)))
        self._running_after_admission = 0

    def can_take(self, sequences: Sequence[SequenceState]) -> bool:
        """Return whether later turns stay within the number and the length that the cache was sized for."""
        longest = max(sequence.position + sequence.remaining for sequence in sequences)
        return longest <= self.max_length and len(sequences) <= self.most_at_once

    def add_later_turns(self, sequences: Sequence[SequenceState]) -> None:
        """Queue sequences, each in the slots of the finished one that it continues. Those still cached go first."""
        finished = defaultdict(list)
        for sequence in self.idle + self.finished:
            finished[sequence.sharing_key].append(sequence)
        for sequence in sequences:
            earlier = finished.get(sequence.sharing_key[: sequence.request.earlier_tokens])
            if earlier:
                sequence.take_over(earlier.pop())
        self._may_take_all_room = set()
        self.idle = []
        self.finished = []
        for sequence in chain.from_iterable(finished.values()):
            if sequence.request.later_tokens:
                self.idle.append(sequence)
            else:
                self._release(sequence)
        self.waiting = deque(sorted(sequences, key=lambda sequence: not sequence.kept_tokens))

    def admit(self) -> dict[SequenceState, int]:
        """Start waiting or preempted sequences. Return each one with the length of its prefix that is cached."""
        if not self.waiting or len(self.running) > self._running_after_admission * 3 / 4:
            return {}  # a prefill is an extra forward pass, so wait until it is worth it
        admitted = {}
        reserved = sum(self._reserved_pages(sequence, len(sequence.slots)) for sequence in self.running)
        same_prompt = {sequence.request.prompt_key: sequence for sequence in self.running}
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            slots = sequence.slots
            if self.running and not sequence.kept_tokens:
                donor = same_prompt.get(sequence.request.prompt_key, self.running[-1])
                slots = donor.slots[: shared_length(sequence.sharing_key[:-1], donor.sharing_key[:-1])]
            needs_row = self.has_states and sequence.state_row == NO_ROW
            lacks_pages = reserved + self._reserved_pages(sequence, len(slots)) > len(self.pages.free)
            if lacks_pages or (needs_row and not self.free_rows):
                if self._evict_finished() or (not self.running and self._evict_waiting()):
                    continue
                break
            if needs_row:
                sequence.state_row = self.free_rows.pop()
            self._give_slots(sequence, slots)
            reserved += self._reserved_pages(sequence, len(sequence.slots))
            self.running.append(self.waiting.popleft())
            same_prompt[sequence.request.prompt_key] = sequence
            admitted[sequence] = sequence.kept_tokens or len(slots)
        self._running_after_admission = len(self.running)
        return admitted

    def make_room(self, tokens: int) -> None:
        """Give each running sequence the slots for this many more tokens, evicting and then preempting if needed."""

        def missing_pages(sequence: SequenceState) -> int:
            return pages_for(sequence.position + tokens - len(sequence.slots))

        while sum(map(missing_pages, self.running)) > len(self.pages.free):
            if not (self._evict_finished() or self._evict_waiting()):
                newest = self.running.pop()
                self._release(newest)
                self.waiting.appendleft(newest)
        for sequence in self.running:
            pages = missing_pages(sequence)
            if pages:
                sequence.add_slots(self.pages.take(pages))

    def retire(self) -> None:
        for sequence in self.running:
            may_go_on = sequence.has_stopped or sequence.request.later_tokens  # an agent goes on after a cut, too
            if sequence.is_done and may_go_on and self.keeps_finished:
                self.finished.append(sequence)
            elif sequence.is_done:
                self._release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.is_done]

    def _give_slots(self, sequence: SequenceState, prefix: np.ndarray) -> None:
        """Give an admitted sequence the slots of its cached prefix, and new pages for its other tokens."""
        if not sequence.kept_tokens:
            self.pages.share(prefix)
            sequence.add_slots(prefix)
        # With a whole reserve, all pages are taken now. They are then adjacent, which a CPU's attention wants.
        room = _room(sequence) if sequence in self._may_take_all_room else sequence.remaining
        tokens = sequence.position + (room if self.reserve >= 1 else 1)
        sequence.add_slots(self.pages.take(pages_for(tokens - len(prefix))))

    def _evict_finished(self) -> bool:
        if not self.idle and not self.finished:
            return False
        self._release(self.idle.pop(0) if self.idle else self.finished.pop())
        return True

    def _evict_waiting(self) -> bool:
        """Evict the earlier turns of the waiting sequence that would run last. It is then prefilled in full."""
        for sequence in reversed(self.waiting):
            if sequence.kept_tokens:
                self._release(sequence)
                return True
        return False

    def _reserved_pages(self, sequence: SequenceState, slots_held: int) -> int:
        expected_tokens = min(sequence.remaining, math.ceil(self.reserve * sequence.request.max_tokens))
        return pages_for(sequence.position + expected_tokens - slots_held)

    def _release(self, sequence: SequenceState) -> None:
        self.pages.release(sequence.slots)
        if sequence.state_row != NO_ROW:
            self.free_rows.append(sequence.state_row)
        sequence.leave_cache()
