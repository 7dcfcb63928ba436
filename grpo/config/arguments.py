"""What the user asked for: flags over a recipe, which may be the default one."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.config.files import find_config, read_settings, shipped_config
from grpo.config.recipe import Config
from grpo.config.tags import BelongsTo, Replaces
from grpo.config.translate import Translation, translate
from grpo.config.trl_keys import GENERATION_KEYS
from grpo.errors import Problems
from grpo.files import shipped


@dataclass(frozen=True)
class DefaultRecipe:
    """The shipped recipe of a new run that names none, without the settings that do not suit the run."""

    name: str
    left_out: Collection[str] = ()
    note: str = ""  # why they are left out


@dataclass(frozen=True)
class Arguments:
    flags: dict[str, Any] = field(default_factory=dict)
    recipe: str | dict[str, Any] | None = None  # a file name, or the settings themselves
    default_recipe: DefaultRecipe | None = None
    ds: str | dict[str, Any] | None = None
    resume: str | None = None  # "newest", "auto" or a path
    defaults: dict[str, Any] = field(default_factory=dict)  # these override the defaults of `Config`

    def explicit_settings(self, *, resuming: bool) -> tuple[Translation, set[str]]:
        """Merge the flags over the recipe. Return the result, and the keys whose values came from a shipped recipe."""
        flags = translate(self.flags)
        default = None if self.recipe or resuming else self.default_recipe
        if isinstance(self.recipe, dict):
            recipe, notes, is_shipped = translate(self.recipe), [], False
        elif name := self.recipe or (default.name if default else None):
            # A local file is read only if the user names it. The working folder may be someone else's run.
            path = shipped_config(name) if default else find_config(name)
            recipe, notes, is_shipped = translate(read_settings(path)), [f"Recipe: {path}"], _is_shipped(path)
        else:
            return flags, set()
        if default:
            recipe.settings = {key: value for key, value in recipe.settings.items() if key not in default.left_out}
        for key in flags.implied.keys() & recipe.settings.keys():
            flags.settings[key] = recipe.settings[key] or flags.implied[key]
        _drop_outdated(recipe, flags)
        from_recipe = {key: value for key, value in recipe.settings.items() if key not in flags.settings}
        if default:
            listed = ", ".join(f"{key} {value}" for key, value in from_recipe.items()).replace("'", "")
            notes.append(f"It is the default, and sets: {listed or 'nothing'}. {default.note}".rstrip())
        combined = Translation(
            settings=from_recipe | flags.settings,
            ds=recipe.ds if flags.ds is None else flags.ds,
            batch=recipe.batch | flags.batch,
            turned_off=flags.turned_off | (set() if "precision" in flags.settings else recipe.turned_off),
            notes=notes + recipe.notes + flags.notes,
            problems=Problems(recipe.problems + flags.problems),
        )
        return combined, set(from_recipe) if is_shipped else set()


def _drop_outdated(recipe: Translation, flags: Translation) -> None:
    given = {key for key, value in flags.settings.items() if value is not None}
    for key, replaced in Config.related_keys(Replaces).items():
        if key in given:
            recipe.settings.pop(replaced, None)
    for key, owner in Config.related_keys(BelongsTo).items():
        if owner in given and flags.settings[owner] != recipe.settings.get(owner):
            recipe.settings.pop(key, None)
    if recipe.settings.get("precision") in flags.turned_off:
        del recipe.settings["precision"]
    if "prompts_per_step" in given:
        recipe.batch = {}
    elif flags.batch:
        recipe.settings.pop("prompts_per_step", None)
    if "num_mini_batches" in given or flags.batch.keys() & GENERATION_KEYS:
        recipe.batch = {key: value for key, value in recipe.batch.items() if key not in GENERATION_KEYS}


def _is_shipped(path: Path) -> bool:
    original = shipped("grpo_configs", path.name)
    return original is not None and original.samefile(path)
