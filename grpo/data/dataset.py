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
from grpo.data.held_out import HeldOut, eval_source, read_held_out, split_table
from grpo.data.images import unseen_image
from grpo.data.mixture import Mixture
from grpo.data.rows import RowMaker, row_hash, split_key_hashes
from grpo.data.slices import check_slices, slice_of
from grpo.data.source import Seed, Source, TableSource
from grpo.data.stream import Stream, is_lazy, is_streamed, read_stream
from grpo.data.table import Table
from grpo.distributed.world import World
from grpo.errors import InputError
from grpo.files import shipped
from grpo.readers.image_values import MEDIA_COLUMNS
from grpo.types import Cursor, Example, Row

HEAD_ROWS, HELD_OUT_OF_A_STREAM = 200, 100


@dataclass(frozen=True)
class Data:
    table: Table  # of a stream, it has only the first rows, which stand for the rest in all checks and estimates
    train_indices: list[int]
    source: Source
    held_out: list[Example]
    sets: dict[str, range]  # the named sets among the held-out rows
    fingerprint: str  # a hash of the training rows, which a cursor points into
    held_out_fingerprint: str
    notes: list[str]
    has_images: bool  # in the table or the held-out rows
    _postponed: dict[int, Example] = field(default_factory=dict)  # those found so far, by their own draw number

    def example(self, position: int) -> Example:
        return self.table[self.train_indices[position]]

    def take(self, cursor: Cursor, count: int, seed: Seed, world: World) -> tuple[dict[int, Example], Cursor]:
        """Return the next training examples by draw number, and the cursor after them. All ranks call this."""
        # Postponed rows lie before the cursor. They are all found first, so that a stream is read only once.
        origins = {origin.draws: origin for origin in cursor.postponed.values()}
        for draw in sorted(origins.keys() - self._postponed.keys()):
            self._postponed.update(self._take_in_order(origins[draw], 1, seed, world)[0])
        examples, after = self._take_in_order(replace(cursor, postponed={}), count, seed, world)
        later = dict(cursor.postponed)
        examples |= {draw: self._postponed.pop(later.pop(draw).draws) for draw in examples.keys() & later.keys()}
        return examples, replace(after, postponed=later)

    def _take_in_order(self, cursor: Cursor, count: int, seed: Seed, world: World) -> tuple[dict[int, Example], Cursor]:
        take = partial(self.source.take, cursor, count, seed if self.table.maker.config.shuffle_dataset else None)
        examples, after = take() if self.source.size else world.on_rank0(take)
        columns = dict.fromkeys(self.table.columns)
        return dict(enumerate((Example(each.location, columns | each.row) for each in examples), cursor.draws)), after

    def epochs_at(self, cursor: Cursor) -> float:
        return cursor.epoch + (cursor.offset / self.source.size if self.source.size else 0.0)


def load_data(config: Config, prompts: PromptBuilder, world: World) -> Data:
    notes = list[str]()
    data = map_sources(partial(_or_shipped_sample, notes.append), config.data)
    train_split = None if config.dataset_train_split == "train" else config.dataset_train_split  # or the only one
    parts = parts_of(data, config.dataset_config, train_split)
    held_out_data = eval_source(config, data, notes.append)
    table = world.together(lambda: Table(RowMaker(config, prompts)))
    ranges = [_add_rows(table, part, held_out_data is None, world, notes.append) for part in parts]
    if table.maker.left_out:
        notes.append(f"Rows not used: {table.maker.describe_left_out()}.")
    notes += world.together(lambda: _checked(table, prompts, config))

    if held_out_data is None:
        (train, held), held_out = world.together(lambda: split_table(table, config)), HeldOut()
        held_out.add(table, held, config.max_eval_rows)
    else:
        train, held = list(range(len(table))), []
        held_out = world.together(lambda: read_held_out(held_out_data, config, prompts, notes.append))
    if column := config.slice_column:
        check_slices(column, table.slices | {slice_of(each.row, column) for each in held_out.examples}, table.columns)
    sources = [_source(table, part, rows, train, held) for part, rows in zip(parts, ranges, strict=True)]
    source = _mixture(parts, sources, notes.append) if parts[0].name else sources[0]
    # A cursor means something else in a mixture or a stream. For one table, this adds nothing to the hash.
    kinds = "".join(f"{part.name or ''}{'' if own.size else '...'}" for part, own in zip(parts, sources, strict=True))
    fingerprint = xxhash.xxh3_128_hexdigest(table.fingerprint.encode() + array("q", train).tobytes() + kinds.encode())
    has_images = table.largest_image is not None or held_out.has_images
    return Data(
        table, train, source, held_out.examples, held_out.sets, fingerprint, held_out.fingerprint, notes, has_images
    )


