"""A row to a row with a prompt."""

from typing import Any

from grpo.data.readers import Row
from grpo.errors import InputError
from grpo.functions import load_function


class Preparer:
    """Applies the `prepare` and `system_prompt` settings. The row's own columns are always kept."""

    def __init__(self, prepare: Any, system_prompt: str | None) -> None:
        self.function = None if prepare is None else load_function(prepare)
        task_takes_it = system_prompt is not None and self.function and self.function.accepted(["system_prompt"])
        self.options = {"system_prompt": system_prompt} if task_takes_it else {}
        self.system_prompt = None if task_takes_it else system_prompt

    def __call__(self, place: str, row: Row) -> Row | None:
        if self.function:
            try:
                prepared = self.function.call(dict(row), **self.options)
            except KeyError as error:
                raise InputError(
                    f"{place}: prepare '{self.function.name}' needs the column {error}, and the row has {list(row)}."
                ) from None
            except Exception as error:
                raise InputError(f"{place}: prepare '{self.function.name}' failed: {error}") from None
            if prepared is None:
                return None
            if not isinstance(prepared, dict):
                raise InputError(
                    f"{place}: prepare '{self.function.name}' must return a row or None, not {prepared!r}."
                )
            row = row | prepared
        if "prompt" not in row:
            raise InputError(f"{place} has no 'prompt' column, only {list(row)}. Add one, or set `prepare` to make it.")
        if not _is_prompt(prompt := row["prompt"]):
            raise InputError(
                f"{place}: 'prompt' must be text, or messages with a text role and content: {prompt!r:.80}"
            )
        if self.system_prompt is None:
            return row
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [turn for turn in turns if turn["role"] != "system"]
        return row | {"prompt": [{"role": "system", "content": self.system_prompt}, *turns]}


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list) and prompt:
        return all(
            isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
            for turn in prompt
        )
    return isinstance(prompt, str)
