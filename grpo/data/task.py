"""A task is a `prepare` function and the optional attributes that it may offer. docs/rewards.md describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from grpo.config.recipe import Config
from grpo.errors import InputError
from grpo.functions import Function, load_function
from grpo.types import Row

NO_REWARD = "No reward is named. Set `rewards`, to built-in names or file.py:function."


@dataclass(frozen=True)
class Task:
    """A `prepare` function with its optional attributes. Each default applies if the function lacks the attribute."""

    function: Function | None = None
    columns: Sequence[str] = ()
    required_columns: Sequence[str] = ()  # those of `columns` by which its rows are recognised
    made_from: Sequence[tuple[str, str]] = ()  # pairs of a column that it makes and the column that this needs
    default_rewards: Sequence[Any] = ()
    why_left_out: Callable[[Row], str] = lambda row: "left out by prepare"
    # For `grpo generate`:
    request: Callable[..., Row] | None = None
    split_text: Callable[[str], list[str]] = lambda text: [text]
    result: Callable[[str, bool], str] = lambda completion, unfinished: completion
    finish: Callable[[str, Row], str] = lambda result, row: result
    reference_free_rewards: Sequence[Any] | None = None
    misses: Callable[[str, Row], bool] = lambda completion, row: False
    # For `grpo eval`:
    completion: Callable[[str], str] = lambda text: text
    baselines: Callable[[Row], dict[str, str]] = lambda row: {}


def load_task(prepare: Any) -> Task:
    if prepare is None:
        return Task()
    function = load_function(prepare)
    optional = [field.name for field in fields(Task) if field.name != "function"]
    return Task(function, **{name: getattr(function.call, name) for name in optional if hasattr(function.call, name)})


def with_default_rewards(config: Config) -> Config:
    if config.rewards:
        return config
    rewards = load_task(config.prepare).default_rewards
    if not rewards and config.environment_factory is None:  # an environment may have `get_reward`
        raise InputError(NO_REWARD)
    return config.replace(rewards=list(rewards), reward_weights=None)
