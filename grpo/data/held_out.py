"""Choose the rows that a run evaluates on, and find the training rows that overlap them.

The held-out rows are a share of the run's data, or sets of their own in `eval_data`.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from grpo.config.parts import Part, has_named_sets, parts_of
from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.messages import has_prefill, text_of
from grpo.data.rows import RowMaker, has_split_keys, row_hash, split_key_hashes
from grpo.data.rules import DEFAULT_RULES, DataRules
from grpo.data.split import hold_out, shuffled
from grpo.data.stream import MAX_LEFT_OUT, is_streamed, read_stream
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.readers.sources import has_splits, is_dataset_dict, split_names
from grpo.runtime.world import World
from grpo.types import Example, Row

MAX_STREAMED_ROWS = 100_000  # of a held-out set that is a stream, and so may be endless
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
[EMPTY_PROMPT] = split_key_hashes({"prompt": ""})


@dataclass
class HeldOut:
    examples: list[Example] = field(default_factory=list)
    sets: dict[str, range] = field(default_factory=dict)  # where each named set lies among the examples
    has_images: bool = False
    row_hashes: array = field(default_factory=lambda: array("Q"))
    tables: list[Table] = field(default_factory=list)  # all rows of `eval_data`, even those beyond `max_eval_rows`

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.row_hashes.tobytes())

    def add(self, table: Table, indices: Sequence[int], limit: int | None, name: str | None = None) -> None:
        """Add the table's rows at the first `limit` of these indices, as a set of their own if there is a `name`."""
        first = len(self.examples)
        self.has_images |= table.largest_image is not None
        for index in sorted(indices[:limit]):
            example = table[index]
            self.examples.append(replace(example, location=f"{name}: {example.location}") if name else example)
            self.row_hashes.append(table.row_hashes[index])
            if table.largest_image:  # a row may hold only its images' paths
                self.row_hashes.extend(file.digest % 2**64 for file in images_of(example.row))
        if name:
            self.sets[name] = range(first, len(self.examples))


def eval_source(config: Config, data: Any) -> Any:
    """Return the data that holds the held-out rows, or None if they are a share of the training rows."""
    if config.eval_data is not None or not config.dataset_test_split:
        return config.eval_data
    parts = parts_of(data, config.dataset_config, None)
    with_splits = [part for part in parts if has_splits(part.path)]
    if not with_splits:
        return None
    return [dict(part) | {"split": None} for part in with_splits] if parts[0].name else data


def read_held_out(
    data: Any,
    config: Config,
    prompts: PromptBuilder,
    say: Callable[[str], None],
    trained: Sequence[Part] = (),
    rules: DataRules = DEFAULT_RULES,
) -> HeldOut:
    """Read one set, or each of a mapping. A DatasetDict is a mapping too, unless one of its splits is meant.

    `trained` are the sources of the training rows, whose splits are evaluated only if they are asked for by name.
    """
    if not rules.avoids_trained_split:
        trained = ()
    split = config.dataset_test_split
    is_one_split = is_dataset_dict(data) and (split or any(part.path is data for part in trained))
    sets = data if has_named_sets(data) and not is_one_split else {None: data}
    held_out = HeldOut()
    for name, source in sets.items():
        table = Table(RowMaker(config, prompts, rules))
        for given in parts_of(source, config.dataset_config, split):
            part = _with_untrained_split(given, trained, config, say)
            streaming = is_streamed(part, config)
            rows = table.maker.read(part, say, streaming=streaming)
            table.add(part, islice(rows, config.max_eval_rows or MAX_STREAMED_ROWS) if streaming else rows)
            if streaming and not config.max_eval_rows and next(rows, None):
                raise InputError(f"The held-out stream has over {MAX_STREAMED_ROWS} rows. Set max_eval_rows.")
        if table.maker.left_out:
            say(f"Held-out rows{f' of {name}' if name else ''} not used: {table.maker.describe_left_out()}.")
        order = shuffled(len(table), config.seed).tolist()
        held_out.add(table, order, config.max_eval_rows, None if name is None else str(name))
        held_out.tables.append(table)
    return held_out


def _with_untrained_split(part: Part, trained: Sequence[Part], config: Config, say: Callable[[str], None]) -> Part:
    """Choose the split of a held-out source that names none, if by default it would get one that is trained on."""
    if part.split or not has_splits(part.path):
        return part
    used = {other.split or "train" for other in trained if _is_same_dataset(other, part)}
    if not used or ("train" not in used and not is_dataset_dict(part.path)):
        return part
    splits = split_names(part.path, part.config, streaming=is_streamed(part, config))
    if len(splits) == 1:
        return part
    candidates = [split for split in splits if split.lower() in HELD_OUT_SPLITS and split not in used]
    if len(candidates) != 1:
        raise InputError(
            f"data and eval_data name one dataset, which has the splits {', '.join(splits)}. Name the one to evaluate "
            "on in dataset_test_split."
        )
    say(f"data and eval_data name one dataset, so its split '{candidates[0]}' is evaluated.")
    return part.model_copy(update={"split": candidates[0]})


def _is_same_dataset(first: Part, second: Part) -> bool:
    if isinstance(first.path, str | Path) and isinstance(second.path, str | Path):
        return Path(first.path).resolve() == Path(second.path).resolve() and first.config == second.config
    return first.path is second.path


def split_table(table: Table, config: Config) -> tuple[list[int], list[int]]:
    """Return the indices to train on, in order, and those that `eval_fraction` holds out, shuffled."""
    train, held = hold_out(table.key_rows, table.key_hashes, len(table), config.eval_fraction, config.seed)
    is_prompted_by_reset = config.makes_prompts and "split_keys" not in table.columns
    if not held and is_prompted_by_reset and len(set(table.key_hashes)) == 1:
        train, held = hold_out(range(len(table)), table.row_hashes, len(table), config.eval_fraction, config.seed)
    if config.eval_fraction and not held:
        if len(table) < 2:
            cause = "they are too few. Add rows"
        else:
            cause = "too many share their prompt or a split key. Tell them apart with a column `split_keys`"
        raise InputError(
            f"eval_fraction {config.eval_fraction} cannot split {len(table)} rows: {cause}, give eval_data, or set "
            "eval_fraction to 0."
        )
    return train, held


class Overlap:
    """A training row overlaps the held-out rows if it shares a split key with one, or else its whole prompt.

    A prompt that an environment's `reset` completes tells no rows apart, so those rows are compared by their other
    columns. Without any, they never overlap.
    """

    def __init__(self, table: Table, held_out: Sequence[Table]) -> None:
        self.table = table
        self.held_out = held_out
        self._blank_keys: set[int] = set()  # the split keys of prompts that `reset` completes
        if table.maker.config.makes_prompts:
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
