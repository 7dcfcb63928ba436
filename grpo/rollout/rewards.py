"""Call reward functions as TRL does, and check what they return."""

import asyncio
import inspect
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from threading import Thread
from typing import Any

from grpo.errors import InputError, RewardError, user_traceback
from grpo.functions import Function, load_function
from grpo.types import Group, Rollout, Score


class Scorer:
    def __init__(self, specs: Sequence[Any], weights: Sequence[float] | None, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.functions: dict[str, Function] = {}
        for function in map(load_function, specs):
            taken = function.name in self.functions
            self.functions[f"{function.name}_{len(self.functions) + 1}" if taken else function.name] = function
        self.weights = dict(zip(self.functions, weights or [1.0] * len(specs), strict=True))

    def score(self, groups: list[Group], step: int) -> list[Group]:
        """The same groups, with each rollout's rewards."""
        if not groups:
            return []
        count = _num_rollouts(groups)
        columns = {name: _one_each(name, self._call(name, groups, step), count) for name in self.functions}
        rows = ({name: scores[index] for name, scores in columns.items()} for index in range(count))
        return [
            Group(group.example, [self._with_rewards(rollout, next(rows)) for rollout in group.rollouts])
            for group in groups
        ]

    def measure(self, groups: list[Group], step: int) -> dict[str, Score]:
        """Each function's mean. A function may instead return named metrics for all the rollouts together."""
        metrics: dict[str, Score] = {}
        for name in self.functions:
            result = self.apply(name, groups, step)
            metrics |= result if isinstance(result, dict) else {name: mean(result)}
        return metrics

    def apply(self, name: str, groups: list[Group], step: int) -> list[Score] | dict[str, Score]:
        result = self._call(name, groups, step)
        if isinstance(result, dict):
            return dict(zip(map(str, result), _one_each(name, list(result.values()), len(result)), strict=True))
        return _one_each(name, result, _num_rollouts(groups))

    def _with_rewards(self, rollout: Rollout, scores: dict[str, Score]) -> Rollout:
        total = None
        for name, score in scores.items():
            if score is None:
                continue
            new_total = (total or 0.0) + self.weights[name] * score
            if math.isfinite(new_total):
                total = new_total
            else:
                scores[name] = math.nan
        return replace(rollout, rewards=scores, reward=total)

    def _call(self, name: str, groups: list[Group], step: int) -> Any:
        try:
            return self._invoke(self.functions[name], groups, step)
        except InputError:
            raise
        except Exception as error:
            trace = user_traceback(error)
        raise RewardError(
            f"The function '{name}' raised on {self._find_row(name, groups, step)}, at step {step}:\n{trace}"
        )

    def _find_row(self, name: str, groups: list[Group], step: int) -> str:
        """The failed call held many rows. This looks for one that fails alone."""
        for group in groups:
            try:
                self._invoke(self.functions[name], [group], step)
            except Exception:
                return group.example.location
        return f"one of {', '.join(dict.fromkeys(group.example.location for group in groups))}"

    def _invoke(self, function: Function, groups: list[Group], step: int) -> Any:
        rows = [group.example.row for group in groups for _ in group.rollouts]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        keywords = {column: [row.get(column) for row in rows] for column in columns}
        passed: dict[str, Any] = {
            "prompts": keywords["prompt"],
            "completions": [
                rollout.text if isinstance(row["prompt"], str) else [dict(message) for message in rollout.messages]
                for row, rollout in zip(rows, rollouts, strict=True)
            ],
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
            "tokenizer": self.tokenizer,
            "step": step,
        }
        if hidden := passed.keys() & keywords.keys():
            raise InputError(f"The column '{min(hidden)}' has the name of a keyword that rewards are given. Rename it.")
        keywords |= passed
        if missing := [name for name in function.required() if name not in keywords]:
            raise InputError(
                f"The function '{function.name}' needs the column '{missing[0]}', which the data lacks. "
                f"Its columns are {', '.join(columns)}."
            )
        result = function.call(**{name: keywords[name] for name in function.accepted(keywords)})
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result


def mean(values: Sequence[Score]) -> Score:
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.mean(numbers) if numbers else None


def _num_rollouts(groups: list[Group]) -> int:
    return sum(len(group.rollouts) for group in groups)


def _one_each(name: str, result: Any, count: int) -> list[Score]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        got = f"1 {type(values).__name__}, not a list,"
    elif len(values) != count:
        got = f"{len(values)} scores"
    else:
        try:
            if not any(isinstance(value, str | bytes) for value in values):
                return [None if value is None else float(value) for value in values]
        except (TypeError, ValueError, OverflowError):
            pass
        got = f"{len(values)} values that are not all numbers ({values!r:.60})"
    raise RewardError(
        f"The function '{name}' returned {got} for {count} completions. Return a number or None for each."
    )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients that an async reward keeps are bound to it."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
