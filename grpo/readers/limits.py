"""The checks and size limits that apply to every row, whatever its source."""

from collections.abc import Mapping
from typing import Any

from grpo.errors import InputError
from grpo.types import Row

MAX_ROW_CHARACTERS = 2**22
MAX_NESTING = 32


def too_large(location: str) -> InputError:
    return InputError(f"{location}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. Is a quote left open?")


def too_deep(location: str) -> InputError:
    return InputError(f"{location}: the row is nested more than {MAX_NESTING} levels deep.")


def checked_row(location: str, row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise InputError(f"{location}: a row must be an object with named fields, not {row!r:.60}.")
    size = sum(_characters(location, field, [field, value], depth=1) for field, value in row.items())
    if size > MAX_ROW_CHARACTERS:
        raise too_large(location)
    return dict(row)


def _characters(location: str, field: str, value: Any, depth: int) -> int:
    """Count the characters in a value. Raise if it is nested too deeply, or holds invalid text."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError:
            raise InputError(f"{location}: the field {field!a} holds half of a surrogate pair, not text.") from None
        return len(value)
    if not isinstance(value, dict | list):
        return 0
    if depth > MAX_NESTING:
        raise too_deep(location)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(_characters(location, field, item, depth + 1) for item in items)
