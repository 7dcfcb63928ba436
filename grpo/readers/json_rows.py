"""Read rows from a JSON array, from JSON Lines, or from an object that wraps one list of rows.

The standard decoder parses one row at a time, so that each has its line number, and a comma may follow the last.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, TextIO

from grpo.errors import InputError
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_deep, too_large
from grpo.readers.tables import count_known
from grpo.types import LocatedRows, Row

_BETWEEN_VALUES = re.compile(r"[\s,:\ufeff]*")  # concatenated files hold a byte-order mark each


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and raise on a duplicate key. Without this `object_pairs_hook`, the last one silently wins."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{repeated}' stands twice")
    return result


class JsonReader:
    """Reads a file line by line, until a value spans lines. `known` holds the column names to expect."""

    def __init__(self, file: TextIO, name: str, known: Collection[str]) -> None:
        self.file = file
        self.name = name
        self.known = known
        self.text = ""  # the part of the file that is being parsed
        self.index = 0  # the position in `text`
        self.line = 1  # the line of the file at that position
        self.decode = json.JSONDecoder(object_pairs_hook=unique_keys).raw_decode

    def rows(self) -> LocatedRows:
        first = self._peek()
        wrapped = self._wrapped_rows() if first == "{" else []
        if first == "[":
            yield from self._array()
        elif wrapped:
            yield from wrapped
        else:
            self._rewind()
            while self._peek():
                yield self._location(), self._value()
        if self._peek():
            raise InputError(f"{self._location()}: more text follows the rows. Keep one list, or use JSON Lines.")

    def _array(self) -> LocatedRows:
        self.index += 1
        number = 0
        while self._peek() != "]":
            number += 1
            yield f"{self._location()} (row {number})", self._value()
        self.index += 1

    def _wrapped_rows(self) -> list[tuple[str, Row]]:
        """If the file is one object that holds a list of rows, and is no row itself, return those rows."""
        keys = []
        lists = []
        self.index += 1
        try:
            while self._peek() != "}":
                keys.append(str(self._value()))
                if self._peek() != "[":
                    self._value()
                    continue
                rows = list(self._array())
                if rows and isinstance(rows[0][1], dict) and "role" not in rows[0][1]:
                    lists.append((keys[-1], rows))
        except InputError:  # reading the object as a row gives the better message
            return []
        self.index += 1
        if not lists or "prompt" in keys or self._peek():
            return []
        # The object may be one row with such a list in a field. The known names decide, or else the file's extension.
        known_outside = count_known(keys, self.known)
        known_inside = max(count_known(rows[0][1], self.known) for _, rows in lists)
        looks_like_a_row = len(keys) > 1 and self.name.lower().endswith((".jsonl", ".ndjson"))
        if known_inside < known_outside or (known_inside == known_outside and looks_like_a_row):
            return []
        (key, rows), *others = lists
        if others:
            raise InputError(f"{self.name} holds two lists of rows, '{key}' and '{others[0][0]}'. Save one to a file.")
        return rows

    def _value(self) -> Any:
        if not self._peek():
            raise InputError(f"{self._location()}: broken JSON: expected more, and found the end of the file.")
        try:
            value, end = self.decode(self.text, self.index)
        except json.JSONDecodeError as error:
            rest = self.file.read()
            if not rest:
                raise self._syntax_error(error) from None
            self.text += rest  # the value may go on in the next lines
            return self._value()
        except RecursionError:
            raise too_deep(self._location()) from None
        except ValueError as error:
            raise InputError(f"{self._location()}: {error}.") from None
        self._move(end)
        return value

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        """Describe broken JSON by its line and by the last field before the fault."""
        if error.msg.startswith("Unterminated") and len(self.text) - error.pos > MAX_ROW_CHARACTERS:
            return too_large(self._location())
        before = self.text[self.index : error.pos].rstrip()
        self._move(self.index + len(before))
        fields = re.findall(r'"([^"\\]{1,40})"\s*:', before[-2000:])
        after = f", in or after the field '{fields[-1]}'" if fields else ""
        return InputError(f"{self._location()}: broken JSON{after}: {error.msg.removesuffix(' at')}.")

    def _peek(self) -> str:
        """Move to the next value or closing bracket, and return its first character, or "" at the end."""
        while True:
            self._move(_BETWEEN_VALUES.match(self.text, self.index).end())  # type: ignore[union-attr]
            if self.index < len(self.text):
                return self.text[self.index]
            line = self.file.readline()
            if not line:
                return ""
            self.text = line
            self.index = 0

    def _rewind(self) -> None:
        self.file.seek(0)
        self.text = ""
        self.index = 0
        self.line = 1

    def _move(self, index: int) -> None:
        self.line += self.text.count("\n", self.index, index)
        self.index = index

    def _location(self) -> str:
        return f"{self.name} line {self.line}"
