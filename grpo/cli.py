"""The `grpo` command. Heavy libraries are imported only once the flags have been read."""

import argparse
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, get_origin

from grpo.config.arguments import Arguments
from grpo.config.checked import Checked
from grpo.config.commands import EvalOptions, GenerateOptions, ServeOptions
from grpo.config.parts import is_mixture
from grpo.config.recipe import AutoSwitch, Config
from grpo.config.tags import Tag
from grpo.config.trl_keys import TRL_KEYS
from grpo.console import printable
from grpo.distributed.children import exit_without_waiting_for_ever
from grpo.distributed.process import launchers, prepare_process
from grpo.errors import GrpoError, InputError, Interrupted, RankLost, suggest

OPTIONS: dict[str, type[Checked]] = {"generate": GenerateOptions, "eval": EvalOptions, "serve": ServeOptions}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher inserts it

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    prepare_process()
    for stream, errors in ((sys.stdin, "strict"), (sys.stdout, "backslashreplace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    code = _exit_code_of(list(sys.argv[1:] if argv is None else argv))
    exit_without_waiting_for_ever(code)
    if code:
        sys.exit(code)


def _exit_code_of(argv: list[str]) -> int:
    try:
        _run(*_parse(argv))
    except GrpoError as error:
        is_first_here = os.environ.get("LOCAL_RANK", "0") == "0"
        if not (error.is_first_survivor if isinstance(error, RankLost) else is_first_here) and launchers():
            time.sleep(5)  # another rank prints the same error and exits, and the launcher then kills this rank
        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        return error.exit_code
    except Interrupted as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _run(command: str, flags: dict[str, Any]) -> None:
    """Check the flags, and only then import the command's module, which takes seconds."""
    extras = {key: flags.pop(key) for key in ("ranks", "device_memory", "vllm_flags") if key in flags}
    if command in OPTIONS:
        flags = {"options": OPTIONS[command](**flags)}
    elif command in ("train", "check"):
        flags = {"arguments": training_arguments(flags)}
    module = import_module(f"grpo.commands.{'evaluate' if command == 'eval' else command}")
    getattr(module, f"{command}_command")(**flags, **extras)


def training_arguments(flags: dict[str, Any]) -> Arguments:
    from grpo.data.default_recipe import with_default_recipe

    recipe, ds, resume = (flags.pop(key, None) for key in ("config", "ds", "resume"))
    return with_default_recipe(Arguments(flags, recipe, ds=ds, resume=resume))


def _make_parser() -> tuple[Parser, Mapping[str, Parser]]:
    parser = Parser(prog="grpo", description="Train a causal language model with GRPO, and use it.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_training_flags(commands.add_parser("train", help="train a model"))
    _add_training_flags(check := commands.add_parser("check", help="show what `train` would do, and train nothing"))
    check.add_argument("--ranks", type=int, choices=range(1, 2**16), metavar="N", help="estimate for this many ranks")
    check.add_argument("--device_memory", type=float, metavar="GB", help="plan for GPUs of this size; needs no weights")
    _add_settings(commands.add_parser("generate", help="complete prompts with a model"), GenerateOptions)
    _add_settings(commands.add_parser("eval", help="measure and compare models or translations"), EvalOptions)
    report = commands.add_parser("report", help="write an HTML page of one or more runs")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    report.add_argument("--output", type=Path, help="by default RUN/report.html, or report.html for several runs")
    view = commands.add_parser("view", help="explore the curves and rollouts of one or more runs in a browser")
    view.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    view.add_argument("--port", type=int, choices=range(2**16), metavar="N", help="by default 8400, or a free one")
    serve = commands.add_parser("serve", help="start a vLLM server to sample from", epilog="Other flags go to vLLM.")
    _add_settings(serve, ServeOptions)
    selftest = commands.add_parser("selftest", help="check that the trainer works on these devices")
    selftest.add_argument("--model", help="check the fast paths on this model, and not on a random one")
    return parser, commands.choices


def command_flags(command: str) -> list[str]:
    return list(_make_parser()[1][command]._option_string_actions)


def _parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    if argv[:1] != ["serve"]:  # vLLM's flags keep their spelling
        argv = [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: "--" + flag[0][2:].replace("-", "_"), word) for word in argv]
    namespace, unknown = _make_parser()[0].parse_known_args(argv)
    flags = {key: value for key, value in vars(namespace).items() if key not in ("command", "local_rank")}
    if namespace.command == "serve":
        flags["vllm_flags"] = unknown
    elif unknown:
        name, known = unknown[0].partition("=")[0], command_flags(namespace.command)
        raise InputError(f"'{name}' is not a flag of `grpo {namespace.command}`.{suggest(name, known)}")
    return namespace.command, flags


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ds", metavar="FILE", help="a DeepSpeed config, here or shipped (default: ds_config.json)")
    parser.add_argument("--config", metavar="RECIPE", help="a recipe, here or shipped (default: quickstart.yaml)")
    parser.add_argument(
        "--resume", nargs="?", const="newest", metavar="CHECKPOINT",
        help="go on from the newest whole checkpoint, or from this one; `auto` starts afresh if there is none",
    )  # fmt: skip
    _add_settings(parser, Config)
    for key in sorted(set(TRL_KEYS) - {"local_rank"}):
        shape: dict[str, Any] = {"nargs": "+"} if key == "reward_funcs" else {"nargs": "?", "const": "true"}
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)


def _add_settings(parser: argparse.ArgumentParser, settings: type[Checked]) -> None:
    for key in settings.keys_in_order():
        field = settings.model_fields[key]
        is_list = get_origin(field.annotation) in (list, dict) or settings.has_tag(key, Tag.FILES)
        shape: dict[str, Any] = {"nargs": "+"} if is_list or key == "reward_weights" else {}
        if field.annotation in (bool, AutoSwitch):
            shape = {"nargs": "?", "const": "true"}
        described = (field.description or "").replace("%", "%%")
        action: Any = partial(_Setting, partial(settings.has_tag, key))
        parser.add_argument(f"--{key}", action=action, default=argparse.SUPPRESS, metavar="X", help=described, **shape)


class _Setting(argparse.Action):
    """Parse a setting's flag. A list may be `a b`, `a,b` or `[a, b]`, `null` unsets, and pydantic parses the rest."""

    def __init__(self, has_tag: Callable[[Tag], bool], **options: Any) -> None:
        super().__init__(**options)
        self.has_tag = has_tag

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if self.dest == "image" and (earlier := getattr(namespace, "image", None)):  # it may be given once for each
            value = [*([earlier] if isinstance(earlier, str) else earlier), *value]
        setattr(namespace, self.dest, value if self.has_tag(Tag.VERBATIM) else self._parse(value))

    def _parse(self, value: str | list[str]) -> Any:
        if (value if isinstance(value, str) else value[0]).lower() in ("null", "none"):
            return None
        if isinstance(value, str):
            return _items(value)[0] if self.dest == "environment_factory" and value.startswith("{") else value
        if self.has_tag(Tag.FILES):
            items = [_json(word) if word.startswith(("{", "[{")) else word for word in value]
            return items if len(items) > 1 or is_mixture(items) else items[0]
        if self.has_tag(Tag.PAIRS):  # a comma separates two pairs only if `name=` follows it
            return [item.strip(" '\"") for word in value for item in re.split(r",(?=[^,=]+=)", word.strip("[],"))]
        return [item for word in value for item in _items(word)]


def _items(word: str) -> list[Any]:
    """Split one word of a list flag at its commas. A word that begins with `{` is one `{name, args}` spec in JSON."""
    if not word.startswith("{"):
        return [item for part in word.strip("[]").split(",") if (item := part.strip(" '\""))]
    return [_json(word)]


def _json(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError as error:
        raise InputError(f"Cannot read {word} as JSON: {error}") from None
