"""Stream rows from a JSON array, JSON Lines, or an object that wraps one list of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from grpo.errors import InputError
from grpo.readers.text import MAX_NESTING, MAX_ROW_CHARACTERS, open_text, too_deep, too_large

_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined hold a byte-order mark each
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TooLarge(Exception):
    """The value at the cursor does not end within a row's limit."""


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`: by default, the last of two equal keys would silently win."""
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' stands twice")
    return result


class Scanner:
    """A cursor in a file, with at least one whole row's worth of text in memory ahead of it."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line, self.is_all_read = "", 0, 1, False
        self.has_surrogates = False  # whether the last value was written with any
        self._decode = json.JSONDecoder(object_pairs_hook=unique_keys).raw_decode

    @property
    def location(self) -> str:
        return f"{self.name} line {self.line}"

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            self._move(_BLANK.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.is_all_read or len(self.text) - self.at > MAX_ROW_CHARACTERS:
                return self.text[self.at : self.at + 1]
            more = self.file.read(2 * MAX_ROW_CHARACTERS)
            self.text, self.at, self.is_all_read = self.text[self.at :] + more, 0, not more

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def expect(self, character: str) -> None:
        if not self.skip(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise InputError(f"{self.location}: broken JSON: expected '{character}' and found {found}.")

    def value(self) -> Any:
        self.peek()
        try:
            value, end = self._decode(self.text, self.at)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
            if ran_out and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                raise TooLarge from None
            fields = re.findall(r'"([^"\\]{1,40})"\s*:', self.text[max(self.at, error.pos - 2000) : error.pos])
            after = f", in or after the field '{fields[-1]}'" if fields else ""
            self._move(self.at + len(self.text[self.at : error.pos].rstrip()))
            found = self.text[error.pos : error.pos + 20].partition("\n")[0]
            problem = f"{error.msg.removesuffix(' at')}, at {found!r}"
            raise InputError(f"{self.location}: broken JSON{after}: {problem}.") from None
        except RecursionError:
            raise too_deep(self.location) from None
        except ValueError as error:
            raise InputError(f"{self.location}: {error}.") from None
        if end - self.at > MAX_ROW_CHARACTERS:
            raise TooLarge
        source = self.text[self.at : end]
        if source.count("[") + source.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise too_deep(self.location)
        self.has_surrogates = bool(_SURROGATE.search(source))
        self._move(end)
        return value

    def row(self, number: int | None = None) -> tuple[str, dict[str, Any]]:
        self.peek()
        location = self.location if number is None else f"{self.location} (row {number})"
        row = self.value()
        if not isinstance(row, dict):
            raise InputError(f"{location}: a row must be a JSON object with named fields, not {row!r:.60}.")
        for field, value in row.items() if self.has_surrogates else ():
            if re.search("[\ud800-\udfff]", json.dumps([field, value], ensure_ascii=False)):
                raise InputError(
                    f"{location}: the field {field!a} holds half of a surrogate pair, which is no character."
                )
        return location, row

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to


def read_json(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path) as file:
        scanner = Scanner(file, path.name)
        try:
            if scanner.peek() == "[":
                yield from _array(scanner)
            elif scanner.peek() == "{" and _is_wrapper(scanner):
                yield from _wrapped(scanner)
            else:
                while scanner.peek():
                    yield scanner.row()
                    scanner.skip(",")
        except TooLarge:
            raise too_large(scanner.location) from None
        if scanner.peek():
            raise InputError(
                f"{scanner.location}: more text follows the list of rows. Keep one list, or use JSON Lines."
            )


def _array(scanner: Scanner) -> Iterator[tuple[str, dict[str, Any]]]:
    scanner.expect("[")
    number = 0
    while not scanner.skip("]"):
        yield scanner.row(number := number + 1)
        if scanner.peek() != "]":
            scanner.expect(",")


def _is_wrapper(scanner: Scanner) -> bool:
    """An object that is the whole file and holds a list of objects, other than a prompt's messages."""
    start = scanner.at, scanner.line
    try:
        first = scanner.value()
    except TooLarge:
        return True
    is_alone = not scanner.text[scanner.at :].strip()
    scanner.at, scanner.line = start
    lists = [value for value in first.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return is_alone and "prompt" not in first and any("role" not in rows[0] for rows in lists)


def _wrapped(scanner: Scanner) -> Iterator[tuple[str, dict[str, Any]]]:
    scanner.expect("{")
    start, taken = scanner.location, None
    while not scanner.skip("}"):
        key = scanner.value()
        scanner.expect(":")
        if scanner.peek() and re.compile(r"\[\s*\{").match(scanner.text, scanner.at):
            if taken is not None:
                raise InputError(f"{scanner.name} holds two lists of rows, '{taken}' and '{key}'. Save one to a file.")
            taken = key
            yield from _array(scanner)
        else:
            scanner.value()
        if scanner.peek() != "}":
            scanner.expect(",")
    if taken is None:
        raise too_large(start)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [item for own in level for item in (own.values() if isinstance(own, dict) else own)]
    return depth
