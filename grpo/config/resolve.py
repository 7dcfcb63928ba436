"""Combine stored settings, a recipe, flags and a DeepSpeed config into the settings of one run."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.config.ds_config import DeepSpeedConfig, parse_ds_config
from grpo.config.files import find_config, read_settings
from grpo.config.recipe import Config, is_list_of_settings
from grpo.config.trl_keys import TURNED_OFF, translate
from grpo.errors import InputError

PATH_KEYS = ("model", "data", "eval_data", "output_dir")
FUNCTION_KEYS = ("prepare", "rewards", "metrics", "callbacks")
# A flag for the key makes the recipe's value of the other meaningless.
REPLACES = {"num_train_epochs": "max_steps", "rewards": "reward_weights", "warmup_steps": "warmup_ratio"}
AUTO_KEYS = ("precision", "micro_batch_tokens", "sampler_cache_tokens")


@dataclass(frozen=True)
class Arguments:
    """What the user asked for, before anything is looked up."""

    flags: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    default_recipe: str | None = None  # taken by a new run that names no recipe
    ds: str | dict[str, Any] | None = None
    resume: str | None = None  # "newest", "auto" or a path

    def explicit_settings(self, *, resuming: bool) -> tuple[dict[str, Any], list[str]]:
        """The recipe's settings under the flags, and a note of which file was taken."""
        name = self.recipe or (None if resuming else self.default_recipe)
        flags, notes = translate(self.flags)
        if name is None:
            return flags, notes
        settings, more_notes = translate(read_settings(path := find_config(name)))
        for key, outdated in REPLACES.items():
            if flags.get(key) is not None:
                settings.pop(outdated, None)
        if settings.get("precision") in flags.get(TURNED_OFF, ()):
            del settings["precision"]
        recipe_turns_off = settings.pop(TURNED_OFF, set())
        if "precision" not in flags:
            flags[TURNED_OFF] = flags.get(TURNED_OFF, set()) | recipe_turns_off
        return settings | flags, [f"Recipe: {path}", *more_notes, *notes]


@dataclass(frozen=True)
class Settings:
    """Everything that a run is started with. The precision is no longer `auto`."""

    config: Config
    ds: DeepSpeedConfig
    notes: list[str]

    def stored_ds_config(self) -> dict[str, Any]:
        """The DeepSpeed config without what the recipe holds, so that a later flag does not clash with it."""
        return self.ds.engine | ({"fp16": self.ds.loss_scale} if self.ds.loss_scale else {})

    def resolved_ds_config(self) -> dict[str, Any]:
        return self.ds.engine | {
            "fp16": {"enabled": self.config.precision == "fp16", **self.ds.loss_scale},
            "bf16": {"enabled": self.config.precision == "bf16"},
            "gradient_clipping": self.config.max_grad_norm,
        }


def resolve(arguments: Arguments, native_precisions: list[str], stored: dict[str, Any] | None = None) -> Settings:
    """`stored` is the state of the checkpoint to resume: its settings hold unless the arguments set others."""
    explicit, notes = arguments.explicit_settings(resuming=stored is not None)
    named_ds, turned_off = explicit.pop("ds", None), explicit.pop(TURNED_OFF, set())
    raw_ds = named_ds if arguments.ds is None else arguments.ds
    if raw_ds is None:
        raw_ds = stored["ds_config"] if stored else "ds_config.json"
    if isinstance(raw_ds, str):
        notes.append(f"DeepSpeed config: {(path := find_config(raw_ds))}")
        raw_ds = read_settings(path)
    ds = parse_ds_config(raw_ds)

    explicit = {key: value for key, value in explicit.items() if key not in AUTO_KEYS or value != "auto"}
    explicit |= {key: _absolute(explicit[key], key) for key in PATH_KEYS + FUNCTION_KEYS if key in explicit}
    earlier = dict(stored["recipe"]) if stored else {}
    unset = [key for key, value in explicit.items() if Config.is_unset(key, value)]
    for key in unset:
        del explicit[key]
        earlier.pop(key, None)
    for key, outdated in REPLACES.items():
        if stored and key in explicit:
            typed_value = Config(model="", data="", **{key: explicit[key]}).stored()[key]
            if typed_value != earlier.get(key):  # a setting that is merely repeated outdates nothing
                earlier.pop(outdated, None)
    from_ds = {key: value for key, (_, value) in ds.recipe.items()}
    config = Config(**earlier | from_ds | explicit)
    notes += [f"{key} is null, so it takes its default: {getattr(config, key)}." for key in unset]
    for key, (ds_key, value) in ds.recipe.items():
        if getattr(config, key) != value and (getattr(config, key), value) != ("constant", "constant_with_warmup"):
            raise InputError(
                f"{key} is {getattr(config, key)} in the recipe or flags, but the DeepSpeed config's {ds_key} makes it "
                f'{value}. Make them agree, or set the DeepSpeed value to "auto".'
            )

    is_named = "precision" in explicit | from_ds
    precision = _choose_precision(config.precision, is_named, turned_off, ds.disabled, native_precisions)
    return Settings(config.model_copy(update={"precision": precision}), ds, notes + ds.notes)


def _choose_precision(
    asked: str, is_named: bool, turned_off: set[str], ds_disabled: set[str], native: list[str]
) -> str:
    """`asked` is `auto`, or named now, or else that of the checkpoint, which holds where it is still usable."""
    if is_named and asked in ds_disabled:
        raise InputError(
            f"precision is {asked} in the recipe or flags, but the DeepSpeed config's {asked}.enabled is false. "
            'Make them agree, or set the DeepSpeed value to "auto".'
        )
    if is_named and asked in turned_off:
        raise InputError(f"{asked} is false, but `precision` or the DeepSpeed config asks for it. Make them agree.")
    if is_named:
        return asked
    excluded = ds_disabled | turned_off
    if "bf16" in turned_off and asked != "fp16":
        excluded.add("fp16")  # as in TRL, where fp16 is off unless it is asked for
    best = next(precision for precision in native if precision not in excluded)
    lacks_bf16 = asked == "bf16" and best == "fp16"
    return best if asked == "auto" or asked in excluded or lacks_bf16 else asked


def _absolute(value: Any, key: str) -> Any:
    """Local paths are stored absolute, so that a run can be resumed from another working folder."""
    if is_list_of_settings(value):
        return [_absolute(item, key) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.path.expanduser(value)
    if key in PATH_KEYS:
        return str(Path(text).absolute()) if text and os.path.exists(text) else text
    file, _, function = text.rpartition(":")
    return f"{Path(file).absolute()}:{function}" if file.endswith(".py") else text
