"""Read, check and split the data of a run, and join its sources."""

import math
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from grpo.config.parts import Part, map_sources, parts_of
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.data.held_out import HeldOut, Overlap, eval_source, leaves_rows, read_held_out, split_table
from grpo.data.rows import RowMaker, row_hash, split_key_hashes
from grpo.data.rules import DEFAULT_RULES, DataRules
from grpo.data.slices import check_slices, slice_of
from grpo.data.source import Mixture, Seed, Source, TableSource
from grpo.data.stream import Stream, is_streamed, read_stream, read_whole
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.files import shipped
from grpo.readers.made_rows import is_lazy
from grpo.runtime.world import World
from grpo.types import Cursor, Example, Row

HEAD_ROWS = 200  # the fewest rows of a stream that are read at the start
HELD_OUT_OF_A_STREAM = 100  # without max_eval_rows
MAX_STREAMED_ROWS_OF_A_STEP = 2**16

HeldOutTest = Callable[[Row, Row], bool]  # takes a stream's row, raw and prepared


@dataclass(frozen=True)
class Data:
    """A run's training rows and held-out rows."""

    table: Table  # holds only a stream's first rows, which stand for the rest in all checks and estimates
    train_indices: list[int]
    source: Source
    held_out: list[Example]
    sets: dict[str, range]  # the named sets among the held-out rows
    fingerprint: str  # a hash of the training rows, which a cursor points into
    held_out_fingerprint: str
    notes: list[str]
    has_images: bool  # in the table or the held-out rows
    max_prompt_length: int  # the setting, or the number that `auto` stands for
    faults: list[str]  # why training on these rows would teach the wrong thing
    evaluates_on_trained_rows: bool
    _postponed: dict[int, Example] = field(default_factory=dict)  # postponed rows, by the draw that first took them

    @property
    def rules(self) -> DataRules:
        return self.table.maker.rules

    def example(self, position: int) -> Example:
        return self.table[self.train_indices[position]]

    def take(self, cursor: Cursor, count: int, seed: Seed, world: World) -> tuple[dict[int, Example], Cursor]:
        """Return the next training examples by draw number, and the cursor after them. All ranks call this."""
        # Postponed rows lie before the cursor. They are all found first, so that a stream is read only once.
        origins = {origin.draws: origin for origin in cursor.postponed.values()}
        for draw in sorted(origins.keys() - self._postponed.keys()):
            found, _ = self._take_in_order(origins[draw], 1, seed, world)
            self._postponed.update(found)
        examples, after = self._take_in_order(replace(cursor, postponed={}), count, seed, world)
        still_postponed = dict(cursor.postponed)
        for draw in examples.keys() & still_postponed.keys():
            origin = still_postponed.pop(draw)
            examples[draw] = self._postponed.pop(origin.draws)
        return examples, replace(after, postponed=still_postponed)

    def _take_in_order(self, cursor: Cursor, count: int, seed: Seed, world: World) -> tuple[dict[int, Example], Cursor]:
        take = partial(self.source.take, cursor, count, seed if self.table.maker.config.shuffle_dataset else None)
        examples, after = take() if self.source.size else world.on_rank0(take)
        for made in self.table.maker.made_rows:
            world.together(partial(made.check_in_training, range(cursor.draws, after.draws)))
        empty_columns = dict.fromkeys(self.table.columns)
        padded = [Example(example.location, empty_columns | example.row) for example in examples]
        return dict(enumerate(padded, start=cursor.draws)), after

    def epochs_at(self, cursor: Cursor) -> float:
        return cursor.epoch + (cursor.offset / self.source.size if self.source.size else 0.0)


