"""Decide whether a command that names no recipe gets the default one, by looking at the first row of its data."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from grpo.config.arguments import Arguments
from grpo.config.files import find_config, read_settings
from grpo.config.parts import parts_of
from grpo.config.shared import SharedSettings
from grpo.config.translate import translate
from grpo.data.task import load_task
from grpo.errors import InputError
from grpo.readers.sources import Reader
from grpo.readers.tables import canonical

DEFAULT_RECIPE = "quickstart.yaml"


def default_settings() -> dict[str, Any]:
    return translate(read_settings(find_config(DEFAULT_RECIPE))).settings


def with_default_recipe(arguments: Arguments) -> Arguments:
    if arguments.recipe is not None:
        return arguments
    rows_have_prompts = _rows_have_prompts(translate(arguments.flags).settings)
    return replace(arguments, default_recipe=DEFAULT_RECIPE, rows_have_prompts=rows_have_prompts)


def _rows_have_prompts(flags: dict[str, Any]) -> bool:
    """Return whether the first row has a prompt, and not the columns that the default task makes one from."""
    if "prepare" in flags or not flags.get("data"):
        return False
    if flags.get("dataset_prompt_column") or flags.get("environment_factory"):
        return True
    task_columns = load_task(default_settings().get("prepare")).columns
    with suppress(InputError, StopIteration):  # loading the data will report the error
        part = parts_of(flags["data"], flags.get("dataset_config"), flags.get("dataset_train_split"))[0]
        streaming = str(flags.get("dataset_streaming")).lower() == "true"
        known, encoding = {"prompt", *task_columns}, flags.get("data_encoding")
        reader = Reader(known, encoding, config=part.config, split=part.split, streaming=streaming, image_columns=())
        renamed = SharedSettings(**{key: flags[key] for key in flags.keys() & {"columns", "fill_columns"}})
        first_row = next(reader.rows(part.path))[1]
        columns = {canonical(str(name)) for name in (*first_row, *renamed.columns, *renamed.fill_columns)}
        # One of the task's names, such as `type`, may be there by chance.
        return "prompt" in columns and len(columns & set(map(canonical, task_columns))) < 2
    return False
