"""Give a raw row the column names that the task and the rewards use, and then its prompt."""

import re
from collections.abc import Iterable
from typing import Any

from grpo.config.shared import EpisodeConfig, PromptConfig
from grpo.data.columns import Columns
from grpo.data.messages import is_message, spelt_messages
from grpo.data.task import Task
from grpo.errors import InputError, user_traceback
from grpo.functions import Function
from grpo.images.files import files_in, opened
from grpo.types import Row

MESSAGE_COLUMNS = ("prompt", "demonstration", "demonstration_prompt")


def task_columns(
    task: Task, settings: PromptConfig, prompt_column: str | None, asked: Iterable[str] = (), *, has_tower: bool
) -> Columns:
    """Return the columns to read: the task's, the questions', and those that rewards and metrics have `asked` for."""
    questions = [prompt_column] if prompt_column else []
    needed = task.columns if task.function else [prompt_column or "prompt"]
    wanted = {*task.columns, *asked, *questions}
    return Columns(wanted, settings.columns, settings.fill_columns, needed, has_tower=has_tower)


class _MissingColumn(KeyError):
    """The key was looked up in the row itself, and not in some other mapping of the user's."""


class _RawRow(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _MissingColumn(key)


class Preparer:
    """Applies `dataset_prompt_column`, a task's function and `system_prompt`. The row's own columns are always kept."""

    def __init__(
        self,
        function: Function | None,
        system_prompt: str | None,
        prompt_column: str | None,
        episodes: EpisodeConfig,
        *,
        parses_messages: bool = True,
    ) -> None:
        self.parses_messages = parses_messages
        self.function = function
        self.prompt_column = prompt_column
        self.episodes = episodes
        function_takes_it = system_prompt is not None and function and function.accepted(["system_prompt"])
        self.options = {"system_prompt": system_prompt} if function_takes_it else {}
        self.system_prompt = None if function_takes_it else system_prompt

    def __call__(self, location: str, row: Row) -> Row | None:
        if self.prompt_column and self.prompt_column in row:
            row = row | {"prompt": _as_question(self._parsed(location, row, self.prompt_column))}
        if self.function:
            prepared = self._call(self.function, location, row)
            if prepared is None:
                return None
            row = row | prepared
        for column in MESSAGE_COLUMNS:
            if isinstance(row.get(column), str):
                row = row | {column: self._parsed(location, row, column)}
        if "prompt" not in row and self.episodes.environment_factory is not None:
            row = row | {"prompt": [{"role": "user", "content": ""}]}  # for `reset` to fill
        _check_prompt(location, row)
        prompt = row["prompt"]
        if self.system_prompt is None:
            return row | {"prompt": _as_question(prompt)} if self.episodes.is_multi_turn else row
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [turn for turn in turns if turn["role"] != "system"]
        return row | {"prompt": [{"role": "system", "content": self.system_prompt}, *turns]}

    def _call(self, function: Function, location: str, row: Row) -> Row | None:
        """Call the task's function on a row, with its images opened, and turn any failure into an `InputError`."""
        try:
            has_images = next(files_in(row), None)
            prepared = function.call(_RawRow(opened(row) if has_images else row), **self.options)
        except _MissingColumn as error:
            raise InputError(
                f"{location}: prepare '{function.name}' needs the column {error}, and the row has {list(row)}. Add it, "
                "or use the `columns` or `fill_columns` setting."
            ) from None
        except LookupError as error:  # such an error's message is only the key or the index
            trace = user_traceback(error)
            raise InputError(f"{location}: prepare '{function.name}' failed on {list(row)}:\n{trace}") from None
        except SystemExit:
            raise InputError(f"{location}: prepare '{function.name}' called exit().") from None
        except Exception as error:
            raise InputError(f"{location}: prepare '{function.name}' failed: {error}") from None
        if prepared is not None and not isinstance(prepared, dict):
            raise InputError(f"{location}: prepare '{function.name}' must return a row or None, not {prepared!r}.")
        return prepared

    def _parsed(self, location: str, row: Row, column: str) -> Any:
        try:
            return spelt_messages(row[column]) if self.parses_messages else row[column]
        except ValueError as error:
            raise InputError(
                f"{location}: '{column}' is text that spells a list of messages, but {error}. Write it as JSON, or "
                "save real lists as JSON Lines or Parquet. If it is meant as text, make it the content of a message."
            ) from None


def _as_question(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) and value else value


def _check_prompt(location: str, row: Row) -> None:
    if "prompt" not in row:
        raise InputError(
            f"{location} has no 'prompt' column, only {list(row)}. Add one, name its questions with "
            "`dataset_prompt_column`, or set `prepare` to make it."
        )
    prompt = row["prompt"]
    if _is_prompt(prompt):
        return
    medium = re.search(r"'type': '(?:input_)?(video|audio)", repr(prompt))
    if medium:
        raise InputError(f"{location}: the prompt holds {medium[1]}, which is not supported. Remove that part.")
    raise InputError(
        f"{location}: 'prompt' must be text, or messages with a role and with text or images as content: {prompt!r:.80}"
    )


def _is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt)))
