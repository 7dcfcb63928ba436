"""Rows from CSV, TSV and Excel files. Every cell stays the text that was written: no type is guessed."""

import csv
import datetime
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line
from grpo.readers.columns import canonical
from grpo.readers.text import MAX_ROW_CHARACTERS, open_text, too_large

Record = tuple[str, list[str]]  # a location and its cells

DELIMITERS = "\t,;|"
HEADER_WITHIN = 20  # records from the top


def read_delimited(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    def rating(delimiter: str) -> tuple[int, bool, int]:
        head = _head(path, delimiter)
        header, *body = [cells for _, cells in head[_find_header(head, known) :]] or [[]]
        return _matches(header, known), len(header) > 1 and all(len(c) == len(header) for c in body), len(header)

    delimiter = max(DELIMITERS, key=rating)
    if rating(delimiter)[2] <= 1:
        delimiter = "," if path.suffix.lower() == ".csv" else "\t"
    head = _head(path, delimiter)
    names = head[_find_header(head, known)][1] if head else []
    # A header typed as "a, b, c" shows that the space belongs to the delimiter.
    options: dict[str, Any] = {"skipinitialspace": len(names) > 1 and all(name[:1] == " " for name in names[1:])}
    if delimiter == "\t":
        try:
            sum(1 for _ in _records(path, delimiter, **options))
        except InputError:  # not quoted as a spreadsheet would, so its quotes are text
            options["quoting"] = csv.QUOTE_NONE
    return _rows(_records(path, delimiter, **options), known)


def has_header(path: Path, known: Collection[str]) -> bool:
    """Whether a text file is a table with a known column, and not a list of lines."""
    heads = (enumerate(_head(path, delimiter)) for delimiter in DELIMITERS)
    # Below the first line, one known word among others could be a line of a song.
    return any(len(cells) > 1 and _matches(cells, known) > bool(index) for head in heads for index, (_, cells) in head)


def read_excel(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    try:
        import openpyxl
        from openpyxl.utils.escape import unescape
    except ImportError:
        raise InputError(f"Reading {path} needs the `excel` extra: pip install openpyxl. Or save it as CSV.") from None

    def records(sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = [unescape(_cell_text(value)).replace("\r\n", "\n") for value in values]
            if any(map(str.strip, cells)):
                yield f"{path.name} row {number}", cells

    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not an Excel workbook: {first_line(error)}") from None
        with closing(book):
            heads = {sheet.title: list(islice(records(sheet), HEADER_WITHIN)) for sheet in book.worksheets}
            scores = {title: max(_matches(cells, known) for _, cells in head) for title, head in heads.items() if head}
            best = [title for title, score in scores.items() if score == max(scores.values())]
            if len(best) > 1:
                raise InputError(f"{path} has rows on several sheets ({', '.join(best)}). Save each to its own file.")
            for title in best:
                yield from _rows(records(book[title]), known, pad=True)


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)


def _records(path: Path, delimiter: str, strict: bool = True, **options: Any) -> Iterator[Record]:
    """The records that are not empty, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    location, size = f"{path.name} line 1", 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_large(location)
            yield line.removeprefix("\ufeff")

    with open_text(path) as file:
        reader = csv.reader(lines(), delimiter=delimiter, strict=strict, **options)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield location, cells
                location, size = f"{path.name} line {reader.line_num + 1}", 0
        except csv.Error as error:
            raise InputError(f"{location}: a quote is not closed, or not doubled inside its cell ({error}).") from None


def _head(path: Path, delimiter: str) -> list[Record]:
    return list(islice(_records(path, delimiter, strict=False), HEADER_WITHIN))


def _matches(cells: list[str], known: Collection[str]) -> int:
    return len({canonical(cell) for cell in cells if len(cell) < 100} & {*map(canonical, known)})


def _find_header(head: list[Record], known: Collection[str]) -> int:
    """The first record with the most known names; without any, the first that is more than a title."""
    ratings = [(_matches(cells, known), sum(bool(cell.strip()) for cell in cells) > 1) for _, cells in head]
    return ratings.index(max(ratings)) if ratings else 0


def _rows(
    records: Iterable[Record], known: Collection[str], *, pad: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    records = iter(records)
    if not (head := list(islice(records, HEADER_WITHIN))):
        return
    (header_location, header), *body = head[_find_header(head, known) :]
    while not header[-1].strip():
        header.pop()
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise InputError(f"{header_location}: the column '{max(names, key=names.count)}' stands twice. Rename one.")
    for location, cells in chain(body, records):
        if len(cells) < len(names) and not pad:
            raise InputError(
                f"{location}: the row ends before the field '{names[len(cells)]}'. "
                "Fill it in, or put quotes around a cell of several lines."
            )
        if any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{location}: the row has more cells than the header, after the field '{names[-1]}'. "
                "Put quotes around a cell that holds the delimiter."
            )
        if cells[: len(names)] != header:  # files that were joined repeat it
            yield location, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
