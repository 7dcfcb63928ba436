"""Show a reward whole groups, even where fewer completions were sampled, as in an evaluation.

A reward may compare a prompt's completions by cutting its batch into runs of `num_generations`. So a smaller group is
filled up with repeats, and each completion takes the score of its first copy. With runs of 4:

    groups   a b | c d
    shown    a b a b | c d c d
    order    0 1 0 1   2 3 2 3
"""

import inspect
import math
from collections.abc import Sequence
from typing import TypeVar

from grpo.functions import Function
from grpo.specs import BUILT_IN_PACKAGE, Spec
from grpo.types import Group
from grpo.verl import SINGLE_PARAMETERS

Value = TypeVar("Value")


def may_compare(spec: Spec, function: Function) -> bool:
    """Return whether a completion's score may depend on the others in the call. Only such a reward gets repeats."""
    if spec.is_model:
        return False
    named = spec.load()
    is_built_in = str(getattr(named, "__module__", "")).partition(".")[0] == BUILT_IN_PACKAGE
    is_verls = inspect.signature(named).parameters.keys() >= SINGLE_PARAMETERS
    says_so = any(getattr(code, "scores_alone", False) for code in (named, function.call))
    return not (is_built_in or is_verls or says_so)


def filled_order(groups: list[Group], run_length: int) -> list[int]:
    """Return, for each place in a call, the index of its rollout among those of all the groups."""
    order: list[int] = []
    start = 0
    for group in groups:
        count = len(group.rollouts)
        places = math.ceil(count / run_length) * run_length
        order += [start + place % count for place in range(places)]
        start += count
    return order


def first_copies(values: Sequence[Value], order: Sequence[int]) -> list[Value]:
    """Return one of a call's values for each rollout."""
    by_rollout: dict[int, Value] = {}
    for index, value in zip(order, values, strict=True):
        by_rollout.setdefault(index, value)
    return list(by_rollout.values())
