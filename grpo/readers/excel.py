"""Read rows from an Excel workbook, as the sheet shows them."""

import datetime
import io
import zipfile
from collections import defaultdict
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line
from grpo.files import read_bytes
from grpo.readers.tables import HEADER_WITHIN, Expected, Say, TableRecords, count_known, find_header, table_rows
from grpo.types import LocatedRows


class _Uncomputed(str):
    """The text of a cell whose formula has no stored value, or gave an error such as #DIV/0!."""


def read_excel(path: Path, expected: Expected, say: Say, refuse: Say) -> LocatedRows:
    """Read the sheet that has the expected columns. `refuse` is told of faults that leave the rows readable."""
    book = _load(path, data_only=True)
    with closing(_load(path, read_only=True)) as formulas:
        heads = {
            sheet.title: list(islice(_records(path, sheet, formulas, expected), HEADER_WITHIN))
            for sheet in book.worksheets
        }
        title = _choose_sheet(path, heads, expected)
        if title is None:
            return
        header_index = find_header([cells for _, cells in heads[title]], expected)
        header_location, header = heads[title][header_index]
        header_row = int(header_location.split()[-1])
        _check_merged_columns(path, book[title], header_row, header, refuse)
        rows = table_rows(_records(path, book[title], formulas, expected), expected, say, pad=True)
        yield from _checked_formulas(rows, refuse)


def _choose_sheet(path: Path, heads: dict[str, list[tuple[str, list[str]]]], expected: Expected) -> str | None:
    """Return the title of the sheet whose first records have the most known names, or None if all are empty."""
    scores = {title: max(count_known(row, expected.known) for _, row in head) for title, head in heads.items() if head}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(f"{path} has rows on several sheets ({', '.join(best)}). Save each to its own file.")
    return best[0] if best else None


def _load(path: Path, **options: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"Reading {path} needs the `excel` extra: pip install openpyxl. Or save it as CSV.") from None
    try:
        content = io.BytesIO(read_bytes(path))  # given a path, openpyxl would check the suffix
        return openpyxl.load_workbook(content, **options)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an Excel workbook: {first_line(error)}") from None


def _records(path: Path, sheet: Any, formulas: Any, expected: Expected) -> TableRecords:
    written = formulas[sheet.title]
    written.reset_dimensions()  # some writers record a wrong size, which would cut rows off
    merged = _merged_below(sheet, expected)
    for number, row in enumerate(written.iter_rows(), 1):
        cells = [_cell_text(sheet.cell(number, column), own.data_type == "f") for column, own in enumerate(row, 1)]
        if any(text.strip() or isinstance(text, _Uncomputed) for text in cells):
            for column, first_row in merged[number].items():
                cells += [""] * (column - len(cells))
                cells[column - 1] = _cell_text(sheet.cell(first_row, column), is_formula=False)
            yield f"{path.name} row {number}", cells


def _merged_below(sheet: Any, expected: Expected) -> dict[int, dict[int, int]]:
    """Map a row and a column to the row above that holds their value, where a cell is merged over several rows."""
    merged = defaultdict[int, dict[int, int]](dict)
    for cells in sheet.merged_cells:
        if count_known([str(sheet.cell(cells.min_row, cells.min_col).value)], expected.known):
            continue  # a header of two rows
        for row in range(cells.min_row + 1, cells.max_row + 1):
            merged[row][cells.min_col] = cells.min_row
    return merged


def _check_merged_columns(path: Path, sheet: Any, header_row: int, header: list[str], refuse: Say) -> None:
    """Refuse a cell below the header that reaches into another named column, as the heading of a section does."""
    for cells in sorted(sheet.merged_cells, key=lambda cells: cells.min_row):
        covered = [name.strip() for name in header[cells.min_col : cells.max_col] if name.strip()]
        if covered and cells.min_row > header_row and sheet.cell(cells.min_row, cells.min_col).value is not None:
            refuse(
                f"{path.name} row {cells.min_row}: the merged cell {cells} reaches into the column '{covered[0]}', "
                "which would be empty. Unmerge it and fill in each column, or delete the row if it is a heading."
            )
            return


def _cell_text(cell: Any, is_formula: bool) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    is_missing = value is None and cell.data_type != "str"  # None of the type "str" is a stored empty string
    if is_formula and (cell.data_type == "e" or is_missing):
        return _Uncomputed(value or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")


def _checked_formulas(rows: LocatedRows, refuse: Say) -> LocatedRows:
    """Refuse a formula without a computed value. That holds for every column, since a reward may read any."""
    refused = set()
    for location, row in rows:
        uncomputed = [name for name, text in row.items() if isinstance(text, _Uncomputed)]
        for name in uncomputed:
            row[name] = str(row[name])
            if name not in refused:
                refuse(
                    f"{location}: the formula in the column '{name}' has {row[name] or 'no stored value'}. Open the "
                    "file in a spreadsheet program, mend any error or delete the column, and save it."
                )
                refused.add(name)
        yield location, row
