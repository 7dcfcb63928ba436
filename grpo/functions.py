"""Reach rewards, metrics and tasks by name, built in or from a user's file, and call them by keyword."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.errors import InputError, suggest
from grpo.user_files import import_file

BUILT_IN_PACKAGE = "grpo_rewards"
KEYWORDS = ("prompts", "completions", "completion_ids", "tokenizer", "step")  # what a reward gets besides the columns


@dataclass(frozen=True)
class Function:
    name: str
    call: Callable[..., Any]

    def accepted(self, keywords: Collection[str]) -> list[str]:
        parameters = inspect.signature(self.call).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return list(keywords)
        return [keyword for keyword in keywords if keyword in parameters]

    def required(self) -> list[str]:
        return [
            name
            for name, parameter in inspect.signature(self.call).parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]


def load_function(spec: Any) -> Function:
    """`spec` is a callable, a built-in name or `file.py:function`."""
    if callable(spec):
        named = getattr(spec, "func", spec)  # see through functools.partial
        return Function(getattr(named, "__name__", type(named).__name__), spec)
    name, function = str(spec).rpartition(":")[2], load_named(str(spec))
    if not callable(function):
        raise InputError(f"{spec} is not a function, but {function!r:.60}.")
    return Function(name, function)


def load_named(spec: str) -> Any:
    """The object that `file.py:name`, or a built-in name, stands for."""
    if spec.startswith("<from Python"):
        raise InputError(f"This run was given {spec}. Resume it from Python, with the same functions.")
    file, _, name = spec.rpartition(":")
    module = import_file(Path(file).absolute()) if file else importlib.import_module(BUILT_IN_PACKAGE)
    known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    if file and not hasattr(module, name):
        raise InputError(f"{file} has no function or class '{name}'.{suggest(name, known)}")
    if not file and name not in known:
        raise InputError(
            f"'{name}' is not a built-in function.{suggest(name, known)} Built in are {', '.join(sorted(known))}. "
            "Name one of your own as file.py:function."
        )
    return getattr(module, name)
