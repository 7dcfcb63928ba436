"""Call a reward, a metric, a task or a tool by keyword, whichever form the user wrote it in."""

import copy
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo.errors import InputError, user_traceback
from grpo.specs import Spec
from grpo.verl import BATCH_PARAMETERS, SINGLE_PARAMETERS, from_verl

KEYWORDS = ("prompts", "completions", "completion_ids", "tokenizer", "step")  # what a reward gets besides the columns
# A reward also gets these. If the data has a column of the same name, the reward gets that column instead.
OPTIONAL_KEYWORDS = ("trainer_state", "log_metric", "log_extra", "completion_mask", "environments", "agent_results")
AGENT_KEYWORDS = ("base_url", "api_key", "model", "prompt")  # what an agent gets besides the columns
REWARD_PARAMETERS = ("completions", "completion_ids", *SINGLE_PARAMETERS, *BATCH_PARAMETERS)

# A factory may load a model, so its result is cached. The entry holds the factory too, so that its id is not reused.
_factory_results: dict[tuple[int, str], tuple[Any, Callable[..., Any]]] = {}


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


def load_function(value: Any, keywords: Collection[str] = REWARD_PARAMETERS) -> Function:
    """Load the function that a spec names, with its `args` applied. One that takes none of `keywords` is a factory."""
    spec = Spec.of(value)
    function = spec.load_callable()
    if spec.arguments is not None or inspect.isclass(function):
        key = (id(function), json.dumps(spec.arguments, sort_keys=True, default=id))
        if key not in _factory_results:
            made = _with_arguments(spec.name, function, spec.arguments or {}, keywords)
            _factory_results[key] = (function, made)
        _, function = _factory_results[key]
    return Function(spec.name, from_verl(function, _parameters(function)))


@contextmanager
def forgetting_instances() -> Iterator[None]:
    """On exit, drop the cached results of classes and factories, so that the next run makes its own."""
    try:
        yield
    finally:
        _factory_results.clear()


def required_columns(reward: Any) -> set[str]:
    required = [] if Spec.of(reward).is_model else load_function(reward).required()
    return set(required) - {*KEYWORDS, *OPTIONAL_KEYWORDS}


def copied(value: Any) -> Any:
    """Return a copy that a function may edit. Only containers are copied, as other objects may not allow it."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()} if type(value) is dict else copy.copy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value.copy() if type(value).__name__ == "ndarray" else value


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some Python built-ins have no signature
        return {}


def _with_arguments(
    name: str, function: Callable[..., Any], arguments: dict[str, Any], keywords: Collection[str]
) -> Callable[..., Any]:
    """Bind the arguments to a function. A class or a factory is instead called with them, and returns the function."""
    if not inspect.isclass(function) and _parameters(function).keys() & keywords:
        return partial(function, **arguments)
    try:
        made = function(**arguments)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot make '{name}' from the args {list(arguments)}:\n{user_traceback(error)}") from None
    if not callable(made):
        raise InputError(f"'{name}' was called with its args, and gave {made!r:.60}. It must give a function.")
    return made
