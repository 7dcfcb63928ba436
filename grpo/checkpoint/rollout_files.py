"""A folder of Parquet files that grows step by step, and that other programs can read at any moment.

    rollouts/
        steps-from-00000001.parquet      steps 1 to 12
        steps-from-00000013.parquet      steps 13 to 15, so far

Small steps share a file, since readers are slow on many thousands of files. A file is never edited: a new one replaces
it. All files have one schema, which pandas and `datasets` need, so a new column makes the earlier files get it too.
"""

import re
import shutil
from contextlib import suppress
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from grpo.errors import InputError
from grpo.files import UNFINISHED, sync, writing

# Names in the run folder.
TRAINING = "rollouts"
HELD_OUT = "eval_rollouts"
TOKENIZER = "rollout_tokenizer.json"  # so that the token ids can be decoded before there is a checkpoint

SIGNATURE = {b"written_by": b"grpo"}
READ_ERRORS = (pa.ArrowException, OSError, UnicodeError)
FULL_FILE_BYTES = 2**20  # before compression. Until a file has this size, each step writes it again
FULL_TABLE_BYTES = 2**23  # in memory, where each rollout has its own copy of a prompt or a large column


class DamagedRollouts(InputError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]} is damaged, or was not written by this trainer. Move it away, and try again: the run then "
            "goes on without the rollouts in it."
        )


class RolloutFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._schema: pa.Schema | None = None  # of all files, once this object has written one

    def by_first_step(self) -> dict[int, Path]:
        found = (re.fullmatch(r"steps-from-(\d+)\.parquet", path.name) for path in self.path.glob("*.parquet"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in found if match))

    def steps(self) -> set[int]:
        """Return the steps that the readable files hold."""
        steps: set[int] = set()
        for path in filter(is_rollout_file, self.by_first_step().values()):
            with suppress(DamagedRollouts):
                steps.update(_read(path, ["step"])["step"].unique().to_pylist())
        return steps

    def append(self, table: pa.Table) -> None:
        """Add the rollouts of one or more steps, which follow those that are stored."""
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
            paths = list(self.by_first_step().values())
            if self._schema is None or _widened(self._schema, table.schema) != self._schema:
                self._schema = self._give_one_schema(paths, table.schema)
            path = self.path / f"steps-from-{table['step'][0].as_py():08}.parquet"
            table = _cast(table, self._schema)
            if paths and _uncompressed_bytes(paths[-1]) < FULL_FILE_BYTES:
                earlier = _read(paths[-1])
                if earlier.nbytes < FULL_TABLE_BYTES:
                    path = paths[-1]
                    table = pa.concat_tables([earlier, table])
            self._replace(path, table)

    def cut_after(self, step: int) -> None:
        """Remove the rollouts of later steps. The newest go first, so that a crash leaves no gap."""
        for first_step, path in reversed(self.by_first_step().items()):
            if not is_rollout_file(path):
                raise DamagedRollouts(path)
            if first_step > step:
                path.unlink()
                continue
            table = _read(path)
            if table["step"][-1].as_py() > step:
                self._replace(path, table.filter(pc.field("step") <= step))
            return

    def copy_to(self, folder: Path, last_step: int) -> None:
        for first_step, path in self.by_first_step().items():
            if first_step <= last_step:
                folder.mkdir(exist_ok=True)
                draft = _draft_beside(folder)
                shutil.copyfile(path, draft)
                draft.replace(folder / path.name)

    def _give_one_schema(self, paths: list[Path], new: pa.Schema) -> pa.Schema:
        schemas = {path: pq.read_schema(path) for path in paths if is_rollout_file(path)}
        schema = reduce(_widened, [*schemas.values(), new])
        for path in schemas:
            if schemas[path] != schema:
                with suppress(DamagedRollouts):  # no reader can use a damaged file, so it need not stop the run
                    self._replace(path, _cast(_read(path), schema))
        return schema

    def _replace(self, path: Path, table: pa.Table) -> None:
        write_rollouts(table, path, _draft_beside(self.path))


def write_rollouts(table: pa.Table, path: Path, draft: Path) -> None:
    """Write one file. Dictionary encoding stores a prompt or a large column once, however many rollouts share it."""
    table = table.combine_chunks().replace_schema_metadata(SIGNATURE)
    leaves = [leaf for field in table.schema for leaf in _leaves(field.name, field.type) if "logprobs." not in leaf]
    options = {"use_dictionary": leaves, "dictionary_pagesize_limit": 2**28, "write_statistics": ["step", "group"]}
    with draft.open("wb") as file:
        pq.write_table(table, file, compression="zstd", **options)
    sync(draft)
    draft.replace(path)


def is_rollout_file(path: Path) -> bool:
    try:
        return SIGNATURE.items() <= (pq.read_schema(path).metadata or {}).items()
    except READ_ERRORS:
        return False


def is_intact(path: Path) -> bool:
    """Read the whole file, and return whether that worked."""
    try:
        _read(path).validate(full=True)
    except (DamagedRollouts, *READ_ERRORS):
        return False
    return True


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of both: a float for two kinds of number, and otherwise text."""
    if first == pa.null():
        return second
    if second in (first, pa.null()):
        return first
    return pa.float64() if {first, second} == {pa.int64(), pa.float64()} else pa.string()


def _widened(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    types = {field.name: field.type for field in schema}
    for field in other:
        types[field.name] = common_type(types.get(field.name, field.type), field.type)
    return pa.schema(types)


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    arrays = [columns.get(field.name, pa.nulls(len(table))).cast(field.type, safe=False) for field in schema]
    return pa.table(arrays, schema=schema)


def _leaves(name: str, kind: pa.DataType) -> list[str]:
    """Return Parquet's names for the columns that a nested field is stored as."""
    if pa.types.is_list(kind):
        return _leaves(f"{name}.list.element", kind.value_type)
    if pa.types.is_struct(kind):
        return [leaf for field in kind for leaf in _leaves(f"{name}.{field.name}", field.type)]
    return [name]


def _read(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns, use_threads=False).replace_schema_metadata()
    except READ_ERRORS:
        raise DamagedRollouts(path) from None


def _uncompressed_bytes(path: Path) -> int:
    metadata = pq.read_metadata(path)
    return sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))


def _draft_beside(folder: Path) -> Path:
    """Return a path for a draft: outside the folder, where no reader looks, and on the disk that the folder is on."""
    return folder.resolve().with_name(UNFINISHED + folder.name)
