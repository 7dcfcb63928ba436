"""Messages and progress: bars and tables on a terminal, bars in a notebook, and flushed plain lines everywhere."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

import rich.console
from rich.table import Table
from rich.text import Text
from tqdm.auto import tqdm

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


class Console:
    """Prints to a stream. A failed write is ignored, since a closed pipe or terminal must not end a run."""

    def __init__(self, stream: TextIO, *, silent: bool = False) -> None:
        self.stream = stream
        self.silent = silent
        self.is_terminal = not silent and stream.isatty()
        self._said: set[str] = set()

    def say(self, text: str, *, once: str | None = None) -> None:
        """Print a message. Of the messages that share a `once` key, only the first is printed."""
        if self.silent or once in self._said:
            return
        if once:
            self._said.add(once)
        with suppress(OSError), tqdm.external_write_mode(self.stream, nolock=True):
            print(printable(text), file=self.stream, flush=True)

    def warn(self, text: str, *, once: str | None = None) -> None:
        self.say(f"Warning: {text}", once=once)

    def say_once(self, text: str) -> None:
        self.say(text, once=text)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(show_lines=True)
        for title in header:
            table.add_column(Text(printable(title)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        with suppress(OSError), tqdm.external_write_mode(self.stream, nolock=True):
            rich.console.Console(file=self.stream).print(table)

    def progress_bar(self, label: str, done: int, total: int, unit: str = "step") -> tqdm:
        """Return a bar that shows only on a terminal or in a notebook, which is what tqdm's `disable=None` means."""
        disable = True if self.silent else None
        return tqdm(desc=label, initial=done, total=total, unit=unit, file=self.stream, disable=disable, leave=False)
