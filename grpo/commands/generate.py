"""`grpo generate`: read the prompts, and print or write the results."""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import xxhash

from grpo.config.commands import GenerateOptions
from grpo.console import Console, printable
from grpo.data.images import images_of
from grpo.data.messages import text_of
from grpo.errors import InputError
from grpo.files import check_output, to_json, writing
from grpo.inference import whole_text
from grpo.inference.generator import Generator, OutputRecord
from grpo.inference.model import inference_world
from grpo.readers.sources import Reader
from grpo.runtime.world import World
from grpo.types import LocatedRows

RowsFactory = Callable[[], LocatedRows]  # each call reads the rows from the start

# The settings that a job's hash leaves out. The first set names the model and the rows, whose contents are hashed
# instead. The second set may change when an interrupted job goes on.
SOURCE_KEYS = {"model", "model_revision", "prompt", "input", "image", "data_encoding"}
EXECUTION_KEYS = {
    "output",
    "full",
    "tensor_parallel",
    "cuda_graphs",
    "trust_remote_code",
    "tool_timeout",
    "tool_workers",
}


def generate_command(options: GenerateOptions) -> None:
    world = inference_world()
    console = Console(sys.stderr, silent=world.rank > 0)
    generator = Generator(options, world, console, whole_text.default_task(options))
    if options.prompt is None and options.input is None and world.gather(sys.stdin.isatty())[0]:
        _run_interactively(generator, console)
        return
    text = _given_text(options, world)
    if whole_text.should_complete_whole(generator.prompter.task, options, text):
        whole_text.complete_whole(generator, text, console)
    elif text is None:
        _complete_file(generator, console)
    else:
        _complete_parts(generator, text, console)


def _given_text(options: GenerateOptions, world: World) -> str | None:
    """Return the text of --prompt or of standard input, or None if the input is a file."""
    if options.input is not None:
        return None
    text = world.on_rank0(_read_standard_input) if options.prompt is None else options.prompt
    text = text.replace("\r\n", "\n").removeprefix("\ufeff")
    if not text.strip():
        raise InputError("There is no prompt. Give --prompt or --input, or send text to standard input.")
    return text.removesuffix("\n") if options.prompt is None else text


def _read_standard_input() -> str:
    try:
        return sys.stdin.read()
    except UnicodeError:
        raise InputError("Standard input is not UTF-8. Convert it, or give the file with --input.") from None


def _complete_file(generator: Generator, console: Console) -> None:
    """Complete each row of --input."""
    options = generator.options
    columns = generator.prompter.columns
    needed = {"prompt", *columns.needed}
    image_columns = columns.of_images if generator.prompter.has_tower else None
    reader = Reader(columns.known, options.data_encoding, console.say_once, needed, image_columns=image_columns)
    rows = partial(reader.prompts, options.input)
    total = _check_rows(generator, rows)
    if options.output:
        _write(generator, rows, total, Path(options.output), console)
        return
    for records in generator.run(rows()):
        _print(generator, [_shown(generator, record, console) for record in records])


def _complete_parts(generator: Generator, text: str, console: Console) -> None:
    """Complete each part into which the task splits the text, and print the results between the text's separators."""
    pieces = generator.prompter.task.split_text(text)
    parts = [(f"part {number}", {"prompt": part}) for number, part in enumerate(pieces[::2], 1)]
    separators = [*pieces[1::2], ""]
    rows: RowsFactory = partial(iter, parts)
    total = _check_rows(generator, rows)
    if generator.options.output:
        _write(generator, rows, total, Path(generator.options.output), console)
        return
    for records in zip(*generator.run(rows()), strict=True):  # the parts of one generation
        results = [_shown(generator, record, console) for record in records]
        _print(generator, ["".join(result + gap for result, gap in zip(results, separators, strict=True))])


def _check_rows(generator: Generator, rows: RowsFactory) -> int:
    """Find a bad row before any work is done, and return the number of rows."""
    total = 0
    for location, row in rows():
        generator.check(location, row)
        total += 1
    return total


def _shown(generator: Generator, record: OutputRecord, console: Console) -> str:
    if generator.options.full and generator.config.is_multi_turn:
        return "\n".join(map(_shown_message, record["messages"]))
    if generator.options.full:
        return "\n".join(filter(None, [record.get("reasoning_content"), record["completion"]]))
    if (record["completion"] or record.get("reasoning_content")) and not record["result"]:
        console.warn(
            "A completion holds no answer. See it with --full, or raise --max_completion_length.", once="empty"
        )
    return record["result"]


