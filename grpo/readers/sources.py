"""Any source of data to rows, each with its location, such as `lyrics.csv line 3`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line, suggest
from grpo.readers.json_rows import read_json
from grpo.readers.tables import has_header, read_delimited, read_excel
from grpo.readers.text import MAX_NESTING, MAX_ROW_CHARACTERS, open_text, too_deep, too_large

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".xlsx")


def shipped(package: str, name: str) -> Path | None:
    """The file of that name in an installed package of configs or data."""
    path = Path(str(resources.files(package))) / name
    return path if Path(name).name == name and path.is_file() else None


def read_rows(source: Any, known: Collection[str] = ()) -> Rows:
    """`known` are the column names to expect. They show which line of a table is its header."""
    if isinstance(source, list | tuple) and all(isinstance(item, str | Path) for item in source):
        names = [Path(name).name for name in source]
        for path in map(Path, source):
            folder = f"{path.parent}/" if names.count(path.name) > 1 else ""  # a location must name one row
            yield from ((folder + location, row) for location, row in read_rows(path, known))
    elif not isinstance(source, str | Path):
        yield from _numbered("", source)
    elif Path(source).is_file():
        yield from _read_file(Path(source), known)
    else:
        yield from _numbered(f"{source} ", _load_dataset(str(source)))


def read_prompts(source: Any, known: Collection[str] = (), *, keep_empty_lines: bool = False) -> Rows:
    """As `read_rows`, but a text file that is no table holds one prompt a line."""
    path = Path(source) if isinstance(source, str | Path) else Path()
    if not path.is_file() or path.suffix.lower() in set(SUFFIXES) - {".txt"} or has_header(path, known):
        yield from read_rows(source, known)
        return
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path.name} line {number}")
            if line.strip() or keep_empty_lines:
                yield f"{path.name} line {number}", {"prompt": line.removesuffix("\n")}


def _read_file(path: Path, known: Collection[str]) -> Rows:
    """A file's content decides its format, where it can."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if head.startswith(b"PAR1"):
        return _numbered(f"{path.name} ", _read_parquet(path))
    if head.startswith(b"PK\x03\x04"):
        return read_excel(path, known)
    if head.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(
            f"{path} is compressed, or an old or locked Excel file. Unpack it, or save it as .xlsx or CSV."
        )
    start = head.translate(None, b"\x00\xff\xfe\xef\xbb\xbf \t\r\n")
    if start.startswith(b"```"):
        raise InputError(f"{path} starts with a Markdown fence (```). Remove that line and the closing one.")
    if path.suffix.lower() in JSON_SUFFIXES or start.startswith((b'{"', b"[{")):
        return read_json(path)
    return read_delimited(path, known)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _numbered(prefix: str, rows: Iterable[Any]) -> Rows:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"The data must be a name, a list of names, or a list of rows, not {rows!r:.60}.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"{prefix}row {number} must have named fields, and is {row!r:.60}.")
        location, row = f"{prefix}row {number}", dict(row)
        if _characters(location, row) > MAX_ROW_CHARACTERS:
            raise too_large(location, fix="Shorten it, or drop the long column.")
        yield location, row


def _characters(location: str, value: Any, depth: int = 1) -> int:
    """The length of all the text in a value."""
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 0
    if depth > MAX_NESTING:
        raise too_deep(location)
    return sum(
        _characters(location, item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)
    )


def _load_dataset(name: str) -> Iterable[Row]:
    path = Path(name)
    if not path.is_dir() and (path.suffix.lower() in SUFFIXES or name.startswith((".", "/")) or name.count("/") > 1):
        nearby = (str(own) for own in path.parent.glob("*"))
        raise InputError(f"There is no data file '{name}'.{suggest(name, nearby)}")
    import datasets

    datasets.disable_progress_bars()
    try:
        loaded = datasets.load_from_disk(name) if path.is_dir() else datasets.load_dataset(name)
    except Exception as error:  # the hub's client and Arrow share no base class
        kind = "a folder saved by `datasets`; for plain files, list them" if path.is_dir() else "a file or a hub name"
        raise InputError(f"Cannot load '{name}' as {kind}. {first_line(error)}") from None
    if not isinstance(loaded, dict):
        return loaded
    if "train" not in loaded and len(loaded) > 1:
        raise InputError(f"'{name}' has the splits {', '.join(loaded)} and none is 'train'. Save one on its own.")
    return loaded["train" if "train" in loaded else next(iter(loaded))]