def load_data(
    config: Config, prompts: PromptBuilder, world: World, rules: DataRules = DEFAULT_RULES, resumed: str | None = None
) -> Data:
    """Read a run's data. A resumed run, whose data fingerprint is `resumed`, keeps the rows that it began with."""
    notes: list[str] = []
    data = map_sources(partial(_or_shipped_sample, notes.append), config.data)
    # None stands for the split `train`, or for the dataset's only split.
    train_split = None if config.dataset_train_split == "train" else config.dataset_train_split
    parts = parts_of(data, config.dataset_config, train_split)
    is_stream = any(is_streamed(part, config) for part in parts)
    if is_stream:
        _check_step_sizes(config)
    held_out_data = eval_source(config, data)
    table = world.together(lambda: Table(RowMaker(config, prompts, rules)))
    ranges = [_add_rows(table, part, held_out_data is None, world, notes.append) for part in parts]
    if table.maker.left_out:
        notes.append(f"Rows not used: {table.maker.describe_left_out()}.")
    world.together(lambda: _check_table(table))

    if held_out_data is None:
        train, held = world.together(lambda: split_table(table, config))
        held_out = HeldOut()
        held_out.add(table, held, config.max_eval_rows)
        split = _Split(train, _held_out_test(table, set(held)))
    else:
        held_out = world.together(lambda: read_held_out(held_out_data, config, prompts, notes.append, parts, rules))
        split = _without_overlap(Overlap(table, held_out.tables), parts, ranges, resumed, world, notes.append)
    if config.slice_column:
        held_out_slices = {slice_of(example.row, config.slice_column) for example in held_out.examples}
        check_slices(config.slice_column, table.slices | held_out_slices, table.columns)

    sources = [_source(table, part, rows, split) for part, rows in zip(parts, ranges, strict=True)]
    faults = [fault for each in (table, *held_out.tables) for fault in each.faults.found()]
    if config.dataset_test_split and held_out_data is None:
        faults.append(
            f"dataset_test_split is '{config.dataset_test_split}', but the data has no splits. Remove it, and hold "
            "rows out with eval_fraction or eval_data."
        )
    longest_held_out = max((each.maker.limit.longest for each in held_out.tables), default=0)
    return Data(
        table=table,
        train_indices=split.train,
        source=_mixture(parts, sources, notes.append) if parts[0].name else sources[0],
        held_out=held_out.examples,
        sets=held_out.sets,
        fingerprint=_fingerprint(table, parts, split),
        held_out_fingerprint=held_out.fingerprint,
        notes=notes,
        has_images=table.largest_image is not None or held_out.has_images,
        max_prompt_length=table.maker.limit.settle(longest_held_out, is_stream=is_stream),
        faults=faults,
        evaluates_on_trained_rows=split.is_evaluated,
    )


@dataclass(frozen=True)
class _Split:
    """Which rows train: some of the table's, and those of a stream that are not held out."""

    train: list[int]
    is_held_out: HeldOutTest = lambda raw, row: False
    skips_eval_data: bool = False  # a stream skips the rows that `eval_data` has too
    is_evaluated: bool = False  # some training rows are evaluated too


def _fingerprint(table: Table, parts: list[Part], split: _Split) -> str:
    rules = table.maker.rules
    # A cursor means something else in a mixture or a stream, so `kinds` tells those apart. For one table it is empty.
    stream = "...without eval_data" if split.skips_eval_data and rules.fingerprints_skipped_eval_data else "..."
    kinds = "".join((part.name or "") + stream * is_streamed(part, table.maker.config) for part in parts)
    digest = xxhash.xxh3_128_hexdigest(table.fingerprint.encode() + array("q", split.train).tobytes() + kinds.encode())
    return rules.fingerprint_prefix + digest


def _without_overlap(
    overlap: Overlap,
    parts: list[Part],
    ranges: list[range],
    resumed: str | None,
    world: World,
    say: Callable[[str], None],
) -> _Split:
    """Leave out the training rows that `eval_data` has too, unless the run began with them or they are all it has."""
    table = overlap.table
    config = table.maker.config
    shared = world.together(overlap.indices)
    streamed = [rows for part, rows in zip(parts, ranges, strict=True) if is_streamed(part, config)]
    whole = _Split(list(range(len(table))), is_evaluated=bool(shared))
    # A stream's first rows only stand for it in checks and estimates, so they all stay.
    dropped = shared.difference(*streamed)
    reduced = _Split([index for index in whole.train if index not in dropped], overlap.skips, skips_eval_data=True)
    if resumed == _fingerprint(table, parts, whole) != _fingerprint(table, parts, reduced):
        say(
            "Warning: this run began without keeping the rows of eval_data out of training, and goes on with the same "
            f"rows. So its held-out figures {'are' if shared else 'may be'} measured on rows that it has trained on."
        )
        return whole
    if shared and not leaves_rows(overlap, parts, ranges, shared, world):
        say(
            "Warning: every training row is in eval_data too, so the evaluation measures training rows, and says "
            "nothing of new ones. To hold rows out, give other rows as eval_data, or set eval_fraction in its place."
        )
        return whole
    if shared:
        say(
            f"{len(shared)} of the {'first ' if streamed else ''}{len(table)} rows share their prompt or a split key "
            "with a held-out row, and are not trained on."
        )
    return reduced


