"""The one resolver of settings, for training, evaluation and generation. docs/settings.md says which source wins.

It combines the defaults, a resumed checkpoint's settings, a DeepSpeed config, a recipe and flags, the weakest first.
For `grpo eval` and `grpo generate`, what a trained model remembers stands in for the recipe.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.arguments import Arguments
from grpo.config.dialects.ds_config import DeepSpeedConfig, parse_ds_config
from grpo.config.dialects.trl import Translation, step_sizes
from grpo.config.files import find_config, read_settings
from grpo.config.parts import map_sources
from grpo.config.recipe import PERMISSIONS, Config, is_list_of_settings, map_values, plain_value
from grpo.config.sections import SELF
from grpo.config.tags import Replaces, Tag
from grpo.config.trust import refuse_untrusted
from grpo.errors import InputError, Problems
from grpo.files import shipped
from grpo.specs import is_model_folder

REPLACES = Config.related_keys(Replaces)
# A run stores what `auto` has chosen for these, and a resume that asks for `auto` again keeps that choice.
AUTO_KEYS = (
    "precision",
    "gradient_checkpointing",
    "micro_batch_tokens",
    "sampler_cache_tokens",
    "sampler_merges_adapter",
    "warm_start_learning_rate",
)


@dataclass(frozen=True)
class StoredSettings:
    """The settings that a resumed run brings along."""

    recipe: dict[str, Any]
    ds_config: dict[str, Any]
    source: Path  # the file that holds the recipe
    is_the_users: bool  # whether the recipe is signed with the user's key


@dataclass(frozen=True)
class Settings:
    """The resolved settings that a run starts with. The precision is no longer `auto`."""

    config: Config
    ds: DeepSpeedConfig
    notes: list[str]

    def stored_ds_config(self) -> dict[str, Any]:
        return without_recipe_keys(self.resolved_ds_config())

    def resolved_ds_config(self) -> dict[str, Any]:
        return self.ds.engine | {
            "fp16": {"enabled": self.config.precision == "fp16", **self.ds.loss_scale},
            "bf16": {"enabled": self.config.precision == "bf16"},
            "gradient_clipping": self.config.max_grad_norm,
        }


def without_recipe_keys(ds_config: dict[str, Any]) -> dict[str, Any]:
    """Remove from a resolved DeepSpeed config what the recipe holds, so that a later flag does not clash with it."""
    engine = {key: value for key, value in ds_config.items() if key not in ("fp16", "bf16", "gradient_clipping")}
    loss_scale = {key: value for key, value in ds_config["fp16"].items() if key != "enabled"}
    return engine | ({"fp16": loss_scale} if loss_scale else {})


def resolve(
    arguments: Arguments, native_precisions: list[str], stored: StoredSettings | None = None, ranks: int = 1
) -> Settings:
    """Combine all sources of settings."""
    given, shipped_keys = arguments.merged(resuming=stored is not None)
    notes = list(given.notes)
    problems = Problems(given.problems)
    ds = DeepSpeedConfig()
    with problems.collecting():
        ds = _read_ds_config(given.ds if arguments.ds is None else arguments.ds, stored, notes)

    explicit = _explicit_settings(given)
    _yield_to_ds_config(explicit, ds, {*shipped_keys, "lr_scheduler_type"}, notes)
    earlier = _earlier_settings(stored)
    unset = [key for key, value in explicit.items() if Config.is_unset(key, value)]
    for key in unset:
        del explicit[key]
        earlier.pop(key, None)
    is_remembered = arguments.recipe and arguments.recipe.kind == "remembered"
    if "data" in arguments.flags.settings or not ("data" in shipped_keys or is_remembered):
        problems += _missing_samples(explicit.get("data"), earlier.get("data"))
    asks_for_auto = {key: "auto" for key in AUTO_KEYS if given.settings.get(key) == "auto"}
    defaults: dict[str, Any] = arguments.defaults | given.defaults | asks_for_auto
    from_ds = {key: value for key, (_, value) in ds.recipe.items()}
    with problems.collecting():
        _drop_outdated(earlier, explicit)
        config = Config(**defaults | earlier | from_ds | explicit)
        problems += _clashes(config, ds)
    problems.raise_if_any()
    if stored and not stored.is_the_users and not config.trust_run:
        refuse_untrusted({key: value for key, value in earlier.items() if key not in explicit}, stored.source)

    notes += [f"{key} is null, so it takes its default: {getattr(config, key)}." for key in unset]
    is_named = "precision" in explicit | from_ds
    precision = _choose_precision(config.precision, is_named, given.turned_off, ds.disabled, native_precisions)
    config = config.replace(precision=precision)
    if given.batch:
        sizes, note = step_sizes(given.batch, config.num_generations, ranks)
        if stored and sizes["prompts_per_step"] != stored.recipe["prompts_per_step"]:
            note += f" The run had {stored.recipe['prompts_per_step']} prompts so far."
        config = config.replace(**sizes, num_generations=config.num_generations)  # no later default may change it
        notes.append(note)
    _check_combination(config)
    return Settings(config, ds, notes + ds.notes)


def _explicit_settings(given: Translation) -> dict[str, Any]:
    """Return the settings that override a resumed run's, with absolute paths."""
    explicit = {key: value for key, value in given.settings.items() if key not in AUTO_KEYS or value != "auto"}
    for key in explicit.keys() & Config.keys_with(Tag.PATH | Tag.CODE):
        explicit[key] = map_values(_absolute, explicit[key], key)
    return explicit


