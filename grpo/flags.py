"""The commands' flags and their help. Each setting's flag is made from its field, and pydantic parses its value."""

import argparse
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from grpo.config.checked import Checked
from grpo.config.commands import EvalOptions, GenerateOptions, ServeOptions
from grpo.config.dialects.trl_keys import TRL_KEYS
from grpo.config.parts import is_mixture
from grpo.config.recipe import Config
from grpo.config.sections import AutoShare, AutoSwitch
from grpo.config.tags import Tag
from grpo.errors import InputError, suggest

EVERYDAY = (
    "model", "data", "rewards", "output_dir", "max_steps", "learning_rate", "prompts_per_step", "num_generations",
    "max_completion_length", "lora_rank", "precision", "eval_fraction",
)  # fmt: skip
TRAINING_EPILOG = "A recipe's value replaces a default. TRL's keys work as flags too."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=36)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher inserts it

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the command, and the flags that were given to it."""
    if argv[:1] != ["serve"]:  # vLLM's flags keep their spelling
        argv = list(map(_with_underscores, argv))
    parser, commands = _make_parser()
    namespace, unknown = parser.parse_known_args(argv)
    command = namespace.command
    flags = {key: value for key, value in vars(namespace).items() if key not in ("command", "local_rank")}
    if command == "serve":
        flags["vllm_flags"] = unknown
    elif unknown:
        name = unknown[0].partition("=")[0]
        known = [flag for flag in commands[command]._option_string_actions if flag != "--local_rank"]
        raise InputError(f"'{name}' is not a flag of `grpo {command}`.{suggest(name, known)}")
    return command, flags


def _with_underscores(word: str) -> str:
    return re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: "--" + flag[0][2:].replace("-", "_"), word)


def _make_parser() -> tuple[Parser, Mapping[str, Parser]]:
    parser = Parser(prog="grpo", description="Train a causal language model with GRPO, and use it.")
    parser.add_argument("--version", action="version", version=f"grpo {version('grpo')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, operands: str = "", **options: Any) -> Parser:
        usage = f"grpo {name} {operands}[flags]"
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(
            name, help=summary, description=description, prog=f"grpo {name}", usage=usage, **options
        )

    _add_training_flags(add("train", "train a model", epilog=TRAINING_EPILOG))
    check = add("check", "show what `train` would do, and train nothing", epilog=TRAINING_EPILOG)
    check.add_argument("--ranks", type=int, choices=range(1, 2**16), metavar="N", help="Estimate for this many ranks.")
    check.add_argument("--device_memory", metavar="GB", help="Plan for GPUs of this size, or T4s, without weights.")
    check.add_argument("--sample", type=int, metavar="N", help="Load the model, and sample and score this many rows.")
    _add_training_flags(check)
    _add_settings(add("generate", "complete prompts with a model"), GenerateOptions)
    _add_settings(add("eval", "measure and compare models or translations"), EvalOptions)
    report = add("report", "write an HTML page of one or more runs", "RUN [RUN ...] ")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    report.add_argument("--output", type=Path, help="By default RUN/report.html, or report.html for several runs.")
    view = add("view", "explore the curves and rollouts of one or more runs in a browser", "RUN [RUN ...] ")
    view.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    view.add_argument("--port", type=_port, metavar="N", help="By default 8400, or a free one.")
    serve = add("serve", "start a vLLM server for a run to sample from", epilog="Other flags go to vLLM.")
    _add_settings(serve, ServeOptions)
    selftest = add("selftest", "check that the trainer works on these devices")
    selftest.add_argument("--model", help="Check the fast paths on this model, and not on a random one.")
    return parser, commands.choices


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"give a number from 0 to 65535, not {text!r:.40}")
    return int(text)


def _add_training_flags(parser: Parser) -> None:
    everyday = parser.add_argument_group("Everyday settings")
    everyday.add_argument("--config", metavar="RECIPE", help="A recipe, here or shipped. By default it suits the data.")
    everyday.add_argument("--ds", metavar="FILE", help="A DeepSpeed config, here or shipped. Default: ds_config.json.")
    everyday.add_argument(
        "--resume", nargs="?", const="newest", metavar="CHECKPOINT",
        help="Go on from the newest whole checkpoint, or from this one. `auto` starts afresh if there is none.",
    )  # fmt: skip
    for key in EVERYDAY:
        _add_setting(everyday, Config, key)
    _add_settings(parser, Config, without=EVERYDAY)
    for key in sorted(set(TRL_KEYS) - {"local_rank"}):
        shape: dict[str, Any] = {"nargs": "+"} if key == "reward_funcs" else {"nargs": "?", "const": "true"}
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)


def _add_settings(parser: Parser, settings: type[Checked], without: tuple[str, ...] = ()) -> None:
    for title, keys in settings.keys_by_title().items():
        group = parser.add_argument_group(title)
        for key in keys:
            if key not in without:
                _add_setting(group, settings, key)


def _add_setting(group: Any, settings: type[Checked], key: str) -> None:
    field = settings.model_fields[key]
    is_list = get_origin(field.annotation) in (list, dict) or settings.has_tag(key, Tag.FILES)
    shape: dict[str, Any] = {"metavar": "X"}
    if is_list or key == "reward_weights":
        shape |= {"nargs": "+"}
    elif field.annotation in (bool, AutoSwitch, AutoShare):
        shape |= {"nargs": "?", "const": "true", "metavar": "BOOL"}
    action = partial(_Setting, partial(settings.has_tag, key))
    sentences = [field.description or "", describe_choices(field.annotation)]
    if not field.is_required() and field.default not in (None, [], {}):
        sentences.append(f"Default: {json.dumps(field.default).strip(chr(34))}.")
    text = " ".join(filter(None, sentences)).replace("%", "%%")
    group.add_argument(f"--{key}", action=action, default=argparse.SUPPRESS, help=text, **shape)


def describe_choices(annotation: Any) -> str:
    """Return a sentence that lists the values of a setting, if it has only a few."""
    is_list = get_origin(annotation) is list
    item = get_args(annotation)[0] if is_list else annotation
    if get_origin(item) is not Literal:
        return ""
    return f"{'Any' if is_list else 'One'} of {', '.join(f'`{choice}`' for choice in get_args(item))}."


class _Setting(argparse.Action):
    """Parse a setting's flag. A list may be `a b`, `a,b` or `[a, b]`, `null` unsets, and pydantic parses the rest."""

    def __init__(self, has_tag: Callable[[Tag], bool], **options: Any) -> None:
        super().__init__(**options)
        self.has_tag = has_tag

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if self.dest == "image" and earlier:  # this flag may be given once for each image
            value = [*([earlier] if isinstance(earlier, str) else earlier), *value]
        setattr(namespace, self.dest, value if self.has_tag(Tag.VERBATIM) else self._parse(value))

    def _parse(self, value: str | list[str]) -> Any:
        if (value if isinstance(value, str) else value[0]).lower() in ("null", "none"):
            return None
        if isinstance(value, str):
            return _items(value)[0] if self.dest in ("environment_factory", "agent") and value[:1] == "{" else value
        if self.has_tag(Tag.FILES):
            items = [_json(word) if word.startswith(("{", "[{")) else word for word in value]
            return items if len(items) > 1 or is_mixture(items) else items[0]
        if self.has_tag(Tag.PAIRS):  # a comma separates two pairs only if `name=` follows it
            return [item.strip(" '\"") for word in value for item in re.split(r",(?=[^,=]+=)", word.strip("[],"))]
        return [item for word in value for item in _items(word)]


def _items(word: str) -> list[Any]:
    """Split one word of a list flag at its commas. A word that begins with `{` is one `{name, args}` spec in JSON."""
    if not word.startswith("{"):
        items = [part.strip(" '\"") for part in word.strip("[]").split(",")]
        return list(filter(None, items))
    return [_json(word)]


def _json(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError as error:
        raise InputError(f"Cannot read {word} as JSON: {error}") from None
