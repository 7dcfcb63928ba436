"""Read rows from CSV and TSV files, and from any table's records. A cell stays text: no type is guessed."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from grpo.errors import InputError
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_large
from grpo.readers.text import read_lines
from grpo.types import LocatedRows

TableRecords = Iterator[tuple[str, list[str]]]  # each record's location and cells
Say = Callable[[str], None]

DELIMITERS = "\t,;|"
HEADER_WITHIN = 20  # the header must be among this many first records


class Expected(NamedTuple):
    """The column names that show which record is the header."""

    known: Collection[str]
    needed: Collection[str]  # the names in `known` that the prompt is made from


def canonical(name: str) -> str:
    """Normalise a column name, so that `Target Lyric`, `target-lyric` and `targetLyric` are equal."""
    return re.sub(r"[\s_-]", "", name.casefold())


def count_known(names: Collection[str], known: Collection[str]) -> int:
    return len({canonical(name) for name in names if len(name) < 100} & {*map(canonical, known)})


def has_known_header(path: Path, encoding: str, known: Collection[str]) -> bool:
    """Return whether a text file is a table. A header below line 1 needs two known names, as one may be plain text."""
    for delimiter in DELIMITERS:
        for index, row in enumerate(_head(path, encoding, delimiter)):
            names_needed = 1 if index == 0 else 2
            if len(row) > 1 and count_known(row, known) >= names_needed:
                return True
    return False


def read_delimited(path: Path, encoding: str, expected: Expected, say: Say) -> LocatedRows:
    """Read a CSV or TSV file."""
    options = _dialect(path, encoding, expected)
    if options["delimiter"] != "\t":
        return table_rows(_records(path, encoding, options), expected, say)
    try:
        for _ in _records(path, encoding, options):
            pass
    except InputError:  # the file is not quoted as a spreadsheet would quote it, so its quotes are text
        options["quoting"] = csv.QUOTE_NONE
    records = _refuse_merged_rows(_records(path, encoding, options), say)
    return table_rows(records, expected, say)


def _dialect(path: Path, encoding: str, expected: Expected) -> dict[str, Any]:
    """Return options for `csv.reader`, with the delimiter that gives a known header, or else the most rows that fit.

    Lyrics are full of commas and semicolons, which mislead a sniffer that does not look at the header.
    """
    ratings = {}
    headers = {}
    for delimiter in DELIMITERS:
        head = _head(path, encoding, delimiter)
        header, *body = head[find_header(head, expected) :] or [[]]
        fits = len(header) > 1 and all(len(row) == len(header) for row in body)
        fitting_rows = len(body) if fits else 0
        ratings[delimiter] = count_known(header, expected.known), fitting_rows, len(header)
        headers[delimiter] = header
    delimiter = max(ratings, key=lambda candidate: ratings[candidate])
    later_names = headers[delimiter][1:]
    if not later_names:
        delimiter = "," if path.suffix.lower() == ".csv" else "\t"
    # A header typed as "a, b, c" shows that the space belongs to the delimiter.
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    return {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}


def _records(path: Path, encoding: str, options: dict[str, Any]) -> TableRecords:
    """Yield the non-empty records, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader((line + "\n" for _, line in read_lines(path, encoding)), **options)
    location = f"{path.name} line 1"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield location, cells
            location = f"{path.name} line {reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(location) from None
        raise InputError(f"{location}: a quote is not closed, or not doubled inside its cell ({error}).") from None


def _head(path: Path, encoding: str, delimiter: str) -> list[list[str]]:
    records = _records(path, encoding, {"delimiter": delimiter})
    return [cells for _, cells in islice(records, HEADER_WITHIN)]


def find_header(head: list[list[str]], expected: Expected) -> int:
    """Return the index of the first record with the most known names, or else of the first with several cells."""
    if not head:
        return 0
    filled = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    ratings = [(count_known(cells, expected.known), len(cells) > 1) for cells in filled]
    best = ratings.index(max(ratings))
    known_names, _ = ratings[best]
    if known_names != 1 or count_known(filled[best], expected.needed):
        return best
    # One optional name, such as `answer`, may be a cell of the data, below the real header.
    above = [index for index in range(best) if len(filled[index]) >= len(filled[best])]
    if len(above) > 1 or (above and _are_names(filled[above[0]])):
        return above[0]
    return best


def _are_names(cells: list[str]) -> bool:
    """Return whether cells look like column names, and not like a title: `My songs`, or `Exported:` and a date."""
    if len(cells) == 1 and " " in cells[0]:
        return False
    return all(any(map(str.isalpha, cell)) and not cell.endswith((":", "：")) for cell in cells)


def _refuse_merged_rows(records: TableRecords, say: Say) -> TableRecords:
    """Raise if quotes may have merged rows. Many programs write TSV unquoted, so a quote there can be plain text."""
    has_said = False
    for location, cells in records:
        lines = [line for line in "\t".join(cells).split("\n") if line]
        if len(lines) > 1 and lines[0].count("\t") == lines[-1].count("\t") == len(cells) - 1:
            if len(cells) > 1:
                raise InputError(
                    f"{location}: a quote opens here and closes on a later line. That may be one cell of "
                    "several lines, or several rows whose quotes are text. Save the file as CSV or JSON Lines."
                )
            if not has_said:  # a spreadsheet saves a single column of stanzas in just this way
                say(f"{location}: the quoted lines are read as one cell. If each is a row, use JSON Lines.")
                has_said = True
        yield location, cells


def table_rows(records: TableRecords, expected: Expected, say: Say, *, pad: bool = False) -> LocatedRows:
    """Find the header, and yield each record below it as a row. With `pad`, a record may lack its last cells."""
    head = list(islice(records, HEADER_WITHIN))
    if not head:
        return
    skipped = find_header([cells for _, cells in head], expected)
    (header_location, header), *body = head[skipped:]
    if skipped:
        say(f"{header_location} is taken as the header, and what stands above it as a title.")
    while not header[-1].strip():
        header.pop()
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise InputError(f"{header_location}: the column '{max(names, key=names.count)}' stands twice. Rename one.")
    for location, cells in chain(body, records):
        if len(cells) < len(names) and not pad:
            fix = "Fill it in, or put quotes around a cell of several lines."
            raise InputError(f"{location}: the row ends before the field '{names[len(cells)]}'. {fix}")
        if any(map(str.strip, cells[len(names) :])):
            fix = "Put quotes around a cell that holds the delimiter."
            raise InputError(
                f"{location}: the row has more cells than the header, after the field '{names[-1]}'. {fix}"
            )
        if cells[: len(names)] != header:  # concatenated files repeat the header
            yield location, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
