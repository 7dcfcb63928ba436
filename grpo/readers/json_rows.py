"""Stream rows from a JSON array, JSON Lines, or an object that wraps one list of rows.

The standard decoder parses each row. ijson and json-stream give no line numbers, and refuse a trailing comma.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from grpo.errors import InputError
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_deep, too_large
from grpo.readers.tables import count_known

_BETWEEN_VALUES = re.compile(r"[\s,:\ufeff]*")  # files that were joined hold a byte-order mark each
_LIST_OF_ROWS = re.compile(r"\[\s*\{")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`: by default, the last of two equal keys would silently win."""
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' stands twice")
    return result


class JsonReader:
    """A cursor in a file, with at least one whole row's worth of text in memory ahead of it."""

    def __init__(self, file: TextIO, name: str, known: Collection[str]) -> None:
        self.file, self.name, self.text, self.index, self.line = file, name, "", 0, 1
        self.known = known
        self.decode = json.JSONDecoder(object_pairs_hook=unique_keys).raw_decode

    def rows(self) -> Iterator[tuple[str, Any]]:
        if self._peek() == "[":
            yield from self._array()
        elif self._peek() == "{" and self._is_wrapper():
            yield from self._wrapped()
        else:
            while self._peek():
                yield self._location(), self._value()
        if self._peek():
            raise InputError(f"{self._location()}: more text follows the rows. Keep one list, or use JSON Lines.")

    def _array(self) -> Iterator[tuple[str, Any]]:
        self.index += 1
        for number, _ in enumerate(iter(self._peek, "]"), 1):
            yield f"{self._location()} (row {number})", self._value()
        self.index += 1

    def _is_wrapper(self) -> bool:
        """An object that is the whole file and holds a list of objects, other than a prompt's messages."""
        try:
            first, end = self.decode(self.text, self.index)
        except (ValueError, RecursionError) as error:
            return self._ran_past_limit(error)
        lists = [value for value in first.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        lists = [rows for rows in lists if "role" not in rows[0]]
        if not lists or "prompt" in first or self.text[end:].strip():
            return False
        # It may be one row with such a list in a field. The known names decide, or else the file's extension.
        outer, inner = count_known(first, self.known), max(count_known(rows[0], self.known) for rows in lists)
        is_one_row = len(first) > 1 and self.name.lower().endswith((".jsonl", ".ndjson"))
        return inner > outer if inner != outer else not is_one_row

    def _wrapped(self) -> Iterator[tuple[str, Any]]:
        self.index += 1
        key, taken = None, None
        while self._peek() != "}":
            if not _LIST_OF_ROWS.match(self.text, self.index):
                key = self._value()  # or a value that is no list of rows
            elif taken is None:
                taken = key
                yield from self._array()
            else:
                raise InputError(f"{self.name} holds two lists of rows, '{taken}' and '{key}'. Save one to a file.")
        self.index += 1
        if taken is None:
            raise too_large(f"{self.name} line 1")

    def _value(self) -> Any:
        if self.index == len(self.text):
            raise InputError(f"{self._location()}: broken JSON: expected more, and found the end of the file.")
        try:
            value, end = self.decode(self.text, self.index)
        except json.JSONDecodeError as error:
            if self._ran_past_limit(error):
                raise too_large(self._location()) from None
            before = self.text[self.index : error.pos].rstrip()
            self._move(self.index + len(before))
            fields = re.findall(r'"([^"\\]{1,40})"\s*:', before[-2000:])
            after = f", in or after the field '{fields[-1]}'" if fields else ""
            raise InputError(f"{self._location()}: broken JSON{after}: {error.msg.removesuffix(' at')}.") from None
        except RecursionError:
            raise too_deep(self._location()) from None
        except ValueError as error:
            raise InputError(f"{self._location()}: {error}.") from None
        self._move(end)
        return value

    def _ran_past_limit(self, error: Exception) -> bool:
        """Whether decoding failed only because the value is longer than the text in memory."""
        if not isinstance(error, json.JSONDecodeError) or len(self.text) - self.index <= MAX_ROW_CHARACTERS:
            return False
        return error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16

    def _peek(self) -> str:
        """Move to the next value or closing bracket, and return its first character; empty at the end."""
        while True:
            self._move(_BETWEEN_VALUES.match(self.text, self.index).end())  # type: ignore[union-attr]
            if len(self.text) - self.index > MAX_ROW_CHARACTERS or not (more := self.file.read(2 * MAX_ROW_CHARACTERS)):
                return self.text[self.index : self.index + 1]
            self.text, self.index = self.text[self.index :] + more, 0

    def _move(self, index: int) -> None:
        self.line += self.text.count("\n", self.index, index)
        self.index = index

    def _location(self) -> str:
        return f"{self.name} line {self.line}"
