"""Translate TRL's config keys into this trainer's settings."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from grpo.config.dialects.trl_keys import (
    BATCH_KEYS,
    CONVERTED,
    DEFAULTS,
    FIXED,
    GENERATION_KEYS,
    NO_EFFECT,
    RENAMED,
    TRL_REWARDS,
)
from grpo.errors import InputError, Problems

HALF_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
UNSET_BY_NULL = ("activation_checkpointing", "vllm_importance_sampling_cap")  # a null here is ignored
ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf")
SMALLER_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
IGNORED_MODEL_OPTIONS = ("attn_implementation", "use_cache", "device_map", "low_cpu_mem_usage")
# By transformers' and vLLM's names, the setting of each option of generation.
GENERATION_OPTIONS = {
    "temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "stop": "stop_strings",
    "stop_strings": "stop_strings", "max_new_tokens": "max_completion_length", "max_tokens": "max_completion_length",
    "eos_token_id": "stop_token_ids", "stop_token_ids": "stop_token_ids",
}  # fmt: skip
DEFAULT_BATCH_SIZE = 8
USUAL_GENERATION = [("do_sample", True), ("use_cache", True), ("repetition_penalty", 1), ("num_beams", 1)]


@dataclass
class Translation:
    """One source of settings, under this trainer's keys, and what TRL's keys ask for that no setting can hold."""

    settings: dict[str, Any] = field(default_factory=dict)  # under the keys of `Config`
    implied: dict[str, Any] = field(default_factory=dict)  # the implied `settings`, which a recipe may override
    ds: Any = None
    batch: dict[str, int] = field(default_factory=dict)  # becomes the size of a step once the world size is known
    turned_off: set[str] = field(default_factory=set)  # by `bf16: false` and `fp16: false`
    defaults: dict[str, Any] = field(default_factory=dict)  # TRL's, for a recipe that was written for TRL
    notes: list[str] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    _spellings: dict[str, str] = field(default_factory=dict)

    @property
    def names_model_as_trl(self) -> bool:
        return self._spellings.get("model", "model") != "model"

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, settings=self.settings | dict(settings))

    def put(self, key: str, value: Any, spelling: str) -> None:
        if key in self.settings and self.settings[key] != value:
            first = self._spellings[key]
            self.problems.append(
                f"{first} and {spelling} both set {key}, to {self.settings[key]} and {value}. Keep one."
            )
        self.settings[key] = value
        self._spellings[key] = spelling


def translate(given: Mapping[str, Any]) -> Translation:
    """Translate TRL's keys, which may be spelt with `-` for `_`. An unknown key is left for `Config` to reject."""
    result = Translation()
    converted = {}
    without_effect = defaultdict(list)
    for spelling, value in given.items():
        key = spelling.replace("-", "_")
        if key in NO_EFFECT:
            without_effect[NO_EFFECT[key]].append(key)
        elif key in FIXED:
            result.problems += _unmet(key, value)
        elif key in CONVERTED or key in BATCH_KEYS:
            if value is not None:
                converted[key] = value
        elif value is not None or key not in UNSET_BY_NULL:
            result.put(RENAMED.get(key, key), value, spelling)
    for convert in (
        _model_options, _quantization, _generation, _precision, _batch, _optimizer, _schedule, _adapter, _evaluation,
        _server, _rewards,
    ):  # fmt: skip
        with result.problems.collecting():
            convert(converted, result)
    result.ds = result.settings.pop("ds", None)
    result.implied = {key: value for key, value in result.implied.items() if key not in result.settings}
    result.settings |= result.implied
    for reason, keys in without_effect.items():
        result.notes.append(f"TRL's {', '.join(keys)} {'have' if keys[1:] else 'has'} no effect here: {reason}.")
    return result


def trl_recipe_defaults(recipe: Translation) -> Translation:
    """Give a recipe that was written for TRL the defaults that it would have there, except for the run folder."""
    defaults = {key: value for key, value in DEFAULTS.items() if key != "output_dir"}
    has_step_size = recipe.batch or "prompts_per_step" in recipe.settings
    batch = recipe.batch if has_step_size else {"per_device_train_batch_size": DEFAULT_BATCH_SIZE}
    note = "The model is named as model_name_or_path, so what is not set has TRL's default."
    return replace(recipe, defaults=defaults, batch=batch, notes=[note, *recipe.notes])


def trl_completions(batch: dict[str, int], ranks: int) -> tuple[int, int]:
    """Return the completions in one of TRL's updates, and in one of its batches of rollouts."""
    micro_batch = batch.get("per_device_train_batch_size", DEFAULT_BATCH_SIZE) * ranks
    in_update = micro_batch * batch.get("gradient_accumulation_steps", 1)
    units = {"generation_batch_size": 1, "steps_per_generation": micro_batch}
    generated = {batch[key] * units[key] for key in units.keys() & batch.keys()}
    if len(generated) > 1:
        raise InputError(f"{' and '.join(GENERATION_KEYS)} give different batches of rollouts. Keep one.")
    return in_update, max([in_update, *generated])  # smaller batches are all drawn from the same weights


