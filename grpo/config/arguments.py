"""What the user asked for: flags over a recipe, which may be the default one."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.config.files import find_config, read_settings
from grpo.config.translate import Translation, translate
from grpo.errors import InputError, Problems
from grpo.files import shipped
from grpo.functions import load_function
from grpo.readers.sources import Reader
from grpo.readers.tables import canonical

# A flag for the key makes the recipe's value of the other meaningless.
REPLACES = {"num_train_epochs": "max_steps", "rewards": "reward_weights", "warmup_steps": "warmup_ratio"}
# The same, for flags that name another model or other data.
BELONGS_TO = {"model": ("model_revision",), "data": ("dataset_config", "dataset_train_split", "dataset_test_split")}


@dataclass(frozen=True)
class Arguments:
    flags: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    default_recipe: str | None = None  # taken by a new run that names no recipe
    ds: str | dict[str, Any] | None = None
    resume: str | None = None  # "newest", "auto" or a path
    defaults: dict[str, Any] = field(default_factory=dict)  # in place of those of `Config`

    def explicit_settings(self, *, resuming: bool) -> tuple[Translation, set[str]]:
        """The recipe's settings under the flags, and the keys whose values are a shipped recipe's."""
        name, flags = self.recipe or (None if resuming else self.default_recipe), translate(self.flags)
        if name is None:
            return flags, set()
        recipe = translate(read_settings(path := find_config(name)))
        notes = [f"Recipe: {path}"]
        if self.recipe is None and has_own_prompts(flags.settings, recipe.settings.get("prepare")):
            recipe.settings = {"model": recipe.settings["model"]}
            notes = ["The rows have their own prompts, so no recipe is taken."]
        for key in flags.implied.keys() & recipe.settings.keys():
            flags.settings[key] = recipe.settings[key] or flags.implied[key]
        _drop_outdated(recipe, flags)
        from_recipe = {key: value for key, value in recipe.settings.items() if key not in flags.settings}
        if self.recipe is None and from_recipe.keys() - {"model"}:
            listed = ", ".join(f"{key} {value}" for key, value in from_recipe.items()).replace("'", "")
            notes.append(f"It is the default, and sets: {listed}.")
        combined = Translation(
            settings=from_recipe | flags.settings,
            ds=recipe.ds if flags.ds is None else flags.ds,
            batch=recipe.batch | flags.batch,
            turned_off=flags.turned_off | (set() if "precision" in flags.settings else recipe.turned_off),
            notes=notes + recipe.notes + flags.notes,
            problems=Problems(recipe.problems + flags.problems),
        )
        return combined, set(from_recipe) if _is_shipped(path) else set()


def has_own_prompts(settings: dict[str, Any], default_task: Any) -> bool:
    """Whether the data's first row has a prompt, and not the columns that the default task makes one from."""
    if "prepare" in settings or not settings.get("data"):
        return False
    if settings.get("dataset_prompt_column") or settings.get("environment_factory"):
        return True
    task_columns = set(getattr(load_function(default_task).call, "columns", ()))
    renamed = _named_columns(settings.get("columns")) + _named_columns(settings.get("fill_columns"))
    with suppress(InputError, StopIteration):  # loading the data will say what is wrong with it
        reader = Reader(
            {"prompt", *task_columns},
            settings.get("data_encoding"),
            config=settings.get("dataset_config"),
            split=settings.get("dataset_train_split"),
        )
        columns = {canonical(str(name)) for name in (*next(reader.rows(settings["data"]))[1], *renamed)}
        # One of its names, such as `type`, may be there by chance.
        return "prompt" in columns and len(columns & set(map(canonical, task_columns))) < 2
    return False


def _named_columns(columns: Any) -> list[str]:
    names = [columns] if isinstance(columns, str) else columns or []
    return [str(name).partition("=")[0].strip() for name in names]


def _drop_outdated(recipe: Translation, flags: Translation) -> None:
    given = {key for key, value in flags.settings.items() if value is not None}
    for key in given & REPLACES.keys():
        recipe.settings.pop(REPLACES[key], None)
    for key in given & BELONGS_TO.keys():
        if flags.settings[key] != recipe.settings.get(key):
            for dependent in BELONGS_TO[key]:
                recipe.settings.pop(dependent, None)
    if recipe.settings.get("precision") in flags.turned_off:
        del recipe.settings["precision"]
    if "prompts_per_step" in given:
        recipe.batch = {}
    elif flags.batch:
        recipe.settings.pop("prompts_per_step", None)


def _is_shipped(path: Path) -> bool:
    original = shipped("grpo_configs", path.name)
    return original is not None and original.samefile(path)
