"""Read rows as they are needed, from data that may be too large to hold, or endless.

The cursor counts the rows that have been read. To go on from it, a resume reads the stream again up to there, which is
exact for any stream that gives the same rows each time. A checksum of the last row shows whether it did.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import islice

from grpo.config.parts import Part
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.data.rows import RowMaker, row_hash
from grpo.data.source import Seed
from grpo.data.split import shuffled
from grpo.errors import InputError, StreamError, user_traceback
from grpo.functions import copied
from grpo.readers.made_rows import digest, is_lazy
from grpo.types import Cursor, Example, LocatedRows, Row

SHUFFLED_ROWS = 1000  # a stream is shuffled within blocks of this many rows
MAX_LEFT_OUT = 100_000  # the most consecutive rows that may be unusable


def is_streamed(part: Part, config: Config) -> bool:
    """Return whether a source is read as needed. Without `max_steps` none is, since its rows must be counted."""
    is_asked = is_lazy(part.path) if config.dataset_streaming is None else config.dataset_streaming
    return is_asked and config.max_steps is not None


def read_stream(maker: RowMaker, part: Part, epoch: int, say: Callable[[str], None] = lambda note: None) -> LocatedRows:
    if isinstance(part.path, Iterator):
        raise InputError(
            "A stream must be able to start again, for a resume, and an iterator cannot. Wrap the generator's function "
            "in datasets.IterableDataset.from_generator."
        )
    if hasattr(part.path, "set_epoch"):
        part.path.set_epoch(epoch)
    try:
        yield from maker.read(part, say, streaming=True)
    except InputError:
        raise
    except Exception as error:  # a user's generator, or a download
        raise InputError(f"Reading the stream failed:\n{user_traceback(error.__cause__ or error)}") from None


def read_whole(maker: RowMaker, part: Part, say: Callable[[str], None]) -> LocatedRows:
    """Yield all rows of a source. Refuse a stream that gives other rows on a second pass, if the run has one."""
    config = maker.config
    must_repeat = maker.rules.refuses_changing_rows and config.num_train_epochs > 1
    if not must_repeat or not is_lazy(part.path) or config.dataset_streaming is False:
        yield from maker.read(part, say)
        return
    checksum = 0  # a sum, since the order does not matter
    for location, raw in maker.read(part, say):
        checksum += digest(raw)
        yield location, raw
    if checksum != sum(digest(raw) for _, raw in maker.read(part, lambda note: None)):
        raise InputError(
            f"The stream{f' {part.name}' if part.name else ''} gives other rows when it is read again. Without "
            "max_steps it is read once, so every epoch would see the same rows. Set max_steps to read it anew in each "
            "epoch, or dataset_streaming to false to keep the first rows."
        )


class Stream:
    """A `Source` that holds one block of rows. Only rank 0 reads it."""

    size: int | None = None

    def __init__(self, maker: RowMaker, part: Part, is_held_out: Callable[[Row, Row], bool]) -> None:
        self.maker = maker
        self.part = part
        self.is_held_out = is_held_out
        self._reading: tuple[Seed, int] | None = None  # the seed and the epoch of `_rows`
        self._rows: LocatedRows = iter(())
        self._block: list[tuple[str, Row]] = []
        self._start = 0  # the position of the block's first row
        self._last: Cursor | None = None  # what `take` returned last

    def take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        try:
            if cursor.offset and cursor != self._last:
                cursor = self._checked_place(cursor, seed)
            examples, self._last = self._take(cursor, count, seed)
        except InputError as error:
            raise StreamError(str(error)) from None
        return examples, self._last

    def _take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        examples: list[Example] = []
        offset = cursor.offset
        checksum = cursor.state
        left_out = 0
        while (located := self._row_at(seed, cursor.epoch, offset)) and len(examples) < count:
            location, raw = located
            offset += 1
            checksum = row_hash(raw)
            row = self.maker.usable(location, copied(raw))
            if row and not self.is_held_out(raw, row):
                examples.append(Example(location, row))
                left_out = 0
            else:
                left_out += 1
            if left_out == MAX_LEFT_OUT:
                raise InputError(f"None of {left_out} rows in a row can be used, up to {location}. Filter the stream.")
        if located:
            return examples, Cursor(cursor.epoch, offset, cursor.draws + len(examples), checksum)
        if not examples and not cursor.offset:
            raise InputError(f"The stream has no usable row in its epoch {cursor.epoch + 1}. It must start again.")
        after = Cursor(cursor.epoch + 1, 0, cursor.draws + len(examples))
        return (examples, after) if examples else self._take(after, count, seed)

    def _checked_place(self, cursor: Cursor, seed: Seed) -> Cursor:
        """Return the cursor to go on from, after checking that the row before it is the one that the run read."""
        located = self._row_at(seed, cursor.epoch, cursor.offset - 1)
        if located and row_hash(located[1]) == cursor.state:
            return cursor
        problem = f"The stream's row {cursor.offset} is not the one that the run read."
        if not self.maker.config.ignore_data_skip:
            raise InputError(
                f"{problem} Restore the data, `seed` and shuffle_dataset, or set ignore_data_skip to go on from its "
                "first row."
            )
        Console(sys.stdout).say(f"{problem} As ignore_data_skip asks, the run goes on from its first row.")
        return Cursor(cursor.epoch, 0, cursor.draws)

    def _row_at(self, seed: Seed, epoch: int, position: int) -> tuple[str, Row] | None:
        """Return the row at this position of the epoch's order, or None past its end. Going back reads it all again."""
        if self._reading != (seed, epoch) or position < self._start:
            self._reading = (seed, epoch)
            self._rows = read_stream(self.maker, self.part, epoch)
            self._block = []
            self._start = 0
        while position >= self._start + len(self._block):
            block = list(islice(self._rows, 1 if seed is None else SHUFFLED_ROWS))
            if not block:
                return None
            self._start += len(self._block)
            if seed is not None:
                block = [block[index] for index in shuffled(len(block), *seed, epoch, self._start)]
            self._block = block
        return self._block[position - self._start]
