"""The task that a trained model remembers: how to prompt it, and what part of its reply is the result."""

from typing import Any

from grpo.config.commands import GenerateOptions
from grpo.config.episodes import EPISODE_KEYS, EpisodeSettings
from grpo.console import Console
from grpo.data.prepare import Preparer, task_columns
from grpo.data.task import load_task
from grpo.errors import InputError
from grpo.functions import Function, required_columns
from grpo.types import Example, Row


def trusted(stored: dict[str, Any], given: dict[str, Any], console: Console) -> dict[str, Any]:
    """The stored task under what the user gave, without its Python files and its judges.

    Opening a model must never run code, or send the user's key to an address that the model names.
    """
    task = stored | given
    for key, default in (("prepare", None), ("environment_factory", None), ("tools", [])):
        if key not in given and task.get(key) and not _is_built_in(task[key]):
            console.warn(f"The model was trained with {key} {task[key]}. Pass --{key} to run it.")
            task[key] = default
    for key in {"rewards", "metrics"} - given.keys():
        kept = [index for index, spec in enumerate(task.get(key, [])) if _is_built_in(spec)]
        if dropped := [_name_of(spec) for spec in task.get(key, []) if not _is_built_in(spec)]:
            task[key], task[f"dropped_{key}"] = [task[key][index] for index in kept], dropped
            if key == "rewards" and task.get("reward_weights"):
                task["reward_weights"] = [task["reward_weights"][index] for index in kept]
    return task


def _is_built_in(spec: Any) -> bool:
    """And is neither a judge, nor a list or mapping of several."""
    name = spec.get("name") if isinstance(spec, dict) else spec
    return isinstance(name, str) and ":" not in name and name != "judge"


def _name_of(spec: Any) -> str:
    return str(spec.get("name") if isinstance(spec, dict) else spec)


class Prompter:
    """Makes prompts as the model's task did in training."""

    def __init__(self, stored: dict[str, Any], options: GenerateOptions, *, has_chat_template: bool) -> None:
        """`raw` leaves the task out. Text goes through the chat template, unless the model was trained without."""
        raw, prompt_column = options.raw, stored.get("dataset_prompt_column")
        self.uses_chat = has_chat_template and not raw and not stored.get("text_prompts")
        self.task = task = load_task(None if raw else stored.get("prepare"))
        self.columns = task_columns(task, options.columns, options.fill_columns, prompt_column=prompt_column)
        rewards = stored.get("rewards", [])
        self.rewards = list(zip(rewards, stored.get("reward_weights") or [1.0] * len(rewards), strict=True))
        system_prompt = None if raw else stored.get("system_prompt")
        self.episodes = EpisodeSettings(**{key: stored[key] for key in EPISODE_KEYS if key in stored})
        if task.function and task.request:
            request = Function(task.function.name, task.request)
            self.prepare_row = self.prepare_text = Preparer(request, system_prompt, None, self.episodes)
        else:  # `prepare` itself needs the columns of a training row
            self.prepare_row = Preparer(task.function, system_prompt, prompt_column, self.episodes)
            self.prepare_text = Preparer(None, self.prepare_row.system_prompt, None, self.episodes)

    def example(self, location: str, row: Row) -> Example:
        """Plain text arrives as a row whose only column is `prompt`."""
        if row.keys() == {"prompt"}:
            prepared = self.prepare_text(location, self.columns.defaults | row)
        else:
            prepared = self.prepare_row(location, self.columns(location, row))
        if prepared is None:
            raise InputError(f"{location}: prepare leaves this row out, so there is no prompt. Remove the row.")
        if isinstance(prepared["prompt"], str) and self.uses_chat:
            prepared = prepared | {"prompt": [{"role": "user", "content": prepared["prompt"]}]}
        return Example(location, prepared)

    def result(self, completion: str, row: Row, *, unfinished: bool = False) -> str:
        return self.task.finish(self.task.result(completion, unfinished), row)

    def reference_free_rewards(self, row: Row) -> list[tuple[Any, float]]:
        """The rewards that can judge a completion of this row, with their weights."""
        if self.task.reference_free_rewards is not None:
            return [(spec, 1.0) for spec in self.task.reference_free_rewards]
        return [(spec, weight) for spec, weight in self.rewards if required_columns(spec) <= row.keys()]
