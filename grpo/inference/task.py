"""The task that a trained model remembers: how to prompt it, and what part of its reply is the result."""

from typing import Any

from grpo.console import Console
from grpo.data.dataset import Example
from grpo.data.prepare import Preparer
from grpo.errors import InputError
from grpo.functions import KEYWORDS, load_function
from grpo.readers.sources import Row


def trusted(stored: dict[str, Any], given: dict[str, Any], console: Console) -> dict[str, Any]:
    """The stored task under what the user gave, without its Python files: opening a model must never run code."""

    def is_built_in(spec: Any) -> bool:
        return ":" not in str(spec)

    task = stored | given
    if "prepare" not in given and not is_built_in(task.get("prepare")):
        console.warn(f"The model was trained with prepare {task['prepare']}. Pass --prepare to run it.")
        task["prepare"] = None
    for key in {"rewards", "metrics"} - given.keys():
        kept = [index for index, spec in enumerate(task.get(key, [])) if is_built_in(spec)]
        if dropped := [spec for spec in task.get(key, []) if not is_built_in(spec)]:
            task[key], task[f"dropped_{key}"] = [task[key][index] for index in kept], dropped
            if key == "rewards" and task.get("reward_weights"):
                task["reward_weights"] = [task["reward_weights"][index] for index in kept]
    return task


class Task:
    """A `prepare` function may offer more than a call: docs/rewards.md lists the optional methods."""

    def __init__(self, stored: dict[str, Any], columns: dict[str, str], *, raw: bool, has_chat_template: bool) -> None:
        """`raw` leaves the task out. Text goes through the chat template, unless the model was trained without."""
        prepare, system_prompt = stored.get("prepare"), stored.get("system_prompt")
        self.uses_chat = has_chat_template and not raw and not stored.get("text_prompts")
        self.preparer = Preparer(None, None) if raw else Preparer(prepare, system_prompt, method="request")
        self.hooks = self.preparer.task
        self.takes_songs = hasattr(self.hooks, "request")
        self.columns = self.preparer.columns(columns, {})

    def example(self, location: str, row: Row) -> Example:
        """Plain text arrives as a row whose only column is `prompt`."""
        is_plain = row.keys() == {"prompt"}
        preparer = self.preparer if self.takes_songs or not is_plain else Preparer(None, self.preparer.system_prompt)
        if (prepared := preparer(location, row if is_plain else self.columns(location, row))) is None:
            raise InputError(f"{location}: prepare leaves this row out, so there is no prompt. Remove the row.")
        if isinstance(prepared["prompt"], str) and self.uses_chat:
            prepared = prepared | {"prompt": [{"role": "user", "content": prepared["prompt"]}]}
        return Example(location, prepared)

    def result(self, completion: str, *, unfinished: bool = False) -> str:
        return self.hooks.result(completion, unfinished) if hasattr(self.hooks, "result") else completion

    def reference_free(self, rewards: list[Any], row: Row) -> list[Any]:
        """The rewards that can judge a completion of this row."""
        if hasattr(self.hooks, "reference_free_rewards"):
            return self.hooks.reference_free_rewards
        return [spec for spec in rewards if set(load_function(spec).required()) <= {*row, *KEYWORDS}]
