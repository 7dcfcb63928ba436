"""`grpo generate` on one text whose layout is kept, such as a song. The task knows its parts."""

import sys
from functools import partial
from pathlib import Path

from grpo.console import Console, printable
from grpo.errors import InputError
from grpo.files import write_text, writing
from grpo.inference.generator import Generator
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_large
from grpo.readers.sources import Reader
from grpo.readers.text import open_text


def is_whole_text(generator: Generator, text: str | None) -> bool:
    """`text` is that of --prompt or of standard input."""
    options, task = generator.options, generator.prompter.task
    if options.whole and (task.complete_text is None or options.full):
        raise InputError("--whole needs a task that knows a text's layout, such as the lyric tasks, and no --full.")
    if options.whole:
        return True
    if task.complete_text is None or options.full or not isinstance(options.input, str | None):
        return False
    if options.best and not options.rewards and options.input is None and options.output is None:
        return True
    return task.is_whole_text(text, *(Path(name) if name else None for name in (options.input, options.output)))


def complete_whole_text(generator: Generator, text: str | None, console: Console) -> None:
    options, world = generator.options, generator.world
    versions = 1 if options.best else options.num_generations
    if options.output and versions > 1:
        raise InputError("A file holds one version of the text. Add --best, or drop --num_generations.")
    if options.output and world.on_rank0(Path(options.output).exists):
        raise InputError(f"{options.output} exists already. Delete it, or choose another file.")
    mark, newline = "", "\n"
    if text is None:
        text, mark, newline = _read(options.input, Reader(encoding=options.data_encoding, say=console.say_once))
    for version in range(versions):
        result, report = generator.complete_text(text, version)
        console.say("\n".join(report))
        if options.output:
            saved = mark + (result if options.input else result + "\n").replace("\n", newline)
            world.on_rank0(partial(_save, Path(options.output), saved))
        elif world.rank == 0:
            print((printable(result) if sys.stdout.isatty() else result).removesuffix("\n"), flush=True)


def _save(path: Path, text: str) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)


def _read(name: object, reader: Reader) -> tuple[str, str, str]:
    """The text, the byte-order mark that its UTF-8 copy needs, and its kind of line end."""
    if not isinstance(name, str) or not (path := Path(name)).is_file():
        raise InputError(f"There is no text file '{name}'. Give one file as --input.")
    encoding = reader.encoding_of(path)
    with open_text(path, encoding) as file:
        text, newline = file.read(MAX_ROW_CHARACTERS + 1), file.newlines
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large(path.name)
    if not text.strip("\ufeff \t\n"):
        raise InputError(f"{path} is empty.")
    # Without the mark, a player on Windows may take the copy for the local encoding.
    mark = "" if encoding in ("utf-8", "ascii") else "\ufeff"
    return text.replace("\ufeff", ""), mark, newline if isinstance(newline, str) else "\n"
