"""`grpo generate` and `grpo eval` on a whole text: one text whose layout is kept.

This is the commands' side of the protocol in grpo/data/task.py: the flags, the files, the model and the ranks.
"""

import inspect
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grpo.config.commands import EvalOptions, GenerateOptions
from grpo.console import Console, printable
from grpo.data.task import CompleteText, Task, load_task, whole_text_defaults
from grpo.errors import InputError
from grpo.files import check_output, write_text
from grpo.inference.generator import RETRIES, Generator
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_large
from grpo.readers.sources import Reader
from grpo.readers.text import open_text
from grpo.rollout.episodes import ScoreGroups, written_group
from grpo.runtime.world import World
from grpo.types import Row

DRAFT_ALTERNATIVES = 3
SCORING_FLAGS = {"data", "translations", "whole", "prepare", "fill_columns", "data_encoding"}


class TextFile(NamedTuple):
    text: str
    byte_order_mark: str = ""  # the mark that a copy in UTF-8 needs
    newline: str = "\n"


def default_task(options: GenerateOptions) -> dict[str, Any]:
    """Return the settings of the task for a model that has none, if the flags ask for a whole text."""
    if options.raw or options.full:
        return {}
    defaults = whole_text_defaults()
    if options.whole:
        return defaults.settings
    writes_rows = Path(options.output or "").suffix.lower() in (".json", ".jsonl")
    if writes_rows or not defaults.is_whole_text_file(options.input):
        return {}
    chooses_by_the_task = options.best and not options.rewards
    return defaults.settings if chooses_by_the_task or defaults.is_whole_text_file(options.output) else {}


def should_complete_whole(task: Task, options: GenerateOptions, text: str | None) -> bool:
    """Return whether the input of `grpo generate` is a whole text. `text` is from --prompt or standard input."""
    if task.complete_text is None or options.full:
        if options.whole:
            raise InputError(
                "--whole, --draft and --alternatives need a task that knows a text's layout, such as the lyric tasks, "
                "and no --full."
            )
        return False
    if options.whole:
        return True
    if not isinstance(options.input, str | None):  # several files, or a mixture
        return False
    source = Path(options.input) if options.input else None
    output = Path(options.output) if options.output else None
    return task.is_whole_text(text, source, output)


def complete_whole(generator: Generator, text: str | None, console: Console) -> None:
    """Have the task complete the text, or else the file of --input, and print or write each version."""
    options = generator.options
    world = generator.world
    complete_text = generator.prompter.task.complete_text
    assert complete_text is not None
    versions = 1 if options.best else options.num_generations
    if options.output:
        if versions > 1:
            raise InputError("A file holds one version of the text. Add --best, or drop --num_generations.")
        # A text does not show who wrote it, so no existing file is replaced.
        world.on_rank0(partial(check_output, Path(options.output), lambda _: False))
    reader = Reader(encoding=options.data_encoding, say=console.say_once)
    source = _read(options.input, "input", reader) if text is None else TextFile(text)
    keywords = _optional_keywords(complete_text, generator, reader)
    retries = RETRIES if options.best else 0
    score = generator.scored if options.best and "model" not in keywords else list
    for version in range(versions):
        draw = partial(_draw, generator, score, version)
        try:
            result, report = complete_text(source.text, options.fill_columns, draw, retries, **keywords)
        except ValueError as error:
            raise InputError(str(error)) from error
        console.say("\n".join(report))
        if options.output:
            saved = result if options.input else result + "\n"
            saved = source.byte_order_mark + saved.replace("\n", source.newline)
            world.on_rank0(partial(write_text, Path(options.output), saved))
        elif world.rank == 0:
            shown = printable(result) if sys.stdout.isatty() else result
            print(shown.removesuffix("\n"), flush=True)


def should_score_whole(options: EvalOptions) -> bool:
    """Return whether the data of `grpo eval` is a whole text."""
    return options.whole or whole_text_defaults().is_whole_text_file(options.data)