def _or_shipped_sample(say: Callable[[str], None], source: Any) -> Any:
    if isinstance(source, str) and not Path(source).exists() and (sample := shipped("grpo_data", source)):
        say(f"There is no {source} here, so the shipped sample is taken: {sample}")
        return str(sample)
    return source


def _add_rows(table: Table, part: Part, may_hold_out: bool, world: World, say: Callable[[str], None]) -> range:
    """Add all rows of a source to the table, or the first rows of a stream."""
    config = table.maker.config
    if not is_streamed(part, config):
        if config.max_steps is None and (config.dataset_streaming or is_lazy(part.path)):
            # Said at once, since the stream may have no end.
            console = Console(sys.stdout, silent=world.rank > 0)
            console.warn("Without max_steps, the whole stream is read first, to count its rows.")
        return world.together(lambda: table.add(part, table.maker.read(part, say)))
    count = HEAD_ROWS
    if may_hold_out and config.eval_fraction:
        count = max(count, math.ceil((config.max_eval_rows or HELD_OUT_OF_A_STREAM) / config.eval_fraction))
    head = world.on_rank0(lambda: list(islice(read_stream(table.maker, part, 0, say), count)))
    say(f"{part.name or 'The data'} is a stream. All counts and estimates are of its first {len(head)} rows.")
    return world.together(lambda: table.add(part, head))


def _source(table: Table, part: Part, rows: range, train: list[int], held: list[int]) -> Source:
    if is_streamed(part, table.maker.config):
        return Stream(table.maker, part, _held_out_test(table, set(held)))
    if not (indices := train[bisect_left(train, rows.start) : bisect_left(train, rows.stop)]):
        raise InputError(f"eval_fraction holds out every row of {part.name}. Lower it, or give eval_data.")
    return TableSource(table, indices)


def _held_out_test(table: Table, held: set[int]) -> Callable[[Row, Row], bool]:
    """Return a test of whether a stream's row, raw and prepared, is a held-out one or shares a split key with one."""
    pairs = list(zip(table.key_rows, table.key_hashes, strict=True))
    keys = {key for row, key in pairs if row in held} - {key for row, key in pairs if row not in held}
    hashes = {table.row_hashes[index] for index in held}
    return lambda raw, row: bool(held) and (row_hash(raw) in hashes or not keys.isdisjoint(split_key_hashes(row)))


def _mixture(parts: list[Part], sources: list[Source], say: Callable[[str], None]) -> Mixture:
    """Without weights, an epoch takes each row once. Where there is a stream, the sources then have equal shares."""
    by_name = {str(part.name): own for part, own in zip(parts, sources, strict=True)}
    has_sizes = all(own.size for own in sources)
    weights = [part.weight or (has_sizes and own.size) or 1 for part, own in zip(parts, sources, strict=True)]
    mixture = Mixture(by_name, dict(zip(by_name, weights, strict=True)))
    shares = (f"{name} {mixture.shares[name]:.1%} ({own.size or 'streamed'} rows)" for name, own in by_name.items())
    say(f"Mixture: {', '.join(shares)}")
    return mixture


def _checked(table: Table, prompts: PromptBuilder, config: Config) -> list[str]:
    """Raise if the rows lack a column that the settings need. Return warnings about their prompts."""
    if config.warm_start_steps and table.without_demonstration:
        raise InputError(
            f"{table.without_demonstration} has no 'demonstration' for the warm start: text, or messages that begin "
            "and end with the assistant's. Add that column, or set warm_start_steps to 0."
        )
    if config.has_environment_kinds and "environment" not in table.columns:
        raise InputError("environment_factory is a mapping, so the rows need a column 'environment' with its keys.")
    warnings = []
    if table.with_whole_answer:
        warnings.append(
            f"Warning: {table.with_whole_answer} ends in an assistant's turn that looks like a whole answer, and the "
            "model will go on from it. If it is the answer, move it to another column, such as `demonstration`."
        )
    column = next((name for name in MEDIA_COLUMNS if name in table.columns), None)
    if column and not prompts.has_tower:
        warnings.append(f"Warning: the model gets the prompt's text alone. Only rewards see the column '{column}'.")
    if prompts.has_tower and (unseen := unseen_image(table[0].row)):
        warnings.append(f"Warning: {table[0].location}: {unseen}")
    if tags := prompts.hidden_tags(table[0].row):
        warnings.append(
            f"Warning: this model has {', '.join(tags)} as special tokens, so rewards will not see them. To keep them, "
            "set skip_special_tokens to false."
        )
    return warnings