def step_sizes(batch: dict[str, int], num_generations: int, ranks: int) -> tuple[dict[str, int], str]:
    """Return the settings that make a step one of TRL's batches of rollouts, and a note that says so."""
    size = batch.get("per_device_train_batch_size", DEFAULT_BATCH_SIZE)
    accumulation = batch.get("gradient_accumulation_steps", 1)
    in_update, completions = trl_completions(batch, ranks)
    prompts = max(1, round(completions / num_generations))
    rounded = ", rounded" if completions % num_generations else ""
    note = f"TRL's batch of {size} x accumulation of {accumulation} x {ranks} rank(s) is {in_update} completions"
    if completions == in_update:
        note += (
            f", so prompts_per_step is {prompts}{rounded}. TRL 0.14 counted prompts: for its step, set "
            f"prompts_per_step to {completions} in place of those keys."
        )
        sizes = {"prompts_per_step": prompts}
        if batch.keys() & GENERATION_KEYS:
            sizes["num_mini_batches"] = 1
        return sizes, note
    updates = min(round(completions / in_update), prompts)
    note += (
        f" in an update, and {completions} are sampled at once. So prompts_per_step is {prompts}{rounded}, and "
        f"num_mini_batches is {updates}{'' if updates * in_update == completions else ', since no group is split'}."
    )
    return {"prompts_per_step": prompts, "num_mini_batches": updates}, note


def _lowercase_value(value: Any) -> str:
    return str(getattr(value, "value", value)).lower()  # transformers has enums for its choices


def _unmet(key: str, value: Any) -> list[str]:
    """Return the problem, if a key asks for other behaviour than this trainer has."""
    accepted, advice = FIXED[key]
    if value is None or _lowercase_value(value) in accepted:
        return []
    shown = "" if key == "hub_token" else f" ({value})"
    return [f"TRL's {key}{shown} is not taken. {advice}"]


def _is_true(key: str, value: Any) -> bool:
    if _lowercase_value(value) not in ("true", "yes", "1", "false", "no", "0"):
        raise InputError(f"{key} must be true or false, not {value!r}.")
    return _lowercase_value(value) in ("true", "yes", "1")


def _options(given: dict[str, Any], key: str) -> dict[str, Any]:
    value = given.get(key, {})
    with suppress(ValueError, TypeError):
        value = json.loads(value)  # a flag gives it as JSON
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must be a mapping, not {value!r}.")
    return dict(value)


def _model_options(given: dict[str, Any], result: Translation) -> None:
    for key, value in _options(given, "model_init_kwargs").items():
        if key in ("dtype", "torch_dtype"):
            given.setdefault("dtype", value)
        elif value is None:
            continue
        elif key == "quantization_config":
            given.setdefault(key, value)
        elif key in ("revision", "trust_remote_code"):
            result.put(key.replace("revision", "model_revision"), value, f"model_init_kwargs.{key}")
        elif key in IGNORED_MODEL_OPTIONS:
            result.notes.append(
                f"TRL's model_init_kwargs.{key} has no effect here: the trainer places and runs the model."
            )
        else:
            result.problems.append(f"TRL's model_init_kwargs.{key} is not taken. Save the model as you want it loaded.")


def _quantization(given: dict[str, Any], result: Translation) -> None:
    if hasattr(given.get("quantization_config"), "to_dict"):
        given["quantization_config"] = given["quantization_config"].to_dict()
    options = _options(given, "quantization_config")
    if not options:
        return
    if not options.get("load_in_4bit"):
        raise InputError("quantization_config must ask for load_in_4bit=True. No other quantization is trained.")
    result.put("load_in_4bit", True, "quantization_config")
    result.put("bnb_4bit_quant_type", options.get("bnb_4bit_quant_type", "fp4"), "quantization_config")
    unused = [key for key in ("bnb_4bit_use_double_quant", "llm_int8_skip_modules") if options.get(key)]
    if unused:
        result.notes.append(
            f"quantization_config's {', '.join(unused)}: no effect. The blocks' linear layers are quantized once."
        )


def _generation(given: dict[str, Any], result: Translation) -> None:
    for key, value in _options(given, "generation_kwargs").items():
        if key in GENERATION_OPTIONS:
            if value is not None:
                result.settings[GENERATION_OPTIONS[key]] = 0 if (key, value) == ("top_k", -1) else value
        elif value is not None and (key, value) not in USUAL_GENERATION:
            result.problems.append(
                f"TRL's generation_kwargs.{key} is not taken. Sampling has only {', '.join(GENERATION_OPTIONS)}."
            )


