"""Choose the recipe of a command that names none, and how much of it applies, by its flags and its first row.

A command that says nothing of a task gets the quickstart. Any other gets the built-in task's recipe, or only its model.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from grpo.config.arguments import Arguments, Recipe
from grpo.config.dialects.trl import Translation
from grpo.config.files import read_settings, shipped_config
from grpo.config.parts import parts_of
from grpo.config.shared import PromptConfig
from grpo.data.task import Task, built_in_task, load_task
from grpo.errors import InputError
from grpo.readers.sources import Reader
from grpo.readers.tables import canonical
from grpo.specs import Spec, is_built_in

QUICKSTART = "quickstart.yaml"
# With any of these, a command has its own rows or its own way to make prompts.
TASK_KEYS = {"data", "prepare", "columns", "fill_columns", "dataset_prompt_column", "environment_factory", "agent"}
# These teach and measure what the recipe's own rewards pay for. Any `rewards` flag drops its weights.
WITH_ITS_REWARDS = ("warm_start_steps", "metrics")


def with_default_recipe(arguments: Arguments) -> Arguments:
    """Give arguments that name no recipe the shipped one. A local file of that name may be someone else's."""
    if arguments.recipe is not None:
        return arguments
    flags = arguments.flags.settings
    task = built_in_task()
    names_a_task = _names_a_task(flags, task.functions)
    path = shipped_config(task.recipe if names_a_task else QUICKSTART)
    settings = read_settings(path)
    remark = ""
    if names_a_task:
        settings, remark = _suitable_settings(settings, flags)
    return replace(arguments, recipe=Recipe(Translation(settings), "default", path, remark))


def _names_a_task(flags: dict[str, Any], task_functions: Collection[str]) -> bool:
    if flags.keys() & TASK_KEYS or str(flags.get("warm_start_steps") or 0) != "0":
        return True
    specs = [*_as_list(flags.get("rewards")), *_as_list(flags.get("metrics"))]
    return any(is_built_in(spec) and Spec.of(spec).target in task_functions for spec in specs)


def _as_list(specs: Any) -> list[Any]:
    if isinstance(specs, list | tuple):
        return list(specs)
    return [specs] if specs else []


def _suitable_settings(settings: dict[str, Any], flags: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return those of the recipe's settings that suit these flags, and why the others do not."""
    reason = _why_the_task_is_another(flags, load_task(settings["prepare"]))
    if reason:
        return {"model": settings["model"]}, f"The rest is not taken, since {reason}."
    if any(map(_is_own_reward, _as_list(flags.get("rewards")))):
        kept = {key: value for key, value in settings.items() if key not in WITH_ITS_REWARDS}
        return kept, "Its warm start and metrics are not taken, since the rewards are your own."
    return settings, ""


def _is_own_reward(spec: Any) -> bool:
    return not is_built_in(spec) or Spec.of(spec).is_model


def _why_the_task_is_another(flags: dict[str, Any], task: Task) -> str | None:
    """Return why the run is not of the recipe's task, or None. A built-in `prepare` is a variant of that task."""
    if "prepare" in flags:
        return None if is_built_in(flags["prepare"]) else "the task is your own"
    environment = flags.get("environment_factory") or flags.get("agent")
    if flags.get("dataset_prompt_column") or (environment and not is_built_in(environment)):
        return "the task is your own"
    if not flags.get("data"):
        return None
    try:
        columns = _columns_of_first_row(flags, task)
    except (InputError, StopIteration):  # loading the data will report the error
        return None
    missing = [name for name in task.required_columns if canonical(name) not in columns]
    return f"the rows have no column '{missing[0]}', which its task needs" if missing else None


def _columns_of_first_row(flags: dict[str, Any], task: Task) -> set[str]:
    part = parts_of(flags["data"], flags.get("dataset_config"), flags.get("dataset_train_split"))[0]
    streaming = str(flags.get("dataset_streaming")).lower() == "true"
    renamed = PromptConfig(**{key: flags[key] for key in flags.keys() & {"columns", "fill_columns"}})
    known = {"prompt", *task.columns, *renamed.columns.values()}
    encoding = flags.get("data_encoding")
    reader = Reader(known, encoding, config=part.config, split=part.split, streaming=streaming, image_columns=())
    first_row = next(reader.rows(part.path))[1]
    return {canonical(str(name)) for name in (*first_row, *renamed.columns, *renamed.fill_columns, *part.fill_columns)}