def _earlier_settings(stored: StoredSettings | None) -> dict[str, Any]:
    if stored is None:
        return {}
    return {key: value for key, value in stored.recipe.items() if key in Config.model_fields and key not in PERMISSIONS}


def _check_combination(config: Config) -> None:
    """Refuse what one source may leave for another to mend, and so only the combined settings show."""
    if config.sync_ref_model and not config.beta:
        raise InputError("sync_ref_model needs a reference, and with beta 0 there is none. Set beta, or turn it off.")
    if config.num_mini_batches > config.prompts_per_step:
        raise InputError(
            f"num_mini_batches is {config.num_mini_batches}, and a step has only {config.prompts_per_step} groups to "
            "split among them. Lower it, or raise prompts_per_step."
        )


def _missing_samples(data: Any, resumed_data: Any) -> list[str]:
    """Refuse the user's name of a missing file, if a shipped sample has that name and the run has not begun with it.

    So in resolved settings, such a name comes from a shipped recipe or an earlier run, and always means the sample.
    """
    samples = {name: shipped("grpo_data", name) for name in _names_in(data) - _names_in(resumed_data)}
    return [
        f"There is no data file '{name}' in {Path.cwd()}. Give your file's path. To train on the shipped sample of "
        f"that name, give its path: {sample}"
        for name, sample in samples.items()
        if sample
    ]


def _names_in(data: Any) -> set[str]:
    sources: list[Any] = []
    map_sources(sources.append, data)
    return {source for source in sources if isinstance(source, str)}


def _read_ds_config(named: Any, stored: StoredSettings | None, notes: list[str]) -> DeepSpeedConfig:
    if named is None:
        named = stored.ds_config if stored else "ds_config.json"
    if isinstance(named, Mapping):
        return parse_ds_config(dict(named))
    path = find_config(str(named))
    notes.append(f"DeepSpeed config: {path}")
    return parse_ds_config(read_settings(path))


def _yield_to_ds_config(explicit: dict[str, Any], ds: DeepSpeedConfig, weak_keys: set[str], notes: list[str]) -> None:
    for key, (ds_key, value) in ds.recipe.items():
        for loser in weak_keys & explicit.keys() & {key, REPLACES.get(key)}:
            old = explicit.pop(loser)
            if str(old) != str(value):
                notes.append(f"The DeepSpeed config's {ds_key} sets {key} to {value}, in place of {loser} {old}.")


def _drop_outdated(earlier: dict[str, Any], explicit: dict[str, Any]) -> None:
    for key in REPLACES.keys() & explicit.keys() & earlier.keys():
        section = Config.section_of(key)(**{key: explicit[key]})
        if plain_value(key, getattr(section, key)) != earlier[key]:  # repeating the stored value drops nothing
            earlier.pop(REPLACES[key], None)


def _clashes(config: Config, ds: DeepSpeedConfig) -> list[str]:
    return [
        f"{key} is {getattr(config, key)} in the recipe or flags, but the DeepSpeed config's {ds_key} makes it "
        f'{value}. Make them agree, or set the DeepSpeed value to "auto".'
        for key, (ds_key, value) in ds.recipe.items()
        if getattr(config, key) != value
    ]


def _choose_precision(
    asked: str, is_named: bool, turned_off: set[str], ds_disabled: set[str], native: list[str]
) -> str:
    """Pick the run's precision. Unless `is_named`, `asked` is `auto` or the checkpoint's, which is kept if usable."""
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
        excluded.add("fp16")  # as in TRL, where fp16 is off by default
    best = next(precision for precision in native if precision not in excluded)
    lacks_bf16 = asked == "bf16" and best == "fp16"
    return best if asked == "auto" or asked in excluded or lacks_bf16 else asked


def _absolute(value: Any, key: str) -> Any:
    """Make local paths absolute, so that a run can be resumed from another working folder."""
    if is_list_of_settings(value, key):
        return [_absolute(item, key) for item in value]
    if Config.has_tag(key, Tag.CODE) and isinstance(value, Mapping) and "name" in value:
        return {**value, "name": _absolute(value["name"], key)}
    if key == "environment_factory" and isinstance(value, Mapping):
        return {kind: _absolute(factory, key) for kind, factory in value.items()}
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.path.expanduser(value)
    if (key, text) == ("teacher_model", SELF):
        return text
    if Config.has_tag(key, Tag.PATH) or (key in ("rewards", "metrics") and is_model_folder(text)):
        return str(Path(text).absolute()) if text and os.path.exists(text) else text
    file, _, function = text.rpartition(":")
    return f"{Path(file).absolute()}:{function}" if file.endswith(".py") else text