def _shown_message(message: dict[str, Any]) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or []]
    parts = [message.get("reasoning_content"), text_of(message), *calls]
    return f"{message['role']}: " + "\n".join(filter(None, parts))


def _print(generator: Generator, texts: list[str]) -> None:
    if generator.world.rank > 0:
        return
    for text in texts:
        print(printable(text) if sys.stdout.isatty() else text, flush=True)


def _write(generator: Generator, rows: RowsFactory, total: int, path: Path, console: Console) -> None:
    """Append a JSON line for each completion, after the rows that the same job has already written."""
    options = generator.options
    world = generator.world
    job = _job_hash(generator, rows)
    lines_per_row = 1 if options.best else options.num_generations
    done = world.on_rank0(writing(path)(lambda: _truncate_to_complete_rows(path, job, lines_per_row)))
    if done:
        console.say(f"{path} already holds {done} of {total} rows.")
    with console.progress_bar("Generating", done, total, unit="row") as bar:
        for count, records in enumerate(generator.run(rows(), start=done), done + 1):
            if world.rank == 0:
                with writing(path), path.open("a", encoding="utf-8", errors="replace") as file:
                    file.writelines(to_json(record | {"job": job}) for record in records)
            bar.update()
            if bar.disable and (count % 64 == 0 or count == total):
                console.say(f"{count}/{total} rows")


def _job_hash(generator: Generator, rows: RowsFactory) -> str:
    """Hash the job's model, settings and rows. Each output line carries it, so only the same job continues a file."""
    options = generator.options
    # Take the settings as they were written, since `generator.config` has made their paths absolute.
    settings = options.model_dump() | generator.remembered | options.given()
    job = {
        "model": generator.model.files.fingerprint(),
        "stop_ids": generator.spec.params.stop_ids,
        "uses_chat": generator.prompter.uses_chat,
        "settings": {key: value for key, value in settings.items() if key not in SOURCE_KEYS | EXECUTION_KEYS},
    }
    digest = xxhash.xxh3_64(json.dumps(job, sort_keys=True, default=str).encode())
    for location, row in rows():
        digest.update(to_json(row).encode(errors="replace"))
        if generator.prompter.has_tower:
            for image in images_of(generator.prompter.example(location, row).row):
                digest.update(repr(image).encode())
    return digest.hexdigest()


def _truncate_to_complete_rows(path: Path, job: str, lines_per_row: int) -> int:
    """Cut off what follows the file's last complete row, and count the rows. Refuse the file of another job."""
    check_output(path, lambda _: True)  # the lines are checked below
    if not path.exists():
        return 0
    rows = 0
    end = 0
    with path.open("r+b") as file:
        for number, line in enumerate(iter(file.readline, b""), 1):
            if number > 1 and not line.endswith(b"\n"):
                break  # truncated in mid-write
            if _job_of(line) != job:
                raise InputError(
                    f"{path} holds something else than this job's output. A file is continued only with the same "
                    "model, settings and rows, and the same release of grpo. Delete it, or choose another file."
                )
            if number % lines_per_row == 0 and line.endswith(b"\n"):
                rows += 1
                end = file.tell()
        file.truncate(end)
    return rows


def _job_of(line: bytes) -> str | None:
    try:
        return json.loads(line)["job"]
    except (ValueError, KeyError, TypeError):
        return None


def _run_interactively(generator: Generator, console: Console) -> None:
    if generator.world.size > 1 or generator.options.output:
        raise InputError("With --output or under a launcher, give --prompt or --input.")
    console.say("Type a prompt and press Enter. Ctrl-D ends.")
    options = generator.options
    prompter = generator.prompter
    streams = options.num_generations == 1 and not generator.config.is_multi_turn
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        # After an fp16 overflow the completion starts again, and is then shown on a new line.
        addition = text.removeprefix(shown) if text.startswith(shown) else "\n" + text
        print(printable(addition), end="", flush=True)
        shown = text

    def stream(completion: str) -> None:
        text = completion if options.full else prompter.result(completion, options.fill_columns, unfinished=True)
        if text:
            show(text)

    import_module("readline")  # importing readline gives `input` line editing and a history
    while True:
        if not sys.stdout.isatty():  # `input` would write its prompt among the results
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        rows = iter([("the prompt", {"prompt": line})])
        for record in next(generator.run(rows, on_text=stream if streams else None)):
            text = _shown(generator, record, console)
            if text:
                show(text)
            print(flush=True)
            shown = ""
