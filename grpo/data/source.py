"""The order in which training takes its rows. A source is a table's rows, a stream, or a mixture of those."""

from collections.abc import Sequence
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