def _precision(given: dict[str, Any], result: Translation) -> None:
    for key in sorted(given.keys() & {"fp16", "bf16"}):
        if _lowercase_value(given[key]) == "none":
            continue
        if _is_true(key, given[key]):
            result.put("precision", key, key)
        else:
            result.turned_off.add(key)
    dtype = str(given.get("dtype", given.get("torch_dtype", "auto"))).removeprefix("torch.")
    precision = HALF_PRECISIONS.get(dtype)
    if precision and precision not in result.turned_off:
        result.settings.setdefault("precision", precision)
    if dtype != "auto" and (precision is None or result.settings.get("precision") != precision):
        result.notes.append(
            f"TRL's dtype {dtype} has no effect here: master weights are fp32, the rest in `precision`."
        )


def _batch(given: dict[str, Any], result: Translation) -> None:
    for key in BATCH_KEYS:
        if key not in given:
            continue
        if str(given[key]).isdecimal() and 0 < int(given[key]) < 2**31:
            result.batch[key] = int(given[key])
        else:
            result.problems.append(f"{key} must be a whole number above 0, not {given[key]!r}.")
    if result.batch and result.settings.get("prompts_per_step") is not None:
        raise InputError(f"prompts_per_step and {next(iter(result.batch))} both set the size of a step. Keep one.")
    keys = result.batch.keys() & GENERATION_KEYS
    if keys and result.settings.get("num_mini_batches"):
        raise InputError(f"num_mini_batches and {min(keys)} both set the updates of a step. Keep one.")


def _optimizer(given: dict[str, Any], result: Translation) -> None:
    name = _lowercase_value(given.get("optim", ADAMW[0]))
    if name in SMALLER_ADAMW:
        result.notes.append(
            f"Warning: optim {name} saves no memory here. AdamW's moments are fp32 and on the device: 8 bytes for "
            "each trained weight, where 8-bit ones take 2. To free them, take ds_zero2_offload.json as the DeepSpeed "
            "config, or set lora_rank."
        )
    elif name not in ADAMW:
        raise InputError(f"TRL's optim ({name}) is not taken. The optimizer is AdamW, in fp32.")


def _schedule(given: dict[str, Any], result: Translation) -> None:
    with suppress(KeyError, TypeError, ValueError):
        if 0 < float(result.settings["warmup_steps"]) < 1:  # since transformers 5, this is a ratio
            result.put("warmup_ratio", result.settings.pop("warmup_steps"), "warmup_steps")
    for key, value in _options(given, "lr_scheduler_kwargs").items():
        if key != "min_lr_rate":
            raise InputError(f"TRL's lr_scheduler_kwargs.{key} is not taken. Set min_lr_rate, as a share of the peak.")
        result.put(key, value, "lr_scheduler_kwargs")


def _adapter(given: dict[str, Any], result: Translation) -> None:
    if "use_peft" not in given:
        return
    if _is_true("use_peft", given["use_peft"]):
        result.implied |= {"lora_rank": 16, "lora_alpha": 32}
    else:
        result.settings["lora_rank"] = 0


def _evaluation(given: dict[str, Any], result: Translation) -> None:
    if _lowercase_value(given.get("eval_strategy")) in ("no", "false"):
        result.settings |= {"eval_steps": 0, "dataset_test_split": None}
    elif _lowercase_value(given.get("eval_strategy")) == "steps":
        result.implied["eval_steps"] = result.settings.get("logging_steps") or 10  # TRL's default


def _server(given: dict[str, Any], result: Translation) -> None:
    if given.keys() & {"vllm_server_host", "vllm_server_port"} and not result.settings.get("vllm_server_base_url"):
        host = str(given.get("vllm_server_host", "0.0.0.0")).replace("0.0.0.0", "127.0.0.1")
        result.settings["vllm_server_base_url"] = f"http://{host}:{given.get('vllm_server_port', 8000)}"


def _rewards(given: dict[str, Any], result: Translation) -> None:
    names = given.get("reward_funcs", [])
    names = list(names) if isinstance(names, list | tuple) else [names]
    model = given.get("reward_model_name_or_path")
    rewards = ([model] if model else []) + list(map(_reward_spec, names))
    if rewards:
        result.put("rewards", rewards, "reward_funcs")


def _reward_spec(name: Any) -> Any:
    """Return the spec of a reward as TRL's command names it: one of TRL's own, or `package.module.function`."""
    if not isinstance(name, str):
        return name
    if name in TRL_REWARDS:
        return TRL_REWARDS[name]
    parts = name.split(".")
    is_dotted_path = len(parts) > 1 and all(map(str.isidentifier, parts)) and not os.path.exists(name)
    return f"{'.'.join(parts[:-1])}:{parts[-1]}" if is_dotted_path else name
