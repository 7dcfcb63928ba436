"""Read rows from any source of data, each with its location, such as `lyrics.csv line 3`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line, suggest
from grpo.files import read_bytes
from grpo.readers.excel import read_excel
from grpo.readers.image_values import as_read, undecoded
from grpo.readers.json_rows import JsonReader
from grpo.readers.limits import checked_row
from grpo.readers.made_rows import MadeRows, makes_rows
from grpo.readers.tables import Expected, canonical, has_known_header, read_delimited
from grpo.readers.text import detect_encoding, open_text, read_lines
from grpo.types import LocatedRows, Row

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".xlsx")


def _raise(problem: str) -> None:
    raise InputError(problem)


@dataclass(frozen=True)
class Reader:
    """Reads a file, a list of files, a dataset by its name, or rows that Python holds."""

    known: Collection[str] = ()  # the column names to expect. They show which line of a table is its header
    encoding: str | None = None
    say: Callable[[str], None] = lambda note: None
    needed: Collection[str] = ()  # the names in `known` that the prompt is made from
    config: str | None = None  # the configuration of a hub dataset that has several
    split: str | None = None
    streaming: bool = False  # a hub dataset is downloaded as it is read
    image_columns: Collection[str] | None = None  # with None, images are left as the source gives them
    refuse: Callable[[str], None] = _raise  # is told of each fault that leaves a file's rows readable
    on_made_rows: Callable[[MadeRows], None] = lambda rows: None  # gets each dataset that makes its rows on reading

    def rows(self, source: Any) -> LocatedRows:
        if isinstance(source, list | tuple) and all(isinstance(item, str | Path) for item in source):
            yield from self._several_files([Path(name) for name in source])
        elif is_dataset_dict(source):
            prefix = f"{self.split} " if self.split else ""
            yield from self._objects(prefix, choose_split(source, "The data", self.split))
        elif not isinstance(source, str | Path):
            yield from self._objects("", source)
        elif Path(source).is_file():
            yield from self._with_images(self._file(Path(source)), Path(source).parent)
        else:
            yield from self._named_dataset(str(source))

    def _several_files(self, paths: list[Path]) -> LocatedRows:
        names = [path.name for path in paths]
        for path in paths:
            folder = f"{path.parent}/" if names.count(path.name) > 1 else ""  # a location must name one row
            for location, row in self.rows(path):
                yield folder + location, row

    def _named_dataset(self, name: str) -> LocatedRows:
        _refuse_missing_file(name)
        loaded = load_dataset(name, self.config, streaming=self.streaming)
        rows = choose_split(loaded, f"'{name}'", self.split)
        prefix = f"{name} {self.split} " if self.split else f"{name} "
        folder = Path(name) if Path(name).is_dir() else Path()
        return self._objects(prefix, rows, folder, self.streaming)

    def _objects(self, prefix: str, rows: Any, folder: Path = Path(), is_streamed: bool = False) -> LocatedRows:
        """Read rows that Python or `datasets` holds."""
        columns: set[str] = set()
        if self.image_columns is not None:
            rows, columns = undecoded(rows, is_streamed=is_streamed)
        if makes_rows(rows):
            rows = MadeRows(rows, prefix)
            self.on_made_rows(rows)
        return self._with_images(_numbered(prefix, rows), folder, columns)

    def _with_images(self, rows: LocatedRows, folder: Path, more_columns: Collection[str] = ()) -> LocatedRows:
        if not self.image_columns:
            yield from rows
            return
        wanted = {canonical(name) for name in (*self.image_columns, *more_columns)}
        for location, row in rows:
            columns = [name for name in row if canonical(str(name)) in wanted]
            yield location, as_read(location, row, columns, folder.absolute())

    def prompts(self, source: Any, *, keep_empty_lines: bool = False) -> LocatedRows:
        """Read rows as `rows` does, except that a text file that is not a table holds one prompt per line."""
        path = Path(source) if isinstance(source, str | Path) else Path()
        if not path.is_file() or path.suffix.lower() in DATA_SUFFIXES:
            return self.rows(source)
        encoding = self.encoding_of(path)
        if has_known_header(path, encoding, self.known):
            return self.rows(source)
        lines = read_lines(path, encoding)
        return ((location, {"prompt": line}) for location, line in lines if line.strip() or keep_empty_lines)

    def encoding_of(self, path: Path) -> str:
        encoding = self.encoding or detect_encoding(path)
        is_guess = not self.encoding and not encoding.startswith(("utf", "ascii"))
        advice = " That is a guess, as the file is not valid UTF-8. If it is wrong, set data_encoding."
        self.say(f"{path.name} is read as {encoding}.{advice if is_guess else ''}")
        return encoding

    def _file(self, path: Path) -> LocatedRows:
        """Read a file's rows. Its content decides the format where possible, and otherwise its suffix does."""
        start = read_bytes(path, 4)
        if start == b"PAR1":
            yield from _numbered(f"{path.name} ", _read_parquet(path))
        elif start == b"PK\x03\x04":
            yield from read_excel(path, Expected(self.known, self.needed), self.say, self.refuse)
        elif start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise InputError(f"{path} is compressed, or an old or locked Excel file. Unpack it, or save it as .xlsx.")
        else:
            for location, row in self._text_file(path):
                yield location, checked_row(location, row)

    def _text_file(self, path: Path) -> LocatedRows:
        encoding = self.encoding_of(path)
        with open_text(path, encoding) as file:
            start = "".join(file.read(64).removeprefix("\ufeff").split())
            file.seek(0)
            if start.startswith("```"):
                raise InputError(f"{path} starts with a Markdown fence (```). Remove that line and the closing one.")
            if path.suffix.lower() in JSON_SUFFIXES or start.startswith(('{"', "[{")):
                yield from JsonReader(file, path.name, self.known).rows()
            else:
                yield from read_delimited(path, encoding, Expected(self.known, self.needed), self.say)


