"""Call reward functions as TRL does, and check what they return."""

import copy
import math
import os
import signal
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from grpo.errors import InputError, Interrupted, RewardError, user_traceback
from grpo.functions import Function, load_function
from grpo.rollout.reward_logs import RewardLogs, TrainerState
from grpo.rollout.watchdog import TimedOut, call_watched
from grpo.types import Group, Rollout, Score


class Scorer:
    def __init__(
        self, specs: Sequence[Any], weights: Sequence[float] | None, tokenizer: Any, timeout: float | None = None
    ) -> None:
        self.tokenizer, self.timeout = tokenizer, timeout
        self.total_steps = self.steps_per_epoch = 1  # a run sets them, once it knows its data
        self.functions: dict[str, Function] = {}
        for function in map(load_function, specs):
            taken = function.name in self.functions
            self.functions[f"{function.name}_{len(self.functions) + 1}" if taken else function.name] = function
        self.weights = dict(zip(self.functions, weights or [1.0] * len(specs), strict=True))

    def score(self, groups: list[Group], step: int) -> list[Group]:
        """The same groups, with each rollout's rewards."""
        if not groups:
            return []
        logs = RewardLogs(_num_rollouts(groups))
        columns = {name: _one_each(name, self._call(name, groups, step, logs), logs.count) for name in self.functions}
        scored = (
            self._with_rewards(logs.attached_to(rollout, index), {name: columns[name][index] for name in columns})
            for index, rollout in enumerate(rollout for group in groups for rollout in group.rollouts)
        )
        return [Group(group.example, [next(scored) for _ in group.rollouts]) for group in groups]

    def measure(self, groups: list[Group], step: int) -> dict[str, Score]:
        """Each function's mean. A function may instead return named metrics for all the rollouts together."""
        metrics: dict[str, Score] = {}
        for name in self.functions:
            result = self.apply(name, groups, step)
            metrics |= result if isinstance(result, dict) else {name: mean(result)}
        return metrics

    def apply(self, name: str, groups: list[Group], step: int) -> list[Score] | dict[str, Score]:
        result = self._call(name, groups, step, RewardLogs(_num_rollouts(groups)))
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

    def _call(self, name: str, groups: list[Group], step: int, logs: RewardLogs) -> Any:
        try:
            return self._invoke(name, groups, step, logs)
        except TimedOut as error:
            raise RewardError(
                f"The function '{name}' did not return within reward_timeout ({self.timeout:g} s), on rank "
                f"{os.environ.get('RANK', 0)} at step {step}, for {_rows_of(groups)}. Give its work a time limit of "
                f"its own, or raise reward_timeout. It was here:\n{user_traceback(error)}"
            ) from None
        except BaseException as error:
            if not _is_the_functions_fault(error):
                raise
            trace = user_traceback(error)
        location = self._find_row(name, groups, step)
        raise RewardError(f"The function '{name}' raised on {location}, at step {step}:\n{trace}")

    def _find_row(self, name: str, groups: list[Group], step: int) -> str:
        """The failed call held many rows. This looks for one that fails alone."""
        for group in groups:
            try:
                self._invoke(name, [group], step, RewardLogs(len(group.rollouts)))
            except BaseException as error:
                if not _is_the_functions_fault(error):
                    raise
                return group.example.location
        return f"one of {_rows_of(groups)}"

    def _invoke(self, name: str, groups: list[Group], step: int, logs: RewardLogs) -> Any:
        function = self.functions[name]
        rows = [group.example.row for group in groups for _ in group.rollouts]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        keywords: dict[str, Any] = {column: [row.get(column) for row in rows] for column in columns}
        passed: dict[str, Any] = {
            "prompts": keywords["prompt"],
            "completions": [
                rollout.text if isinstance(row["prompt"], str) else rollout.messages
                for row, rollout in zip(rows, rollouts, strict=True)
            ],
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
            "tokenizer": self.tokenizer,
            "step": step,
        }
        if hidden := passed.keys() & keywords.keys():
            raise InputError(f"The column '{min(hidden)}' has the name of a keyword that rewards are given. Rename it.")
        finished = rollouts[0].policy_version
        state = TrainerState(finished, self.total_steps, finished / self.steps_per_epoch)
        keywords = (
            {"trainer_state": state, "log_metric": logs.log_metric, "log_extra": logs.log_extra} | keywords | passed
        )
        if missing := [column for column in function.required() if column not in keywords]:
            raise InputError(
                f"The function '{function.name}' needs the column '{missing[0]}', which the data lacks. "
                f"Its columns are {', '.join(columns)}."
            )
        arguments = {keyword: _copied(keywords[keyword]) for keyword in function.accepted(keywords)}
        return call_watched(name, partial(function.call, **arguments), self.timeout)


def _is_the_functions_fault(error: BaseException) -> bool:
    """Generated code that a grader runs may raise anything, `exit()` and KeyboardInterrupt included."""
    if isinstance(error, KeyboardInterrupt):  # while the trainer listens for Ctrl-C, that arrives as `Interrupted`
        return signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    return not isinstance(error, InputError | Interrupted)


def _rows_of(groups: list[Group]) -> str:
    locations = list(dict.fromkeys(group.example.location for group in groups))
    return ", ".join(locations[:8]) + (f" and {len(locations) - 8} more" if locations[8:] else "")


def mean(values: Sequence[Score]) -> Score:
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.mean(numbers) if numbers else None


def _num_rollouts(groups: list[Group]) -> int:
    return sum(len(group.rollouts) for group in groups)


def _one_each(name: str, result: Any, count: int) -> list[Score]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if callable(values):
        raise RewardError(f"'{name}' returned a function. Name a factory as a mapping, with `name` and `args`.")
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


def _copied(value: Any) -> Any:
    """A copy that a function may edit. Only containers are copied: a row may hold an object that cannot be."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()} if type(value) is dict else copy.copy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
