"""Prompt a model as its task did in training, and find the result in its completion."""

from itertools import repeat
from typing import Any

from grpo.config.recipe import Config
from grpo.data.images import NO_TOWER, checked_file, with_images
from grpo.data.prepare import Preparer, task_columns
from grpo.data.task import load_task
from grpo.errors import ImageError, InputError
from grpo.functions import Function, required_columns
from grpo.images.files import ImageFile, files_in
from grpo.readers.image_values import IMAGE_COLUMNS, is_empty, map_column, map_messages
from grpo.types import Example, Row


class Prompter:
    def __init__(self, config: Config, *, raw: bool, uses_chat: bool, has_tower: bool, images: Any = None) -> None:
        """Set up the task, unless `raw`. With `uses_chat`, a text prompt goes through the chat template.

        `images` are shown with each prompt that has none of its own.
        """
        self.config = config
        self.has_tower = has_tower
        if images is not None and not has_tower:
            raise ImageError(NO_TOWER)
        self.images = map_column(checked_file, images)
        task = load_task(None if raw else config.prepare)
        self.task = task
        self.uses_chat = uses_chat and not raw and not task.continues_text
        system_prompt = None if raw else config.system_prompt
        prompt_column = config.dataset_prompt_column
        self.columns = task_columns(task, config, prompt_column, has_tower=has_tower)
        if task.function and task.request:
            request = Function(task.function.name, task.request)
            self.prepare_row = Preparer(request, system_prompt, None, config)
            self.prepare_text = self.prepare_row
        else:
            self.prepare_row = Preparer(task.function, system_prompt, prompt_column, config)
            self.prepare_text = Preparer(None, system_prompt, None, config)

    def example(self, location: str, row: Row) -> Example:
        """Prepare a row for sampling. Plain text arrives as a row whose only column is `prompt`."""
        if row.keys() == {"prompt"}:
            prepared = self._prepared_text(location, row)
        else:
            prepared = self.prepare_row(location, self.columns(location, row))
        if prepared is None:
            raise InputError(f"{location}: prepare leaves this row out, so there is no prompt. Remove the row.")
        if isinstance(prepared["prompt"], str) and self.uses_chat:
            prepared = prepared | {"prompt": [{"role": "user", "content": prepared["prompt"]}]}
        if self.images and not _has_images(prepared):
            prepared = prepared | {"images": self.images}
        return Example(location, with_images(location, prepared, has_tower=self.has_tower))

    def _prepared_text(self, location: str, row: Row) -> Row | None:
        """Prepare plain text. A `prepare` without `request` gets it in the column where a training row has its text."""
        if self.task.function is None or self.task.request:
            return self.prepare_text(location, self.columns.defaults | row)
        copies = [name for name, source in self.config.columns.items() if source == "prompt"]
        names = filter(None, ["prompt", self.config.dataset_prompt_column, *copies])
        try:
            return self.prepare_row(location, self.columns.defaults | dict.fromkeys(names, row["prompt"]))
        except InputError as error:
            raise InputError(
                f"{error}\nPlain text is the column `prompt`, and `--columns NAME=prompt` gives it another name. To "
                "send the text as it is, give `--prepare none`."
            ) from None

    def result(self, completion: str, row: Row, *, unfinished: bool = False) -> str:
        return self.task.finish(self.task.result(completion, unfinished), row)

    def reference_free_rewards(self, row: Row) -> list[tuple[Any, float]]:
        """Return the rewards that can score a completion of this row, with their weights."""
        if self.task.reference_free_rewards is not None:
            return [(spec, 1.0) for spec in self.task.reference_free_rewards]
        weighted = zip(self.config.rewards, self.config.reward_weights or repeat(1.0), strict=False)
        return [(spec, weight) for spec, weight in weighted if required_columns(spec) <= row.keys()]


def _has_images(row: Row) -> bool:
    in_columns = not all(is_empty(row.get(name)) for name in IMAGE_COLUMNS)
    return in_columns or any(files_in(map_messages(ImageFile.of, row["prompt"])))
