"""Reach rewards, metrics and tasks by name, built in or from a user's file, and call them by keyword."""

import copy
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grpo.errors import InputError, suggest, user_traceback
from grpo.user_files import import_file, import_module

BUILT_IN_PACKAGE = "grpo_rewards"
KEYWORDS = ("prompts", "completions", "completion_ids", "tokenizer", "step")  # what a reward gets besides the columns
# It gets these too, unless a column has the name.
OPTIONAL_KEYWORDS = ("trainer_state", "log_metric", "log_extra", "completion_mask", "environments")
VERL_PARAMETERS = {"solution_str", "ground_truth"}
SECRET_NAME = re.compile(
    r"password|secret|authorization|(?:api|access|openai)[_-]?key|^(?:(?:access|auth|api|hf|hub|github)_)?token$", re.I
)

# A factory may load a model, so it is called once. It is kept beside its result, so that its id stays its own.
_made: dict[tuple[int, str], tuple[Any, Callable[..., Any]]] = {}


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
    """`spec` is a callable, a name as `load_named` takes it, or `{name, args}` with either as its name."""
    target, arguments = split_spec(spec)
    function = target if callable(target) else load_named(str(target))
    if not callable(function):
        raise InputError(f"{target} is not a function, but {function!r:.60}.")
    named = getattr(function, "func", function)  # see through functools.partial
    name = getattr(named, "__name__", type(named).__name__) if callable(target) else str(target).rpartition(":")[2]
    if arguments is not None or inspect.isclass(function):
        key = (id(function), json.dumps(arguments, sort_keys=True, default=id))
        if key not in _made:
            _made[key] = function, _with_arguments(name, function, arguments or {})
        function = _made[key][1]
    return Function(name, _from_verl(function) if _parameters(function) >= VERL_PARAMETERS else function)


def load_factory(spec: Any) -> Callable[[], Any]:
    """As `load_function`, for a class or function that is to be called many times, each time with its args."""
    target, arguments = split_spec(spec)
    factory = target if callable(target) else load_named(str(target))
    if not callable(factory):
        raise InputError(f"{target} is not a class or a function, but {factory!r:.60}.")
    return partial(factory, **arguments or {})


def is_model(spec: Any) -> bool:
    """Whether a reward is a model: a torch module, a hub name or a folder."""
    target = split_spec(spec)[0]
    if isinstance(target, str | os.PathLike):
        name = os.fspath(target)
        return ("/" in name and ":" not in name and not name.endswith(".py")) or is_model_folder(name)
    return "torch" in sys.modules and isinstance(target, sys.modules["torch"].nn.Module) and hasattr(target, "config")


def is_model_folder(name: str) -> bool:
    return os.path.isfile(os.path.join(name, "config.json"))


def required_columns(spec: Any) -> set[str]:
    """Those that a reward cannot do without."""
    return set() if is_model(spec) else set(load_function(spec).required()) - {*KEYWORDS, *OPTIONAL_KEYWORDS}


def copied(value: Any) -> Any:
    """A copy that a function may edit. Only containers are copied: a row may hold an object that cannot be."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()} if type(value) is dict else copy.copy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value.copy() if type(value).__name__ == "ndarray" else value


def load_named(spec: str) -> Any:
    """The object that `file.py:name`, `package.module:name` or a built-in name stands for."""
    if spec.startswith("<from Python"):
        raise InputError(f"This run was given {spec}. Resume it from Python, with the same functions.")
    source, _, name = spec.rpartition(":")
    if not source:
        module = importlib.import_module(BUILT_IN_PACKAGE)
    elif source.endswith(".py") or not all(part.isidentifier() for part in source.split(".")):
        module = import_file(Path(source).absolute())
    else:
        module = import_module(source)
    known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    if source and not hasattr(module, name):
        raise InputError(f"{source} has no function or class '{name}'.{suggest(name, known)}")
    if not source and name not in known:
        raise InputError(
            f"'{name}' is not a built-in function.{suggest(name, known)} Built in are {', '.join(sorted(known))}. "
            "Name one of your own as file.py:function."
        )
    return getattr(module, name)


def split_spec(spec: Any) -> tuple[Any, dict[str, Any] | None]:
    if not isinstance(spec, Mapping):
        return spec, None
    arguments = spec.get("args") or {}
    if spec.keys() - {"args"} != {"name"} or not isinstance(arguments, Mapping):
        raise InputError(f"A function with arguments has the keys `name` and `args`, a mapping. This has {list(spec)}.")
    if secret := next(filter(SECRET_NAME.search, _names_in(arguments)), None):
        raise InputError(f"Settings are saved with the run, so `args` takes no {secret}. Read it from the environment.")
    return spec["name"], dict(arguments)


def _names_in(arguments: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        yield str(name)
        if isinstance(value, Mapping):
            yield from _names_in(value)


def _parameters(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # a built-in of Python's
        return set()


def _with_arguments(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """A reward gets the arguments with each call. A class or a factory gets them once, and gives the reward."""
    if not inspect.isclass(function) and _parameters(function) & {"completions", "completion_ids", *VERL_PARAMETERS}:
        return partial(function, **arguments)
    try:
        made = function(**arguments)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot make '{name}' from the args {list(arguments)}:\n{user_traceback(error)}") from None
    if not callable(made):
        raise InputError(f"'{name}' was called with its args, and gave {made!r:.60}. It must give a function.")
    return made


def _from_verl(compute_score: Callable[..., Any]) -> Callable[..., list[Any]]:
    """verl calls a reward once for each completion, and its rows keep the answer in `reward_model`."""
    parameters = _parameters(compute_score)

    def score(completion: Any, row: dict[str, Any]) -> Any:
        known = row | (row["reward_model"] if isinstance(row.get("reward_model"), dict) else {})
        if (column := next(filter(known.__contains__, ("ground_truth", "answer", "solution")), None)) is None:
            raise InputError("A reward in verl's form needs the column ground_truth, answer or solution. Add one.")
        keywords = {name: row.get(name) for name in ("data_source", "extra_info") if name in parameters}
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        result = compute_score(solution_str=text, ground_truth=known[column], **keywords)
        return result["score"] if isinstance(result, dict) else result

    def reward(completions: list[Any], **keywords: Any) -> list[Any]:
        columns = {name: values for name, values in keywords.items() if isinstance(values, list)}
        rows = [{name: values[index] for name, values in columns.items()} for index in range(len(completions))]
        return list(map(score, completions, rows))

    return reward
