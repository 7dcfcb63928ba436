"""Messages and progress: a bar and tables on a terminal, flushed plain lines anywhere else."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


class Console:
    def __init__(self, stream: TextIO, *, silent: bool = False) -> None:
        self.stream, self.silent = stream, silent
        self.is_terminal = not silent and stream.isatty()
        self._rich = rich.console.Console(file=stream, highlight=False)
        self._bar: Progress | None = None
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        with suppress(OSError):  # a closed pipe or terminal must not end a run
            if self.is_terminal:
                self._rich.print(Text(printable(text)), soft_wrap=True)
            elif not self.silent:
                print(printable(text), file=self.stream, flush=True)

    def warn(self, text: str, *, once: str | None = None) -> None:
        """Warnings with the same `once` are shown a single time."""
        if once not in self._warned:
            self.say(f"Warning: {text}")
        if once:
            self._warned.add(once)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(show_lines=True)
        for title in header:
            table.add_column(Text(printable(title)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        with suppress(OSError):
            self._rich.print(table)

    @contextmanager
    def progress(self, label: str, done: int, total: int | None) -> Iterator[None]:
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        hour = 3600  # rich's default looks back 30 s, less than one step may take
        self._bar = Progress(
            *columns,
            console=self._rich,
            disable=not self.is_terminal,
            speed_estimate_period=hour,
            redirect_stdout=False,
        )
        self._bar.add_task(label, completed=done, total=total)
        if self.is_terminal:
            self._bar.start()
        try:
            yield
        finally:
            if self.is_terminal:
                with suppress(OSError):
                    self._bar.stop()
            self._bar = None

    def advance(self, count: int = 1) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], count)
