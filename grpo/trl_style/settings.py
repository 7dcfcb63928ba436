"""Read a run's settings from a script's config: this package's, TRL's own, or a subclass of either."""

import difflib
import math
import os
from dataclasses import MISSING, Field, fields
from enum import Enum
from typing import Any, NamedTuple

from grpo.config.dialects.trl import Translation, translate, trl_completions
from grpo.config.dialects.trl_keys import BATCH_KEYS, TRL_KEYS
from grpo.config.recipe import Config
from grpo.config.sections import LossConfig
from grpo.errors import InputError, suggest
from grpo.trl_style.fields import TrlFields

# `GRPOTrainer` acts on these itself.
FOR_THE_TRAINER = (
    "push_to_hub", "hub_model_id", "hub_revision", "hub_token", "resume_from_checkpoint", "use_cpu", "local_rank",
)  # fmt: skip
# TRL's own config works these out from the others.
DERIVED = (
    "generation_batch_size", "accelerator_config", "debug", "disable_tqdm", "pad_to_multiple_of", "do_eval",
    "dataloader_pin_memory", "fsdp_config",
)  # fmt: skip
# TRL counts these in updates. A step here is all updates on one batch of rollouts.
STEP_COUNTS = ("max_steps", "warmup_steps", "save_steps", "eval_steps", "logging_steps", "ref_model_sync_steps")
MISSPELT = 0.9  # an attribute that is this similar to a setting is taken for a misspelling of it
KNOWN = {*Config.model_fields, *TRL_KEYS, "ds"}


class ScriptSettings(NamedTuple):
    given: dict[str, Any]
    notes: list[str]

    @property
    def batch_size(self) -> dict[str, int]:
        """TRL's default batch size, unless some setting gives the size of a step."""
        is_set = self.given.keys() & {"prompts_per_step", *BATCH_KEYS}
        return {} if is_set else {"per_device_train_batch_size": TrlFields.per_device_train_batch_size}

    @property
    def for_the_run(self) -> dict[str, Any]:
        return self.batch_size | {key: value for key, value in self.given.items() if key not in FOR_THE_TRAINER}


def is_config(args: Any) -> bool:
    return any(kind.__name__ == "GRPOConfig" and _is_a_librarys(kind) for kind in type(args).__mro__)


def _is_a_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("grpo", "trl")


def settings_of(args: Any) -> ScriptSettings:
    """Return what the script has set. A field that its own subclass adds is the script's to act on."""
    is_ours = isinstance(args, TrlFields)
    library = next(filter(_is_a_librarys, type(args).__mro__))
    defaults = {field.name: _default(field) for field in fields(library)}
    values = {key: value.value if isinstance(value, Enum) else value for key, value in vars(args).items()}
    notes = []
    for key in [key for key in values if key not in defaults]:
        is_added = key in args.__dataclass_fields__
        if is_added and key in Config.model_fields and values[key]:
            notes.append(f"Your config's own field {key} is left to your script. For the setting, use grpo_settings.")
        elif not is_added and key not in KNOWN and is_ours:
            notes += _notes_on_unknown_attribute(key)
        if is_added or key not in KNOWN:
            del values[key]
    if defaults.keys() - {"grpo_settings"} <= values.keys():  # a parser or a dataclass has filled in every field
        values = _without_defaults(values, defaults, is_ours=is_ours)
    own = values.pop("grpo_settings", None) or {}
    if not isinstance(own, dict):
        raise InputError(f"grpo_settings must be a mapping of this trainer's settings, not {own!r}.")
    return ScriptSettings(own | values, notes)


def _notes_on_unknown_attribute(key: str) -> list[str]:
    """Refuse an attribute that is very likely a misspelt setting, and warn of one that may be."""
    suggestion = suggest(key, KNOWN)
    if difflib.get_close_matches(key, KNOWN, cutoff=MISSPELT):
        raise InputError(f"The config's attribute '{key}' is no setting.{suggestion} If not, rename it.")
    return [f"Warning: the config's attribute '{key}' is no setting.{suggestion}"] if suggestion else []


def step_counts(args: Any, flags: Translation, ranks: int) -> dict[str, int]:
    """Convert the counts of updates to steps. A number below 1 is a share of the run, or off, and stays as it is."""
    updates = updates_per_step(flags, ranks)
    counts = {key: flags.settings.get(key, getattr(args, key)) for key in STEP_COUNTS}
    if "eval_steps" in flags.implied:  # it follows logging_steps
        counts["eval_steps"] = counts["logging_steps"]
    return {key: math.ceil(count / updates) for key, count in counts.items() if (count or 0) >= 1}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _without_defaults(values: dict[str, Any], defaults: dict[str, Any], *, is_ours: bool) -> dict[str, Any]:
    """Drop the fields that are at their defaults, unless they are settings here, which a resume may have to undo."""
    changed = {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}
    if not is_ours:
        changed = {key: value for key, value in changed.items() if key not in DERIVED}
        if changed.get("steps_per_generation") == values["gradient_accumulation_steps"]:
            del changed["steps_per_generation"]
    taken = translate(changed).settings.keys() | (values.get("grpo_settings") or {})
    usual = {key: values[key] for key in values.keys() & Config.model_fields.keys() - taken if values[key] is not None}
    return usual | changed


def updates_per_step(flags: Translation, ranks: int) -> int:
    """Return how many of TRL's steps, which are updates, make one step here."""
    given = {key: flags.settings[key] for key in flags.settings.keys() & {"num_iterations", "num_mini_batches"}}
    config = LossConfig(**given)
    in_update, sampled = trl_completions(flags.batch, ranks)
    return config.num_iterations * config.num_mini_batches * round(sampled / in_update)


def launcher_settings() -> dict[str, Any]:
    """Return the DeepSpeed config that `accelerate launch` was given, which it passes on in the environment."""
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        return {"deepspeed": "ds_zero3.json"}
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") != "true":
        return {}
    keys = ("config_file", "zero_stage", "offload_optimizer_device", "offload_param_device")
    file, stage, optimizer, weights = (os.environ.get(f"ACCELERATE_DEEPSPEED_{key.upper()}", "none") for key in keys)
    offload = {"offload_optimizer": optimizer, "offload_param": weights}
    zero = {key: {"device": device} for key, device in offload.items() if device.lower() != "none"}
    zero_config = {"zero_optimization": {"stage": int(stage) if stage.isdecimal() else 2} | zero}
    return {"deepspeed": zero_config if file.lower() == "none" else file}
