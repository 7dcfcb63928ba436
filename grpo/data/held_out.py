"""Choose the rows that a run evaluates on: a share of its data, or sets of their own."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from grpo.config.parts import Part, has_named_sets, parts_of
from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.rows import RowMaker
from grpo.data.split import hold_out, shuffled
from grpo.data.stream import is_streamed
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.readers.sources import has_splits, is_dataset_dict, split_names
from grpo.types import Example

MAX_STREAMED_ROWS = 100_000  # of a held-out set that is a stream, and so may be endless
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


@dataclass
class HeldOut:
    examples: list[Example] = field(default_factory=list)
    sets: dict[str, range] = field(default_factory=dict)  # where each named set lies among the examples
    has_images: bool = False
    row_hashes: array = field(default_factory=lambda: array("Q"))
    tables: list[Table] = field(default_factory=list)  # of `eval_data`, with the rows beyond `max_eval_rows` too

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.row_hashes.tobytes())

    def add(self, table: Table, indices: Sequence[int], limit: int | None, name: str | None = None) -> None:
        first, self.has_images = len(self.examples), self.has_images or table.largest_image is not None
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
    if not (with_splits := [part for part in parts if has_splits(part.path)]):
        return None
    return [dict(part) | {"split": None} for part in with_splits] if parts[0].name else data


def read_held_out(
    data: Any,
    config: Config,
    prompts: PromptBuilder,
    say: Callable[[str], None],
    trained: Sequence[Part] = (),
    *,
    old_rules: bool = False,
) -> HeldOut:
    """Read one set, or each of a mapping. A DatasetDict is a mapping too, unless one of its splits is meant.

    `trained` are the sources of the training rows, whose splits are evaluated only if they are asked for by name.
    """
    held_out, split = HeldOut(), config.dataset_test_split
    trained = () if old_rules else trained
    is_one_split = is_dataset_dict(data) and (split or any(own.path is data for own in trained))
    for name, source in data.items() if has_named_sets(data) and not is_one_split else [(None, data)]:
        table = Table(RowMaker(config, prompts, old_rules=old_rules))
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
    used = {own.split or "train" for own in trained if _is_same_dataset(own, part)}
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
    is_prompted_by_reset = config.environment_factory is not None and "split_keys" not in table.columns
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
