"""Turn the rows of a source into rows that can be trained on, and count those that cannot."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import xxhash

from grpo.config.parts import Part
from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of, with_images
from grpo.data.lengths import PromptLimit
from grpo.data.messages import is_demonstration, last_text
from grpo.data.prepare import Preparer, filled, task_columns
from grpo.data.rules import DEFAULT_RULES, DataRules
from grpo.data.task import load_task
from grpo.data.turns import Turns
from grpo.errors import InputError
from grpo.functions import required_columns
from grpo.images.files import files_in
from grpo.readers.made_rows import MadeRows
from grpo.readers.sources import Reader
from grpo.types import LocatedRows, Row


class RowMaker:
    """Reads a source's raw rows, prepares them, and counts in `left_out` those that cannot be used."""

    def __init__(self, config: Config, prompts: PromptBuilder, rules: DataRules = DEFAULT_RULES) -> None:
        self.config = config
        self.prompts = prompts
        self.rules = rules
        self.task = load_task(config.prepare)
        self.limit = PromptLimit(config, prompts)
        self.made_rows: list[MadeRows] = []  # the datasets that were read whole, and make their rows on reading
        self._prepare = Preparer(
            self.task.function,
            config.system_prompt,
            config.dataset_prompt_column,
            config,
            parses_messages=rules.parses_messages,
        )
        asked = {name for spec in config.rewards + config.metrics for name in required_columns(spec)}
        self.rename = task_columns(self.task, config, config.dataset_prompt_column, asked, has_tower=prompts.has_tower)
        self.needed = [source for made, source in self.task.made_from if made in asked]
        self.left_out: Counter[str] = Counter()

    def reader(self, part: Part, say: Callable[[str], None], *, streaming: bool = False) -> Reader:
        columns = self.rename
        encoding = self.config.data_encoding
        of_images = columns.of_images if self.prompts.has_tower else None
        reader = Reader(columns.known, encoding, say, columns.needed, part.config, part.split, streaming, of_images)
        if not self.rules.refuses_misread_files:
            reader = replace(reader, refuse=lambda problem: say(f"Warning: {problem}"))
        if self.rules.refuses_changing_rows and not streaming:
            reader = replace(reader, on_made_rows=self.made_rows.append)
        return reader

    def prepare(self, location: str, raw: Row) -> Row | None:
        row = self._prepare(location, raw)
        return row and with_images(location, row, has_tower=self.prompts.has_tower)

    def read(self, part: Part, say: Callable[[str], None], *, streaming: bool = False) -> LocatedRows:
        """Yield a source's raw rows, with their columns renamed and filled."""
        fills = ({"data_source": part.name} if part.name else {}) | part.fill_columns
        for location, raw in self.reader(part, say, streaming=streaming).rows(part.path):
            location = f"{part.name}: {location}" if part.name else location
            yield location, self.rename(location, filled(raw, fills))

    def usable(self, location: str, raw: Row) -> Row | None:
        """Return the prepared row, or count why it is left out. `prepare` may edit the raw row's lists in place."""
        row = self.prepare(location, raw)
        if row is None:
            self.left_out[self.task.why_left_out(raw)] += 1
        elif not row["prompt"]:
            self.left_out["with an empty prompt"] += 1
        elif not self._fits(location, row):
            self.left_out[self.limit.reason] += 1
        else:
            self._require_columns(location, raw)
            return row
        return None

    def describe_left_out(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())

    def _require_columns(self, location: str, raw: Row) -> None:
        for name in self.needed:
            if name not in raw:
                raise InputError(
                    f"{location}: the rewards or metrics need the column '{name}', and the row has {list(raw)}. "
                    "Add it, use the `columns` setting, or name only rewards and metrics that do without."
                )

    def _fits(self, location: str, row: Row) -> bool:
        """Return whether the prompt is short enough. Raise if the row has a token or an image that cannot be used."""
        demonstration = row.get("demonstration", "") if self.config.warm_start_steps else ""
        try:
            self.prompts.check_tokens(row, demonstration)
            if isinstance(demonstration, list) and is_demonstration(demonstration):
                token_ids, _ = Turns(self.prompts).demonstration(row)
                self.prompts.place_images(token_ids, list(files_in(demonstration)))
            return self.limit.admits(row)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None


def row_hash(raw: Row) -> int:
    return xxhash.xxh3_64_intdigest(as_json(raw).encode())


def split_key_hashes(row: Row) -> list[int]:
    """Hash the keys that keep rows on one side of the held-out split."""
    return [xxhash.xxh3_64_intdigest(str(key).encode()) for key in _split_keys(row)]


def _stable_text(value: Any) -> str:
    """Describe a value that JSON lacks, in the same way in every process."""
    if isinstance(value, set | frozenset) and not all(isinstance(item, int | float) for item in value):
        return str(sorted(map(_stable_text, value)))  # a set's order depends on the process's hash seed
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


_ENCODER = json.JSONEncoder(sort_keys=True, default=_stable_text)


def as_json(row: Row) -> str:
    try:
        return _ENCODER.encode(row)
    except TypeError:  # the row has keys that JSON lacks, such as tuples
        return _stable_text(row)


def has_split_keys(row: Row) -> bool:
    keys = row.get("split_keys")
    return keys is not None and (not isinstance(keys, Collection) or len(keys) > 0)


def _split_keys(row: Row) -> Collection[Any]:
    """Return the row's `split_keys`, or else one key made of its question and its images."""
    keys = row.get("split_keys")
    is_single = isinstance(keys, str) or not isinstance(keys, Collection)
    if keys is not None and keys != "" and is_single:
        return [keys]
    return keys or [last_text(row["prompt"]) + "".join(map(repr, images_of(row)))]
