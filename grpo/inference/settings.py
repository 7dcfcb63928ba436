"""The settings of `grpo generate` and `grpo eval`. What a trained model remembers stands in for the recipe."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from grpo.checkpoint.authorship import read_own_settings
from grpo.config.arguments import Arguments
from grpo.config.public import WITHHELD, is_withheld, public_value
from grpo.config.recipe import Config
from grpo.config.resolve import resolve
from grpo.console import Console
from grpo.data.default_recipe import with_default_recipe
from grpo.errors import InputError
from grpo.specs import Spec, is_built_in, successor

PROMPTING_CODE = ("prepare", "tools", "environment_factory", "agent")
SCORING_CODE = ("rewards", "metrics")
# These suit only the prompts that a task made. An environment, for one, needs them to be messages.
SETTINGS_OF_A_FORM = ("system_prompt", "stop_strings", "max_prompt_length", "environment_factory")
FROM_PYTHON = re.compile(r"<from Python: (<lambda>|[^>]*)>")  # how a run stores an object, or a model's name
SOME_FILE = "FILE.py"


def inference_config(flags: dict[str, Any], recipe: str | dict[str, Any] | None) -> Config:
    """Resolve flags over a recipe as training does. Nothing trains, so its DeepSpeed config is not read."""
    arguments = Arguments.read(flags, recipe, ds={}, defaults={"model": "", "data": None})
    return resolve(with_default_recipe(arguments), native_precisions=["fp32"]).config


def with_withheld_parts(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Restore the folders and `args` that a model's task withholds, if the model still lies in its run folder."""
    run = read_own_settings(folder.parent)
    recipe = run.recipe if run else {}
    unchanged = [key for key in recipe.keys() & task.keys() if public_value(key, recipe[key]) == task[key]]
    return task | {key: recipe[key] for key in unchanged}


def with_todays_task(stored: dict[str, Any], console: Console) -> dict[str, Any]:
    """Replace a stored task that no longer exists by its successor, and drop the settings that suited only its form."""
    task = successor(stored.get("prepare"))
    if not task:
        return stored
    console.say(f"The model's task, {Spec.of(stored['prepare']).name}, is gone. {task} takes its place.")
    kept = {key: value for key, value in stored.items() if key not in SETTINGS_OF_A_FORM}
    return kept | {"prepare": task}


def trusted(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a model stored, without its Python files and its judges.

    Opening a model must never run code, or send the user's key to an address that the model names.
    """
    left_out = {key for key in PROMPTING_CODE if _needs_naming(stored, key)}
    settings = {key: value for key, value in stored.items() if key in Config.model_fields.keys() - left_out}
    weights = settings.get("reward_weights")
    if weights:
        pairs = zip(settings.get("rewards", []), weights, strict=False)
        settings["reward_weights"] = [weight for spec, weight in pairs if _may_load(spec)]
    for key in settings.keys() & SCORING_CODE:
        settings[key] = list(filter(_may_load, settings[key]))
    return settings


def require_naming(stored: dict[str, Any], keys: Iterable[str], flags: Collection[str]) -> None:
    """Raise if `trusted` leaves out some of these settings and no flag replaces them. The error holds those flags."""
    missing = [key for key in keys if key not in flags and _needs_naming(stored, key)]
    if not missing:
        return
    words = []
    for key in missing:
        specs = stored[key] if isinstance(stored[key], list) else [stored[key]]
        words += [f"--{key}", *map(_as_word, specs)]
        if key == "rewards" and stored.get("reward_weights"):
            words += ["--reward_weights", *map(str, stored["reward_weights"])]
    command = shlex.join(words)
    lines = [
        f"The model was trained with its own {', '.join(missing)}. A model's folder cannot make this command run code "
        "or call a judge, so if you trust these, add:",
        f"  {command}",
        "To take others on purpose, name those.",
    ]
    optional = [key for key in missing if key != "rewards"]
    if optional:
        lines[-1] += f" To go without, give `none`, as in `--{optional[0]} none`."
    if SOME_FILE in command:
        lines.append(f"Put the file that defines each function in place of {SOME_FILE}.")
    if WITHHELD in command:
        lines.append(f"A model does not keep folders or `args`. Put those of its run in place of {WITHHELD}")
    raise InputError("\n".join(lines))


def stored_weights(stored: dict[str, Any], rewards: Sequence[Any]) -> list[float] | None:
    """Return the run's weight for each reward, or None unless they have the names of the run's, in any order."""
    names = list(map(_short_name, rewards))
    stored_names = list(map(_short_name, stored.get("rewards") or []))
    if sorted(names) != sorted(stored_names):
        return None
    weights = defaultdict(list)
    for name, weight in zip(stored_names, stored.get("reward_weights") or repeat(1.0), strict=False):
        weights[name].append(float(weight))
    return [weights[name].pop(0) for name in names]


def _needs_naming(stored: dict[str, Any], key: str) -> bool:
    value = stored.get(key)
    if key in SCORING_CODE:
        return not all(map(_may_load, value or []))
    return bool(value) and not _may_load(value)


def _may_load(spec: Any) -> bool:
    return is_built_in(spec) and not is_withheld(spec)


def _short_name(spec: Any) -> str:
    """Return a reward's name without its file, which may have moved since the run."""
    if is_withheld(spec) and isinstance(spec, dict):
        spec = spec["name"]
    target = Spec.of(spec).target
    name = FROM_PYTHON.sub(r"\1", target) if isinstance(target, str) else getattr(target, "name_or_path", None)
    return Path(Spec(name or target).name).name


def _as_word(spec: Any) -> str:
    """Write a stored spec as one word of its flag."""
    word = spec if isinstance(spec, str) else json.dumps(spec, ensure_ascii=False)
    return FROM_PYTHON.sub(lambda label: label[1] if "/" in label[1] else f"{SOME_FILE}:{label[1]}", word)
