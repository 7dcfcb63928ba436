"""`grpo generate` and `grpo eval` on one text whose layout is kept, such as a song.

`grpo generate` hands every input to `complete_if_whole` first. A task takes part by having the methods
`is_whole_text` and `complete_text`, as the lyric tasks do.
"""

import inspect
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grpo.config.commands import EvalOptions, GenerateOptions
from grpo.console import Console, printable
from grpo.errors import InputError
from grpo.files import check_output, write_text
from grpo.inference.generator import RETRIES, Generator
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_large
from grpo.readers.sources import Reader
from grpo.readers.text import open_text
from grpo.rollout.episodes import written_group
from grpo.runtime.world import World
from grpo.types import Row
from grpo_rewards.markup import SONG_SUFFIXES

DRAFT_ALTERNATIVES = 3
# An untrained model often goes on to explain its answer, and one such sample would hold up its whole batch.
UNTRAINED_TASK = {
    "prepare": "lyrics_few_shot",
    "stop_strings": ["</answer>"],
    "chat_template_kwargs": {"enable_thinking": False},
}


class TextFile(NamedTuple):
    text: str
    mark: str = ""  # the byte-order mark that its UTF-8 copy needs
    newline: str = "\n"


def default_task(options: GenerateOptions) -> dict[str, Any]:
    """Return the settings of the task for a model that has none, if the flags ask for a song."""
    chooses = options.best and not options.rewards
    is_song = _is_song(options.input) and _suffix(options.output) not in (".json", ".jsonl")
    wants_a_song = options.whole or (is_song and (chooses or _is_song(options.output)))
    return UNTRAINED_TASK if wants_a_song and not (options.raw or options.full) else {}


def score_if_whole(options: EvalOptions, world: World, console: Console) -> bool:
    """Score each translation line by line if the data is a song, and return whether it was."""
    if not (options.whole or _is_song(options.data)):
        return False
    from grpo_rewards.task import score_draft

    if unusable := options.given().keys() - {"data", "translations", "whole", "fill_columns", "data_encoding"}:
        raise InputError(
            f"A song's --translations are scored line by line, so --{min(unusable)} would have no effect. Drop it. "
            "`grpo generate` translates a song."
        )
    reader = Reader(encoding=options.data_encoding, say=console.say_once)
    text = _read(options.data, "data", reader).text
    for name in options.translations:
        try:
            report = score_draft(text, options.fill_columns, _read(name, "translations", reader).text)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        if world.rank == 0:
            print(printable("\n".join([f"{name}:", *report])), flush=True)
    return True


def _suffix(name: object) -> str:
    return Path(name).suffix.lower() if isinstance(name, str) else ""


def _is_song(name: object) -> bool:
    return _suffix(name) in SONG_SUFFIXES


def _is_whole(task: Any, options: GenerateOptions, text: str | None) -> bool:
    is_possible = getattr(task, "complete_text", None) is not None and not options.full
    if options.whole and not is_possible:
        raise InputError(
            "--whole, --draft and --alternatives need a task that knows a text's layout, such as the lyric tasks, and "
            "no --full."
        )
    if options.whole or not is_possible or not isinstance(options.input, str | None):
        return options.whole
    if options.best and not options.rewards and options.input is None and options.output is None:
        return True
    paths = [Path(name) if name else None for name in (options.input, options.output)]
    return hasattr(task, "is_whole_text") and task.is_whole_text(text, *paths)


def complete_if_whole(generator: Generator, text: str | None, console: Console) -> bool:
    """Complete the input if it is a whole text, and return whether it was. `text` is from --prompt or stdin."""
    options, world, function = generator.options, generator.world, generator.prompter.task.function
    task: Any = function and function.call
    if not _is_whole(task, options, text):
        return False
    versions = 1 if options.best else options.num_generations
    if options.output and versions > 1:
        raise InputError("A file holds one version of the text. Add --best, or drop --num_generations.")
    if options.output:  # a text does not show who wrote it, so none is replaced
        world.on_rank0(partial(check_output, Path(options.output), lambda _: False))
    reader = Reader(encoding=options.data_encoding, say=console.say_once)
    text, mark, newline = _read(options.input, "input", reader) if text is None else TextFile(text)
    complete = partial(task.complete_text, text, options.fill_columns, **_keywords(task, generator, reader))
    for version in range(versions):
        sample = partial(_sample, generator, version)
        try:
            result, report = complete(sample, RETRIES * options.best)
        except ValueError as error:
            raise InputError(str(error)) from error
        console.say("\n".join(report))
        if options.output:
            saved = mark + (result if options.input else result + "\n").replace("\n", newline)
            world.on_rank0(partial(write_text, Path(options.output), saved))
        elif world.rank == 0:
            print((printable(result) if sys.stdout.isatty() else result).removesuffix("\n"), flush=True)
    return True


def _keywords(task: Any, generator: Generator, reader: Reader) -> dict[str, Any]:
    """Return the keywords of `complete_text` that the flags ask for."""
    options, parameters = generator.options, inspect.signature(task.complete_text).parameters
    keywords: dict[str, Any] = {}
    if options.draft:
        keywords = {"draft": _read(options.draft, "draft", reader).text, "alternatives": DRAFT_ALTERNATIVES}
    if options.alternatives is not None:
        keywords["alternatives"] = options.alternatives
    if unknown := keywords.keys() - parameters.keys():
        raise InputError(f"The task's complete_text has no parameter '{min(unknown)}'. Add it, or drop that flag.")
    if options.best and "score" in parameters:
        keywords["score"] = partial(_score, generator)
    return keywords


def _sample(generator: Generator, version: int, rows: list[Row], attempt: int) -> list[list[tuple[str, float]]]:
    """Sample completions for the rows, and return each row's results with their scores."""
    spec, prompter = generator.spec, generator.prompter
    spec = replace(
        spec, num_generations=spec.num_generations if generator.options.best else 1, seed=(*spec.seed, version)
    )
    examples = {index: prompter.example(f"part {index + 1}", row) for index, row in enumerate(rows)}
    return [
        [(prompter.result(rollout.text, group.example.row), rollout.reward or 0.0) for rollout in group.rollouts]
        for group in generator.attempt(examples, spec, attempt)
    ]


def _score(generator: Generator, rows: list[Row], results: list[str]) -> list[float]:
    prompter = generator.prompter
    groups = [
        written_group(prompter.example("a line", row), prompter.task.completion(result), generator.model.prompts)
        for row, result in zip(rows, results, strict=True)
    ]
    return generator.world.on_rank0(lambda: [group.rollouts[0].reward or 0.0 for group in generator.scored(groups)])


def _read(name: object, flag: str, reader: Reader) -> TextFile:
    if not isinstance(name, str) or not (path := Path(name)).is_file():
        raise InputError(f"There is no text file '{name}'. Give one file as --{flag}.")
    encoding = reader.encoding_of(path)
    with open_text(path, encoding) as file:
        text, newline = file.read(MAX_ROW_CHARACTERS + 1), file.newlines
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large(path.name)
    if not text.strip("\ufeff \t\n"):
        raise InputError(f"{path} is empty.")
    # Without the mark, a player on Windows may take the copy for the local encoding.
    mark = "" if encoding in ("utf-8", "ascii") else "\ufeff"
    return TextFile(text.replace("\ufeff", ""), mark, newline if isinstance(newline, str) else "\n")
