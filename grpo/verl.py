"""Adapt rewards in verl's two forms: one completion for each call, or a batch with plural parameters."""

import asyncio
from collections.abc import Callable, Mapping
from inspect import Parameter, iscoroutinefunction
from typing import Any

from grpo.errors import InputError

SINGLE_PARAMETERS = {"solution_str", "ground_truth"}
BATCH_PARAMETERS = {"solution_strs", "ground_truths"}
VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


def from_verl(compute_score: Callable[..., Any], parameters: Mapping[str, Parameter]) -> Callable[..., Any]:
    """Return the reward in TRL's form, or the function as it is if its `parameters` are not verl's."""
    is_batch = parameters.keys() >= BATCH_PARAMETERS
    if not is_batch and not parameters.keys() >= SINGLE_PARAMETERS:
        return compute_score
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(keywords: dict[str, Any]) -> Any:
        """Pass what the function takes. Where the row has no value, the function's own default stays."""
        defaults = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
        given = {name: value for name, value in keywords.items() if value is not None or name not in defaults}
        return compute_score(**{name: value for name, value in given.items() if takes_any or name in parameters})

    def reward(completions: list[Any], completion_ids: list[list[int]], tokenizer: Any, **keywords: Any) -> Any:
        columns = {name: values for name, values in keywords.items() if isinstance(values, list)}
        cases = []
        for index, (completion, ids) in enumerate(zip(completions, completion_ids, strict=True)):
            row = {name: values[index] for name, values in columns.items()}
            cases.append(_keywords(_solution(completion, ids, tokenizer), row))
        if is_batch:
            results = call({f"{name}s": [case[name] for case in cases] for name in VERL_KEYWORDS})
        else:
            results = list(map(call, cases))
        return _awaited_scores(results, is_batch) if iscoroutinefunction(compute_score) else _scores(results)

    return reward


def _scores(results: Any) -> list[Any]:
    return [result["score"] if isinstance(result, dict) else result for result in results]


async def _awaited_scores(calls: Any, is_batch: bool) -> list[Any]:
    return _scores(await (calls if is_batch else asyncio.gather(*calls)))


def _solution(completion: Any, token_ids: list[int], tokenizer: Any) -> str:
    """Return all that followed the prompt as one text, with an episode's tool calls, results and reasoning."""
    if isinstance(completion, str):
        return completion
    if len(completion) == 1 and completion[0].keys() <= {"role", "content"}:
        return completion[0]["content"]
    return tokenizer.decode(token_ids, skip_special_tokens=True)


def _keywords(solution: str, row: dict[str, Any]) -> dict[str, Any]:
    reward_model = row.get("reward_model")  # verl's own column, which holds the ground truth
    known = row | reward_model if isinstance(reward_model, dict) else row
    columns = [name for name in ("ground_truth", "answer", "solution") if name in known]
    if not columns:
        raise InputError("A reward in verl's form needs the column ground_truth, answer or solution. Add one.")
    values = (row.get("data_source"), solution, known[columns[0]], row.get("extra_info"))
    return dict(zip(VERL_KEYWORDS, values, strict=True))
