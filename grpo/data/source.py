"""The order in which training takes its rows. A source is a table's rows, a stream, or a mixture of those."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Protocol

from grpo.data.split import shuffled
from grpo.data.table import Table
from grpo.types import Cursor, Example

Seed = tuple[int, ...] | None  # None keeps the rows' own order


class Source(Protocol):
    size: int | None  # the rows in an epoch, if that is known

    def take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        """Return the next examples, which are fewer at an epoch's end, and the cursor after them."""


class TableSource:
    """Some rows of a table, in a new order for each epoch."""

    def __init__(self, table: Table, indices: Sequence[int]) -> None:
        self.table = table
        self.indices = indices
        self._order = lru_cache(maxsize=1)(shuffled)
        self.size: int | None = len(indices)

    def take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        size = len(self.indices)
        order = range(size) if seed is None else self._order(size, *seed, cursor.epoch)
        taken = [self.table[self.indices[position]] for position in order[cursor.offset : cursor.offset + count]]
        finished_epochs, offset = divmod(cursor.offset + len(taken), size)
        return taken, Cursor(cursor.epoch + finished_epochs, offset, cursor.draws + len(taken))


class Mixture:
    """A smooth weighted round-robin, so that even one step has nearly the right shares.

    For each row, every source is credited with its share, and the one with the most credit gives the row and pays 1. A
    source that runs out starts again. The mixture's own epoch has as many rows as all sources together.
    """

    def __init__(self, sources: dict[str, Source], weights: dict[str, float]) -> None:
        self.sources = sources
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        sizes = [source.size or 0 for source in sources.values()]
        self.size = sum(sizes) if all(sizes) else None

    def take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        state = cursor.state or {name: {"credit": 0.0, "cursor": {}} for name in self.sources}
        credits = {name: state[name]["credit"] for name in self.sources}
        cursors = {name: Cursor(**state[name]["cursor"]) for name in self.sources}
        examples: list[Example] = []
        if self.size:
            count = min(count, self.size - cursor.offset)
        for _ in range(count):
            credits = {name: credit + self.shares[name] for name, credit in credits.items()}
            name = max(credits, key=credits.__getitem__)
            credits[name] -= 1
            source_seed = seed and (*seed, list(self.sources).index(name))
            taken, cursors[name] = self.sources[name].take(cursors[name], 1, source_seed)
            examples += taken
        offset = cursor.offset + len(examples)
        draws = cursor.draws + len(examples)
        state = {name: {"credit": credits[name], "cursor": asdict(cursors[name])} for name in self.sources}
        if offset == self.size:
            return examples, Cursor(cursor.epoch + 1, 0, draws, state)
        return examples, Cursor(cursor.epoch, offset, draws, state)
