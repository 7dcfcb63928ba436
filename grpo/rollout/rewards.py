"""Call reward functions as TRL does, and check what they return."""

import asyncio
import inspect
import math
import statistics
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from threading import Thread
from typing import Any

from grpo.data.chat import PromptBuilder, as_completion
from grpo.data.dataset import Example
from grpo.errors import InputError, RewardError
from grpo.functions import Function, load_function
from grpo.model.packing import Ids

Score = float | None


@dataclass(frozen=True)
class Answer:
    """One completion of one row."""

    example: Example
    text: str
    token_ids: Ids


@dataclass
class Scores:
    parts: dict[str, Score] = field(default_factory=dict)  # unweighted, by function
    total: Score = None  # None where no function gave a number
    not_finite: list[str] = field(default_factory=list)  # the functions whose NaN or infinity was dropped


class Scorer:
    def __init__(self, specs: Sequence[Any], weights: Sequence[float] | None, prompts: PromptBuilder) -> None:
        self.prompts = prompts
        self.functions: dict[str, Function] = {}
        for function in map(load_function, specs):
            taken = function.name in self.functions
            self.functions[f"{function.name}_{len(self.functions) + 1}" if taken else function.name] = function
        self.weights = dict(zip(self.functions, weights or [1.0] * len(specs), strict=True))

    def trial_answer(self, example: Example) -> Answer:
        """The row's demonstration, for a call before the model loads."""
        return self.answer(example, str(example.row.get("demonstration") or "trial"))

    def answer(self, example: Example, text: str) -> Answer:
        return Answer(example, text, self.prompts.encode_demonstration(example.row["prompt"], text))

    def score(self, answers: list[Answer], step: int) -> list[Scores]:
        scores = [Scores() for _ in answers]
        for name in self.functions if answers else ():
            values = _one_each(name, self._call(name, answers, step), len(answers))
            for own, value in zip(scores, values, strict=True):
                total = (own.total or 0.0) + self.weights[name] * (value or 0.0)
                if not math.isfinite(total):
                    own.not_finite.append(name)
                    value = None
                own.parts[name] = value
                own.total = own.total if value is None else total
        return scores

    def measure(self, answers: list[Answer], step: int) -> dict[str, Score]:
        """Each function's mean. A function may instead return named figures for all the answers together."""
        figures: dict[str, Score] = {}
        for name in self.functions:
            result = self.apply(name, answers, step)
            figures |= result if isinstance(result, dict) else {name: mean(result)}
        return figures

    def apply(self, name: str, answers: list[Answer], step: int) -> list[Score] | dict[str, Score]:
        result = self._call(name, answers, step)
        if isinstance(result, dict):
            return dict(zip(map(str, result), _one_each(name, list(result.values()), len(result)), strict=True))
        return _one_each(name, result, len(answers))

    def _call(self, name: str, answers: list[Answer], step: int) -> Any:
        try:
            return self._invoke(self.functions[name], answers, step)
        except InputError:
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(error)[:1] + traceback.format_exception(error)[3:])
        locations = list(dict.fromkeys(answer.example.location for answer in answers))
        where = f"one of {', '.join(locations)}"
        for location in locations:  # the call held many rows; find one that fails alone
            try:
                self._invoke(
                    self.functions[name], [answer for answer in answers if answer.example.location == location], step
                )
            except Exception:
                where = location
                break
        raise RewardError(f"The function '{name}' raised on {where}, at step {step}:\n{trace.rstrip()}")

    def _invoke(self, function: Function, answers: list[Answer], step: int) -> Any:
        rows = [answer.example.row for answer in answers]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        keywords = {column: [row.get(column) for row in rows] for column in columns}
        passed: dict[str, Any] = {
            "prompts": keywords["prompt"],
            "completions": [as_completion(answer.example.row["prompt"], answer.text) for answer in answers],
            "completion_ids": [list(answer.token_ids) for answer in answers],
            "tokenizer": self.prompts.tokenizer,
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
        return (
            asyncio.run_coroutine_threadsafe(result, _event_loop()).result() if inspect.iscoroutine(result) else result
        )


def mean(values: Sequence[Score]) -> Score:
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.mean(numbers) if numbers else None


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
