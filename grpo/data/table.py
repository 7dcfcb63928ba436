"""The rows that are read at the start, and held in memory."""

import pickle
from array import array
from collections.abc import Callable, Iterable
from typing import Any, Self

import xxhash

from grpo.config.parts import Part, parts_of
from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.faults import RowFaults
from grpo.data.images import images_of
from grpo.data.messages import is_demonstration
from grpo.data.rows import RowMaker, as_json, split_key_hashes
from grpo.data.slices import MAX_SLICES, slice_of
from grpo.errors import InputError
from grpo.functions import copied
from grpo.images.files import ImageFile, Spool, files_in, map_files
from grpo.types import Example, Row

CHARACTERS_PER_TOKEN = 4


class Table:
    """The usable rows of some sources. To save memory they are held as bytes, and prepared again on each access."""

    def __init__(self, maker: RowMaker) -> None:
        self.maker = maker
        self._slice_column = maker.config.slice_column
        self.columns: dict[str, None] = {}
        self.slices: set[str | None] = set()  # it stops growing once there are too many
        self.without_demonstration: str | None = None  # the location of the first row without one
        self.faults = RowFaults(maker.config, maker.prompts)
        self.largest_image: ImageFile | None = None  # the one with the most tokens
        self.key_hashes = array("Q")  # of the split keys, which keep rows on one side of the held-out split
        self.key_rows = array("q")  # the row that each of those keys belongs to
        self.row_hashes = array("Q")
        self.prompt_characters = array("q")
        self._rows: list[bytes | tuple[str, Row]] = []
        self._digest = xxhash.xxh3_128()
        self._spool = Spool()

    @classmethod
    def read(
        cls, data: Any, config: Config, prompts: PromptBuilder, say: Callable[[str], None], split: str | None = None
    ) -> Self:
        """Read all rows of a value of `data`."""
        table = cls(RowMaker(config, prompts))
        for part in parts_of(data, config.dataset_config, split):
            table.add(part, table.maker.read(part, say))
        return table

    def add(self, part: Part, rows: Iterable[tuple[str, Row]]) -> range:
        """Keep the usable ones of a source's rows, and return their indices."""
        first = len(self)
        limit = self.maker.limit
        too_long_before = limit.too_long
        for location, raw in rows:
            stored = self._stored(location, raw)  # first, since `prepare` may edit the row's lists in place
            row = self.maker.usable(location, raw)
            if row:
                self.faults.note(location, row, is_first=len(self) == first)
                self._keep(location, stored, row)
                text = as_json(raw).encode()
                self._digest.update(text)
                self.row_hashes.append(xxhash.xxh3_64_intdigest(text))
        name = part.path if isinstance(part.path, str) else part.name or "the data"
        limit.check_share(name, limit.too_long - too_long_before, len(self) - first)
        if len(self) == first:
            raise InputError(f"No row of {name} can be used: {self.maker.describe_left_out() or 'it is empty'}.")
        return range(first, len(self))

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def _keep(self, location: str, stored: bytes | tuple[str, Row], row: Row) -> None:
        if not row.keys() <= self.columns.keys():
            self.columns.update(dict.fromkeys(row))
        if self._slice_column and len(self.slices) <= MAX_SLICES + 1:
            self.slices.add(slice_of(row, self._slice_column))
        if not is_demonstration(row.get("demonstration")):
            self.without_demonstration = self.without_demonstration or location
        for key_hash in split_key_hashes(row):
            self.key_rows.append(len(self._rows))
            self.key_hashes.append(key_hash)
        image_tokens = self._note_images(row) if self.maker.prompts.has_tower else 0
        self.prompt_characters.append(len(str(row["prompt"])) + CHARACTERS_PER_TOKEN * image_tokens)
        self._rows.append(stored)  # in memory only; nothing is ever unpickled from a file

    def _note_images(self, row: Row) -> int:
        """Add the content of the row's images to the fingerprint, and return the tokens of the prompt's images."""

        def tokens(file: ImageFile) -> int:
            return self.maker.prompts.image_processor.expansion(file).placeholders

        shown = images_of(row)
        taught = files_in(row.get("demonstration")) if self.maker.config.warm_start_steps else ()
        for file in (*shown, *taught):
            self._digest.update(repr(file).encode())
            self.largest_image = max(self.largest_image or file, file, key=tokens)
        return sum(map(tokens, shown))

    def _stored(self, location: str, row: Row) -> bytes | tuple[str, Row]:
        if self.maker.prompts.has_tower and next(files_in(row), None):
            return location, map_files(self._spool.take, row)
        try:
            return pickle.dumps((location, row))
        except (pickle.PicklingError, AttributeError, TypeError):  # the row holds a lambda, a lock or the like
            return location, copied(row)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        stored = self._rows[index]
        location, raw = pickle.loads(stored) if isinstance(stored, bytes) else copied(stored)
        row = self.maker.prepare(location, raw)
        if row is None:
            raise InputError(f"{location}: prepare kept this row once and now leaves it out. It must not be random.")
        return Example(location, dict.fromkeys(self.columns) | row)