def score_whole(options: EvalOptions, world: World, console: Console) -> None:
    """Print a task's report on each file of --translations. Without --prepare, it is the built-in task."""
    unusable = options.given().keys() - SCORING_FLAGS
    if unusable:
        raise InputError(
            f"A song's --translations are scored line by line, so --{min(unusable)} would have no effect. Drop it. "
            "`grpo generate` translates a song."
        )
    score_text = load_task(options.prepare or whole_text_defaults().settings["prepare"]).score_text
    if score_text is None:
        raise InputError("The task has no score_text, which scores a whole text. Add it, or drop --prepare.")
    reader = Reader(encoding=options.data_encoding, say=console.say_once)
    text = _read(options.data, "data", reader).text
    for name in options.translations:
        try:
            report = score_text(text, options.fill_columns, _read(name, "translations", reader).text)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        if world.rank == 0:
            print(printable("\n".join([f"{name}:", *report])), flush=True)


def _optional_keywords(complete_text: CompleteText, generator: Generator, reader: Reader) -> dict[str, Any]:
    """Return the keywords of `complete_text` that the flags ask for."""
    options = generator.options
    parameters = inspect.signature(complete_text).parameters
    keywords: dict[str, Any] = {}
    if options.draft:
        keywords["draft"] = _read(options.draft, "draft", reader).text
        keywords["alternatives"] = DRAFT_ALTERNATIVES
    if options.alternatives is not None:
        keywords["alternatives"] = options.alternatives
    unknown = keywords.keys() - parameters.keys()
    if unknown:
        raise InputError(f"The task's complete_text has no parameter '{min(unknown)}'. Add it, or drop that flag.")
    if options.best and "model" in parameters:
        keywords["model"] = generator.text_model
    if options.best and "score" in parameters and (options.rewards or "model" not in parameters):
        keywords["score"] = partial(_score_results, generator)
    return keywords


def _draw(
    generator: Generator, score: ScoreGroups, version: int, rows: list[Row], attempt: int
) -> list[list[tuple[str, float]]]:
    """The task's `Draw`. Each version of the text has its own seed."""
    prompter = generator.prompter
    num_generations = generator.spec.num_generations if generator.options.best else 1
    spec = replace(generator.spec, num_generations=num_generations, seed=(*generator.spec.seed, version))
    examples = {index: prompter.example(f"part {index + 1}", row) for index, row in enumerate(rows)}
    return [
        [(prompter.result(rollout.text, group.example.row), rollout.reward or 0.0) for rollout in group.rollouts]
        for group in generator.attempt(examples, spec, attempt, score)
    ]


def _score_results(generator: Generator, rows: list[Row], results: list[str]) -> list[float]:
    """The task's `ScoreResults`."""
    prompter = generator.prompter
    groups = [
        written_group(prompter.example("a line", row), prompter.task.completion(result), generator.model.prompts)
        for row, result in zip(rows, results, strict=True)
    ]
    return generator.world.on_rank0(lambda: [group.rollouts[0].reward or 0.0 for group in generator.scored(groups)])


def _read(name: object, flag: str, reader: Reader) -> TextFile:
    if not isinstance(name, str) or not Path(name).is_file():
        raise InputError(f"There is no text file '{name}'. Give one file as --{flag}.")
    path = Path(name)
    encoding = reader.encoding_of(path)
    with open_text(path, encoding) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
        newline = file.newlines if isinstance(file.newlines, str) else "\n"
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large(path.name)
    if not text.strip("\ufeff \t\n"):
        raise InputError(f"{path} is empty.")
    # Without the mark, a program on Windows may take the copy for the local encoding.
    byte_order_mark = "" if encoding in ("utf-8", "ascii") else "\ufeff"
    return TextFile(text.replace("\ufeff", ""), byte_order_mark, newline)
