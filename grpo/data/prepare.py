"""Give a raw row the column names that the task and the rewards use, and then its prompt."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from grpo.config.shared import EpisodeConfig, PromptConfig
from grpo.data.messages import is_message, spelt_messages
from grpo.data.task import Task
from grpo.errors import InputError, user_traceback
from grpo.functions import Function
from grpo.images.files import files_in, opened
from grpo.readers.image_values import IMAGE_COLUMNS, MEDIA_COLUMNS
from grpo.readers.tables import canonical
from grpo.types import Row

CORE_COLUMNS = ("prompt", "demonstration")
MESSAGE_COLUMNS = ("prompt", "demonstration", "demonstration_prompt", "teacher_prompt")


def filled(row: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the row with these values in the columns that it lacks or leaves empty."""
    if not values:
        return row
    return row | {name: value for name, value in values.items() if row.get(name) in (None, "")}


class Columns:
    """Renames and fills a row's columns. Only wanted names are respelt, and any other column keeps its name."""

    def __init__(
        self,
        wanted: Collection[str],
        mapping: dict[str, str],
        defaults: dict[str, str],
        needed: Collection[str] = (),
        *,
        has_tower: bool = False,
    ) -> None:
        self.has_tower = has_tower
        self.mapping = mapping
        self.defaults = defaults
        self.wanted = {*wanted, *CORE_COLUMNS, *defaults}
        if has_tower:
            self.wanted.update(IMAGE_COLUMNS)
        self.known = {*self.wanted, *mapping.values()}
        self.needed = {*needed, *mapping.values()}  # the columns that the prompt is made from
        self._sources = lru_cache(maxsize=256)(self._find_sources)

    @property
    def of_images(self) -> set[str]:
        """The names under which the data may hold its images."""
        return {*IMAGE_COLUMNS, *(self.mapping[name] for name in IMAGE_COLUMNS if name in self.mapping)}

    def __call__(self, location: str, row: dict[str, Any]) -> dict[str, Any]:
        try:
            sources = self._sources(tuple(row))
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
        if sources is not None:
            row = {name: row[source] for name, source in sources.items()}
        return filled(row, self.defaults)

    def _find_sources(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Map each new name to the row's own name for that column, or return None if nothing is renamed."""

        def find(wanted: str) -> str | None:
            if wanted in names:
                return wanted
            found = [name for name in names if canonical(str(name)) == canonical(wanted)]
            if len(found) > 1:
                raise ValueError(f"both '{found[0]}' and '{found[1]}' could be the column '{wanted}'. Rename one.")
            return found[0] if found else None

        respelt = {source: name for name in sorted(self.wanted) if (source := find(name))}
        sources = {respelt.get(name, name): name for name in names}
        for name, given in self.mapping.items():
            source = find(given)
            if source is None:
                raise ValueError(f"`columns` names '{given}', and the row has {list(names)}.")
            # `mapping` copies a column, but one that the model would be shown must lose its old name.
            old_name = respelt.get(source, source)
            if self.has_tower and old_name in MEDIA_COLUMNS and old_name not in self.mapping:
                sources.pop(old_name, None)
            sources[name] = source
        return None if all(name == source for name, source in sources.items()) else sources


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
        if "prompt" not in row and self.episodes.makes_prompts:
            row = row | {"prompt": [{"role": "user", "content": ""}]}  # for `reset` or the agent to fill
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
