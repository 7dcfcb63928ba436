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
from grpo.config.shared import EpisodeConfig, SharedSettings
from grpo.console import Console, printable
from grpo.data.images import images_of
from grpo.data.messages import text_of
from grpo.errors import InputError
from grpo.files import check_output, to_json, writing
from grpo.inference.generator import Generator, OutputRecord
from grpo.inference.model import inference_world
from grpo.readers.sources import Reader
from grpo.specs import BUILT_IN_PACKAGE
from grpo.types import LocatedRows

RowsFactory = Callable[[], LocatedRows]  # each call reads the rows from the start
CHAT_KEYS = ("chat_template_kwargs", "stop_strings", "skip_special_tokens")  # in their order in a job's hash


def generate_command(options: GenerateOptions) -> None:
    world = inference_world()
    console = Console(sys.stderr, silent=world.rank > 0)
    whole_text = import_module(f"{BUILT_IN_PACKAGE}.whole_text")
    generator = Generator(options, world, console, whole_text.default_task(options))
    if options.prompt is None and options.input is None and world.gather(sys.stdin.isatty())[0]:
        return _run_interactively(generator, console)

    text = None
    if options.input is None:
        text = _cleaned(world.on_rank0(_read_standard_input) if options.prompt is None else options.prompt, options)
    if whole_text.complete_if_whole(generator, text, console):
        return  # it was a text whose layout the task keeps, such as a song
    if text is None:
        columns = generator.prompter.columns
        needed, of_images = {"prompt", *columns.needed}, columns.of_images if generator.prompter.has_tower else None
        reader = Reader(columns.known, options.data_encoding, console.say_once, needed, image_columns=of_images)
        rows: RowsFactory = partial(reader.prompts, options.input)
        separators = None
    else:
        rows, separators = _split_text(generator, text)
    total = 0
    for location, row in rows():
        generator.check(location, row)  # finds a bad row before any work is done
        total += 1

    if options.output:
        _write(generator, rows, total, Path(options.output), console)
    elif separators is None:
        for records in generator.run(rows()):
            _print(generator, [_shown(generator, record, console) for record in records])
    else:
        for records_of_parts in zip(*generator.run(rows()), strict=True):  # one tuple for each generation
            parts = [_shown(generator, record, console) for record in records_of_parts]
            _print(generator, ["".join(part + gap for part, gap in zip(parts, [*separators, ""], strict=True))])


def _cleaned(text: str, options: GenerateOptions) -> str:
    text = text.replace("\r\n", "\n").removeprefix("\ufeff")
    if not text.strip():
        raise InputError("There is no prompt. Give --prompt or --input, or send text to standard input.")
    return text.removesuffix("\n") if options.prompt is None else text


def _split_text(generator: Generator, text: str) -> tuple[RowsFactory, list[str]]:
    """Split a text into the parts that the task completes one by one, and the separators between them."""
    pieces = generator.prompter.task.split_text(text)
    rows = [(f"part {number}", {"prompt": part}) for number, part in enumerate(pieces[::2], 1)]
    return partial(iter, rows), pieces[1::2]


def _read_standard_input() -> str:
    try:
        return sys.stdin.read()
    except UnicodeError:
        raise InputError("Standard input is not UTF-8. Convert it, or give the file with --input.") from None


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
    options, world = generator.options, generator.world
    job, lines_per_row = _job_hash(generator, rows), 1 if options.best else options.num_generations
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
    """Hash the job's model, settings and rows. Each output line carries it, so only the same job continues a file.

    Files on users' disks hold these hashes. A new setting may enter only where it differs from its default.
    """
    options, spec, params = generator.options, generator.spec, generator.spec.params
    # Hash the settings as they were written, since `generator.config` has made their paths absolute.
    written = generator.remembered | generator.flags
    written["text_prompts"] = generator.model.task.get("text_prompts")
    settings = [
        generator.model.files.fingerprint(),
        [written.get(key) for key in ("prepare", "system_prompt", "text_prompts", "rewards")],
        [spec.num_generations, spec.max_tokens, params.temperature, params.top_k, params.top_p],
        [params.stop_ids, options.seed, options.precision, options.raw, options.best, options.rewards],
        sorted(options.columns.items()),
    ]
    if options.reward_weights:
        settings.append(options.reward_weights)
    chat = {key: getattr(generator.config, key) for key in CHAT_KEYS}
    if chat != {key: getattr(SharedSettings(), key) for key in CHAT_KEYS} or options.min_p or options.chat_template:
        settings.append([chat, options.min_p, options.chat_template])
    if options.fill_columns:
        settings.append(sorted(options.fill_columns.items()))
    if options.dataset_prompt_column:
        settings.append(options.dataset_prompt_column)
    if generator.config.is_multi_turn:
        episodes = EpisodeConfig(**{key: written[key] for key in EpisodeConfig.model_fields if key in written})
        settings.append([episodes.model_dump(exclude={"tool_timeout", "tool_workers"})])
    if generator.config.processor_kwargs:
        settings.append([generator.config.processor_kwargs])
    digest = xxhash.xxh3_64(to_json(settings).encode(errors="replace"))
    for location, row in rows():
        digest.update(to_json(row).encode(errors="replace"))
        for image in images_of(generator.prompter.example(location, row).row) if generator.prompter.has_tower else ():
            digest.update(repr(image).encode())
    return digest.hexdigest()


def _truncate_to_complete_rows(path: Path, job: str, lines_per_row: int) -> int:
    check_output(path, lambda _: True)  # its lines are checked below
    if not path.exists():
        return 0
    rows = end = 0
    with path.open("r+b") as file:
        for number, line in enumerate(iter(file.readline, b""), 1):
            if number > 1 and not line.endswith(b"\n"):
                break  # truncated in mid-write
            try:
                is_ours = json.loads(line)["job"] == job
            except (ValueError, KeyError, TypeError):
                is_ours = False
            if not is_ours:
                raise InputError(
                    f"{path} holds something else than this job's output. Delete it, or choose another file."
                )
            if number % lines_per_row == 0 and line.endswith(b"\n"):
                rows, end = rows + 1, file.tell()
        file.truncate(end)
    return rows


def _run_interactively(generator: Generator, console: Console) -> None:
    if generator.world.size > 1 or generator.options.output:
        raise InputError("With --output or under a launcher, give --prompt or --input.")
    console.say("Type a prompt and press Enter. Ctrl-D ends.")
    options, prompter, shown = generator.options, generator.prompter, ""

    def show(text: str) -> None:
        nonlocal shown
        addition = text.removeprefix(shown) if text.startswith(shown) else "\n" + text  # an fp16 upcast restarts it
        print(printable(addition), end="", flush=True)
        shown = text

    def stream(completion: str) -> None:
        text = completion if options.full else prompter.result(completion, options.fill_columns, unfinished=True)
        if text:
            show(text)

    import_module("readline")  # it gives `input` line editing and a history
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
        streams = options.num_generations == 1 and not generator.config.is_multi_turn
        for record in next(generator.run(rows, on_text=stream if streams else None)):
            if text := _shown(generator, record, console):
                show(text)
            print(flush=True)
            shown = ""