def _check_step_sizes(config: Config) -> None:
    """Refuse a step that would read from a stream for ever, since no epoch's end may come to cut it short."""
    keys = ["prompts_per_step", "warm_start_rows_per_step"] if config.warm_start_steps else ["prompts_per_step"]
    for key in keys:
        if getattr(config, key) > MAX_STREAMED_ROWS_OF_A_STEP:
            raise InputError(
                f"{key} is {getattr(config, key)}, and a step takes at most {MAX_STREAMED_ROWS_OF_A_STEP:,} rows "
                "where the data has a stream, which may be endless. Lower it."
            )


def _or_shipped_sample(say: Callable[[str], None], source: Any) -> Any:
    """Find the sample that a shipped recipe or a stored run names. `resolve` refuses such a name from the user."""
    if not isinstance(source, str) or Path(source).exists():
        return source
    sample = shipped("grpo_data", source)
    if not sample:
        return source
    say(f"There is no {source} here, so the shipped sample is taken: {sample}")
    return str(sample)


def _add_rows(table: Table, part: Part, may_hold_out: bool, world: World, say: Callable[[str], None]) -> range:
    """Add all rows of a source to the table, or the first rows of a stream."""
    config = table.maker.config
    if not is_streamed(part, config):
        if config.max_steps is None and (config.dataset_streaming or is_lazy(part.path)):
            # This warning is printed at once, and not with the notes, since the stream may have no end.
            console = Console(sys.stdout, silent=world.rank > 0)
            console.warn("Without max_steps, the whole stream is read first, to count its rows.")
        return world.together(lambda: table.add(part, read_whole(table.maker, part, say)))
    count = HEAD_ROWS
    if may_hold_out and config.eval_fraction:
        count = max(count, math.ceil((config.max_eval_rows or HELD_OUT_OF_A_STREAM) / config.eval_fraction))
    head = world.on_rank0(lambda: list(islice(read_stream(table.maker, part, 0, say), count)))
    say(f"{part.name or 'The data'} is a stream. All counts and estimates are of its first {len(head)} rows.")
    return world.together(lambda: table.add(part, head))


def _source(table: Table, part: Part, rows: range, split: _Split) -> Source:
    if is_streamed(part, table.maker.config):
        return Stream(table.maker, part, split.is_held_out)
    indices = split.train[bisect_left(split.train, rows.start) : bisect_left(split.train, rows.stop)]
    if not indices:
        raise InputError(f"eval_fraction holds out every row of {part.name}. Lower it, or give eval_data.")
    return TableSource(table, indices)


def _held_out_test(table: Table, held: set[int]) -> HeldOutTest:
    """Return a test of whether a stream's row, raw and prepared, is a held-out one or shares a split key with one."""
    if not held:
        return lambda raw, row: False
    pairs = list(zip(table.key_rows, table.key_hashes, strict=True))
    keys = {key for row, key in pairs if row in held} - {key for row, key in pairs if row not in held}
    hashes = {table.row_hashes[index] for index in held}
    return lambda raw, row: row_hash(raw) in hashes or not keys.isdisjoint(split_key_hashes(row))


def _mixture(parts: list[Part], sources: list[Source], say: Callable[[str], None]) -> Mixture:
    """Mix the sources. Without weights, an epoch takes each row once, or with a stream all shares are equal."""
    has_sizes = all(source.size for source in sources)
    by_name = {}
    weights = {}
    for part, source in zip(parts, sources, strict=True):
        default_weight = source.size if has_sizes else None
        by_name[str(part.name)] = source
        weights[str(part.name)] = part.weight or default_weight or 1
    mixture = Mixture(by_name, weights)
    shares = [f"{name} {mixture.shares[name]:.1%} ({each.size or 'streamed'} rows)" for name, each in by_name.items()]
    say(f"Mixture: {', '.join(shares)}")
    return mixture


def _check_table(table: Table) -> None:
    """Raise if the rows lack a column that the settings need, or differ when they are read again."""
    config = table.maker.config
    if config.warm_start_steps and table.without_demonstration:
        raise InputError(
            f"{table.without_demonstration} has no 'demonstration' for the warm start: text, or messages that begin "
            "and end with the assistant's. Add that column, or set warm_start_steps to 0."
        )
    if config.has_environment_kinds and "environment" not in table.columns:
        raise InputError("environment_factory is a mapping, so the rows need a column 'environment' with its keys.")
    for made in table.maker.made_rows:
        made.check_at_start()
