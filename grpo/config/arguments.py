"""What the user asked for: flags over a recipe. Each is translated into this trainer's keys once, as it is read."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from grpo.config.dialects.trl import Translation, translate, trl_recipe_defaults
from grpo.config.dialects.trl_keys import GENERATION_KEYS
from grpo.config.files import find_config, read_settings
from grpo.config.recipe import Config
from grpo.config.tags import BelongsTo, Replaces
from grpo.errors import Problems
from grpo.files import shipped


@dataclass(frozen=True)
class Recipe:
    """The settings beneath the flags: the user's file, a shipped one, or what a trained model remembers."""

    given: Translation
    kind: Literal["own", "shipped", "default", "remembered"]
    path: Path | None = None
    remark: str = ""  # for the default recipe, why some of its settings are left out

    @classmethod
    def read(cls, name: str) -> Self:
        path = find_config(name)
        original = shipped("grpo_configs", path.name)
        is_shipped = original is not None and original.samefile(path)
        return cls(translate(read_settings(path)), "shipped" if is_shipped else "own", path)


@dataclass(frozen=True)
class Arguments:
    """The arguments of a command. `resolve` combines them with the DeepSpeed config and a resumed run's settings."""

    flags: Translation = field(default_factory=Translation)
    recipe: Recipe | None = None
    ds: str | dict[str, Any] | None = None
    resume: str | None = None  # "newest", "auto" or a path
    defaults: dict[str, Any] = field(default_factory=dict)  # these override the defaults of `Config`

    @classmethod
    def read(
        cls, flags: dict[str, Any] | None = None, recipe: str | dict[str, Any] | None = None, **others: Any
    ) -> Self:
        """Take flags and a recipe that may hold TRL's keys. `recipe` is a file's name, or what a model remembers."""
        given = translate(flags or {})
        if isinstance(recipe, dict):
            return cls(given, Recipe(translate(recipe), "remembered"), **others)
        return cls(given, Recipe.read(recipe) if recipe else None, **others)

    def with_flags(self, **settings: Any) -> Self:
        return replace(self, flags=self.flags.with_settings(settings))

    def merged(self, *, resuming: bool) -> tuple[Translation, set[str]]:
        """Merge the flags over the recipe. Return the result, and the keys whose values came from a shipped recipe."""
        flags = self.flags
        recipe = self.recipe
        if recipe is None or (resuming and recipe.kind == "default"):
            return flags, set()
        given = recipe.given
        if recipe.kind == "own" and not resuming and (flags.names_model_as_trl or given.names_model_as_trl):
            given = trl_recipe_defaults(given)
        flags = flags.with_settings(_implied_unless_set(flags, given))
        from_recipe = _still_valid(given, flags)
        merged = Translation(
            settings=from_recipe | flags.settings,
            ds=given.ds if flags.ds is None else flags.ds,
            batch=_merged_batch(given, flags),
            turned_off=flags.turned_off | (set() if "precision" in flags.settings else given.turned_off),
            defaults=given.defaults,
            notes=_describe(recipe, from_recipe) + given.notes + flags.notes,
            problems=Problems(given.problems + flags.problems),
        )
        return merged, set(from_recipe) if recipe.kind in ("shipped", "default") else set()


def resume_argument(resume: bool | str | os.PathLike[str] | None) -> str | None:
    """Return what `--resume` would be given, for the argument of a Python call."""
    if resume is True:
        return "newest"
    return os.fspath(resume) if resume else None


def _implied_unless_set(flags: Translation, recipe: Translation) -> dict[str, Any]:
    """Return the recipe's values of the settings that a flag only implies, as `--use_peft` implies a rank."""
    return {key: recipe.settings[key] for key in flags.implied if recipe.settings.get(key)}


def _still_valid(recipe: Translation, flags: Translation) -> dict[str, Any]:
    """Return the recipe's settings that no flag replaces or outdates."""
    given = {key for key, value in flags.settings.items() if value is not None}
    outdated = {replaced for key, replaced in Config.related_keys(Replaces).items() if key in given}
    for key, owner in Config.related_keys(BelongsTo).items():
        if owner in given and flags.settings[owner] != recipe.settings.get(owner):
            outdated.add(key)
    if recipe.settings.get("precision") in flags.turned_off:
        outdated.add("precision")
    if flags.batch:
        outdated.add("prompts_per_step")
    return {key: value for key, value in recipe.settings.items() if key not in outdated and key not in flags.settings}


def _merged_batch(recipe: Translation, flags: Translation) -> dict[str, int]:
    """Return TRL's batch sizes. A flag that sets the size of a step or its updates drops the recipe's."""
    if flags.settings.get("prompts_per_step") is not None:
        return flags.batch
    batch = recipe.batch
    if flags.settings.get("num_mini_batches") is not None or flags.batch.keys() & GENERATION_KEYS:
        batch = {key: value for key, value in batch.items() if key not in GENERATION_KEYS}
    return batch | flags.batch


def _describe(recipe: Recipe, taken: dict[str, Any]) -> list[str]:
    notes = [f"Recipe: {recipe.path}"] if recipe.path else []
    if recipe.kind == "default":
        listed = ", ".join(f"{key} {value}" for key, value in taken.items()).replace("'", "")
        notes.append(f"It is the default, and sets: {listed or 'nothing'}. {recipe.remark}".rstrip())
    return notes
