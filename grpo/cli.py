"""The `grpo` command. Heavy libraries are imported only once the arguments are known to be good."""

import argparse
import io
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from grpo.errors import GrpoError, InputError, Interrupted, suggest
from grpo.launcher import launchers
from grpo.settings.recipe import Config
from grpo.settings.resolve import Arguments
from grpo.ui.console import printable

LIST_KEYS = ("rewards", "reward_weights", "metrics")
SOURCE_KEYS = ("data", "eval_data")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher inserts it

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    launchers()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors; torch reads it once, on import
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except GrpoError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0" and launchers():
            time.sleep(5)  # all ranks hold the same error; if rank 0 does too, it prints it and the launcher ends this
        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
    except Interrupted as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(argv: list[str]) -> None:
    parser = Parser(prog="grpo", description="Train a causal language model with GRPO, and use it.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_training_flags(commands.add_parser("train", help="train a model"))
    _add_generation_flags(commands.add_parser("generate", help="complete prompts with a model"))
    flag = re.compile(r"^--\w[\w-]*")
    namespace, unknown = parser.parse_known_args(
        [flag.sub(lambda m: "--" + m[0][2:].replace("-", "_"), a) for a in argv]
    )
    options = vars(namespace)
    options.pop("local_rank")
    command = options.pop("command")
    if unknown:
        name, known = unknown[0].partition("=")[0], commands.choices[command]._option_string_actions
        raise InputError(f"'{name}' is not a flag of `grpo {command}`.{suggest(name, known)}")

    if command == "train":
        arguments = _training_arguments(options)
        from grpo.training.start import train

        train(arguments)
    else:
        from grpo.inference.generate import generate_command

        generate_command(**options)


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ds", metavar="FILE", help="a DeepSpeed config, here or shipped (default: ds_config.json)")
    parser.add_argument("--config", metavar="RECIPE", help="a recipe, here or shipped (default: quickstart.yaml)")
    parser.add_argument(
        "--resume", nargs="?", const="newest", metavar="CHECKPOINT",
        help="go on from the newest whole checkpoint, or from this one; `auto` starts afresh if there is none",
    )  # fmt: skip
    group = parser.add_argument_group("settings", "Each replaces the recipe's value; `null` unsets it.")
    for key, field in Config.model_fields.items():
        shape: dict[str, Any] = {"nargs": "+"} if key in LIST_KEYS + SOURCE_KEYS else {}
        if field.annotation is bool:
            shape = {"nargs": "?", "const": "true"}
        described = (field.description or "").replace("%", "%%")
        group.add_argument(f"--{key}", default=argparse.SUPPRESS, metavar="X", help=described, **shape)


def _training_arguments(options: dict[str, Any]) -> Arguments:
    recipe, ds, resume = options.pop("config"), options.pop("ds"), options.pop("resume")
    flags = {key: _flag_value(key, value) for key, value in options.items()}
    return Arguments(flags, recipe, "quickstart.yaml", ds, resume)


def _flag_value(key: str, value: str | list[str]) -> Any:
    """Lists may be written `a b`, `a,b` or `[a, b]`. Other text is left for Config to convert."""
    words = value if isinstance(value, list) else [value]
    if words in (["null"], ["None"], ["none"]) and key != "scale_rewards":
        return [] if Config.model_fields[key].default == [] else None
    if key in LIST_KEYS:
        return [item for word in words for part in word.strip("[]").split(",") if (item := part.strip(" '\""))]
    return words if len(words) > 1 else words[0]


def _add_generation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub name or a model folder")
    parser.add_argument("--prompt", required=True, help="one user message")
    parser.add_argument("--max_completion_length", type=int, default=256)
