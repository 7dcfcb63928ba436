"""Tell which training rows are also among the rows of `eval_data`."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import islice

import numpy as np

from grpo.config.parts import Part
from grpo.data.images import images_of
from grpo.data.messages import has_prefill, text_of
from grpo.data.rows import RowMaker, has_split_keys, row_hash, split_key_hashes
from grpo.data.stream import MAX_LEFT_OUT, is_streamed, read_stream
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.runtime.world import World
from grpo.types import Row

[EMPTY_PROMPT] = split_key_hashes({"prompt": ""})


class Overlap:
    """A training row overlaps the held-out rows if it shares a split key with one, or else its whole prompt.

    A prompt that an environment's `reset` completes tells no rows apart, so those rows are compared by their other
    columns. Without any, they never overlap.
    """

    def __init__(self, table: Table, held_out: Sequence[Table]) -> None:
        self.table = table
        self.held_out = held_out
        self._blank_keys: set[int] = set()  # the split keys of prompts that `reset` completes
        if table.maker.config.environment_factory is not None:
            self._blank_keys = {EMPTY_PROMPT}
            if "split_keys" not in table.columns and len(set(table.key_hashes)) == 1:
                self._blank_keys.add(table.key_hashes[0])
        self._keys = {key for each in held_out for key in each.key_hashes}

    def holds(self, row: Row) -> bool:
        """Return whether a prepared row overlaps."""
        shared = self._keys.intersection(split_key_hashes(row))
        if shared - self._blank_keys:  # a row without split keys is keyed by only its last message, so compare them all
            return has_split_keys(row) or _whole_prompt(row) in self._prompts
        return bool(shared) and _content(row).keys() != {"prompt"} and self.holds_whole(row)

    def skips(self, raw: Row, row: Row) -> bool:
        """Return whether a stream's row overlaps, and if so count it among the rows that are not used."""
        overlaps = self.holds(row)
        if overlaps:
            self.table.maker.left_out["that share their prompt or a split key with a held-out row"] += 1
        return overlaps

    def holds_whole(self, row: Row) -> bool:
        """Return whether a held-out row equals this prepared row in every column."""
        return row_hash(_content(row)) in self._contents

    def indices(self) -> set[int]:
        """Return the indices of the table's rows that overlap."""
        rows = np.asarray(self.table.key_rows)
        keys = np.asarray(self.table.key_hashes)
        candidates = set(rows[np.isin(keys, np.fromiter(self._keys, np.uint64))].tolist())
        return {index for index in candidates if self.holds(self.table[index].row)}

    @cached_property
    def _prompts(self) -> set[int]:
        return {_whole_prompt(table[index].row) for table in self.held_out for index in range(len(table))}

    @cached_property
    def _contents(self) -> set[int]:
        return {row_hash(_content(table[index].row)) for table in self.held_out for index in range(len(table))}


def leaves_rows(overlap: Overlap, parts: list[Part], ranges: list[range], shared: set[int], world: World) -> bool:
    """Return whether each source has rows beside the `shared` ones, or False if the held-out rows repeat all sources.

    Raise in any other case that leaves a source nothing to train on. `ranges` are the sources' rows in the table.
    """
    table = overlap.table
    emptied = [
        part
        for part, rows in zip(parts, ranges, strict=True)
        if shared.issuperset(rows) and not world.on_rank0(partial(_streams_other_rows, overlap, part))
    ]
    if not emptied:
        return True
    if len(emptied) == len(parts) and all(overlap.holds_whole(table[index].row) for index in shared):
        return False
    raise InputError(
        f"Every row of {emptied[0].name or 'the data'} shares its prompt or a split key with a held-out row, so none "
        "is left to train on. Give other rows as eval_data, or set eval_fraction in its place. If the rows differ in "
        "something other than the prompt, tell them apart with a column `split_keys`."
    )


def _streams_other_rows(overlap: Overlap, part: Part) -> bool:
    """Return whether a stream goes on past the held-out rows that it begins with."""
    maker = overlap.table.maker
    if not is_streamed(part, maker.config):
        return False
    maker = RowMaker(maker.config, maker.prompts, maker.rules)  # a new one, so that the run's counts stay as they are
    rows = (maker.usable(location, raw) for location, raw in islice(read_stream(maker, part, 0), MAX_LEFT_OUT))
    return any(row and not overlap.holds(row) for row in rows)


def _whole_prompt(row: Row) -> int:
    """Hash the texts of a prompt's messages, without any prefill, and its images."""
    prompt = row["prompt"]
    asked = prompt[:-1] if has_prefill(prompt) else prompt
    texts = [asked] if isinstance(asked, str) else list(map(text_of, asked))
    return row_hash({"texts": texts, "images": list(map(repr, images_of(row)))})


def _content(row: Row) -> Row:
    """Return a row without the columns that it owes to its table or its mixture."""
    return {name: value for name, value in row.items() if value is not None and name != "data_source"}