def is_dataset_dict(source: Any) -> bool:
    parts = source.values() if isinstance(source, Mapping) else ()
    return bool(parts) and all(hasattr(part, "column_names") for part in parts)


def has_splits(source: Any) -> bool:
    return is_dataset_dict(source) or (isinstance(source, str | Path) and not Path(source).is_file())


def load_dataset(name: str, config: str | None, *, streaming: bool = False) -> Any:
    """Load a hub name, a folder in the hub's layout, or a folder that `save_to_disk` wrote."""
    import datasets

    datasets.disable_progress_bars()
    path = Path(name)
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, config, streaming=streaming)
    except Exception as error:  # the hub's client and Arrow share no base class
        if "Config name is missing" in str(error):
            choices = str(error).partition("configs:")[2].partition("\n")[0]
            raise InputError(f"'{name}' has several configurations. Set dataset_config to one of{choices}.") from None
        kind = "a folder of a dataset; for plain files, list them" if path.is_dir() else "a file or a hub name"
        raise InputError(f"Cannot load '{name}' as {kind}. {first_line(error)}") from None


def split_names(source: Any, config: str | None, *, streaming: bool) -> list[str]:
    """Return the splits of a source that `has_splits`."""
    loaded = source if is_dataset_dict(source) else load_dataset(str(source), config, streaming=streaming)
    return [str(split) for split in loaded] if isinstance(loaded, Mapping) else ["train"]


def choose_split(loaded: Any, name: str, split: str | None) -> Iterable[Row]:
    """Return the named split. The default is the one called train, or else the only one."""
    if not isinstance(loaded, Mapping):
        loaded = {"train": loaded}
    if split is None and len(loaded) == 1:
        return next(iter(loaded.values()))
    wanted = split or "train"
    if wanted not in loaded:
        raise InputError(
            f"{name} has the splits {', '.join(loaded)} and none is '{wanted}'. Name one in dataset_train_split or "
            "dataset_test_split."
        )
    return loaded[wanted]


def _numbered(prefix: str, rows: Iterable[Any]) -> LocatedRows:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"The data must be a name, a list of names, or a list of rows, not {rows!r:.60}.")
    for number, row in enumerate(rows, 1):
        location = f"{prefix}row {number}"
        yield location, checked_row(location, row)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024):
            with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
            for row in batch.to_pylist():
                yield row | {field.name: _decoded(row[field.name], field.type) for field in with_json}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _decoded(value: Any, arrow_type: Any) -> Any:
    """Parse the values of Arrow's JSON type, in which `datasets` stores a column whose rows differ in shape."""
    if isinstance(value, str) and str(arrow_type) == "extension<arrow.json>":
        return json.loads(value)
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decoded(item, arrow_type.value_type) for item in value]
    return value


def _refuse_missing_file(name: str) -> None:
    path = Path(name)
    is_file_name = path.suffix.lower() in (*DATA_SUFFIXES, ".txt") or name.startswith((".", "/")) or name.count("/") > 1
    if is_file_name and not path.is_dir():
        neighbours = [str(other) for other in path.parent.glob("*")]
        raise InputError(f"There is no data file '{name}'.{suggest(name, neighbours)}")
