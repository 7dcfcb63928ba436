"""Split a user's DeepSpeed config into recipe settings, loss scale settings and engine settings."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grpo.errors import InputError, Problems, suggest

PASSED_ON = {
    "zero_optimization", "data_types", "communication_data_type", "prescale_gradients", "gradient_predivide_factor",
    "comms_logger",
}  # fmt: skip
NO_EFFECT = {
    **dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"],
        "prompts_per_step, num_generations and micro_batch_tokens set the batch",
    ),
    **dict.fromkeys(
        ["steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "tensorboard",
         "wandb", "comet", "csv_monitor", "timers", "log_level", "comms_config", "monitor_config"],
        "the trainer keeps its own logs",
    ),
    **dict.fromkeys(["zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"], "the optimizer is torch's AdamW"),
    "activation_checkpointing": "set gradient_checkpointing in the recipe",
    "checkpoint": "the trainer has its own checkpoint format",
    "aio": "nothing is offloaded to disk",
    **dict.fromkeys(
        ["sparse_gradients", "disable_allgather", "graph_harvesting", "seq_parallel_communication_data_type",
         "use_data_before_expert_parallelism"],
        "the trainer has no use for it",
    ),
    "dataloader_drop_last": "the last step of an epoch is always kept",
}  # fmt: skip
UNSUPPORTED = {
    "amp", "torch_autocast", "pipeline", "tensor_parallel", "expert_parallel", "hybrid_engine", "autotuning", "compile",
    "elasticity", "compression_training", "data_efficiency", "weight_quantization", "curriculum_learning", "eigenvalue",
    "progressive_layer_drop", "nebula",
}  # fmt: skip
SCALE_KEYS = {
    "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale",
}  # fmt: skip
# These have no effect: master weights and Adam's moments are always fp32, and gradients are always checked.
FIXED_PRECISION_KEYS = {
    "auto_cast", "fp16_master_weights_and_grads", "bf16_master_weights_and_grads", "bf16_optimizer_states",
    "immediate_grad_update", "check_grad_overflow",
}  # fmt: skip
OPTIMIZER_KEYS = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
SCHEDULERS = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
SCHEDULER_KEYS = {"warmup_max_lr": "learning_rate", "warmup_num_steps": "warmup_steps", "total_num_steps": "max_steps"}
SCHEDULER_SHAPE = {"warmup_min_lr": 0, "warmup_min_ratio": 0, "cos_min_ratio": 0, "warmup_type": "linear"}


@dataclass
class DeepSpeedConfig:
    """A parsed config. An "auto" or null value counts as absent, so that the recipe or a default fills it."""

    engine: dict[str, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, tuple[str, Any]] = field(default_factory=dict)  # recipe key -> (the config's key, its value)
    disabled: set[str] = field(default_factory=set)  # precisions that the config turns off
    notes: list[str] = field(default_factory=list)

    def set_recipe_key(self, recipe_key: str, ds_key: str, value: Any) -> None:
        other_key, other = self.recipe.setdefault(recipe_key, (ds_key, value))
        if other != value:
            raise InputError(f"In the DeepSpeed config, {other_key} ({other}) and {ds_key} ({value}) clash. Keep one.")

    def note_no_effect(self, key: str, reason: str) -> None:
        self.notes.append(f"{key} in the DeepSpeed config has no effect: {reason}.")


def parse_ds_config(raw: dict[str, Any]) -> DeepSpeedConfig:
    if "distributed_type" in raw or "compute_environment" in raw:
        raise InputError(_advice_on_accelerate(raw))
    raw = {"bf16" if key == "bfloat16" else key: value for key, value in _without_comments(raw).items()}
    parsed = DeepSpeedConfig()
    problems = Problems()
    for read in (_read_precision, _read_optimizer, _read_scheduler, _read_other_keys):
        with problems.collecting():
            read(raw, parsed)
    with problems.collecting():
        known = {*PASSED_ON, *NO_EFFECT, *UNSUPPORTED, "fp16", "bf16", "optimizer", "scheduler", "gradient_clipping"}
        check_keys(raw, "", known)
    problems.raise_if_any()
    return parsed


def check_keys(block: dict[str, Any], prefix: str, known: Collection[str]) -> None:
    unknown = [key for key in block if key not in known]
    Problems(
        f"'{prefix}{key}' is not a key of a DeepSpeed config.{suggest(key, known)}" for key in unknown
    ).raise_if_any()


def _read_other_keys(raw: dict[str, Any], parsed: DeepSpeedConfig) -> None:
    _block(raw, "zero_optimization")
    problems = Problems()
    for key, value in _without_auto(raw).items():
        if key in PASSED_ON:
            parsed.engine[key] = value
        elif key in NO_EFFECT:
            parsed.note_no_effect(key, NO_EFFECT[key])
        elif key == "gradient_clipping":
            parsed.set_recipe_key("max_grad_norm", key, value)
        elif key in UNSUPPORTED and _is_switched_on(key, value):
            problems.append(f"'{key}' in the DeepSpeed config is not supported. Remove it.")
    problems.raise_if_any()


def _is_switched_on(key: str, block: Any) -> bool:
    if not isinstance(block, dict):
        return bool(block)
    if key == "compile":
        return bool(block.get("deepcompile"))
    if key in ("tensor_parallel", "expert_parallel"):
        return any(block.get(size, 0) not in (0, 1) for size in ("autotp_size", "tp_size", "autoep_size", "ep_size"))
    return bool(block.get("enabled", key in ("pipeline", "compression_training") and block))


def _without_comments(block: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_comments(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if not str(key).lower().startswith(("_", "//", "#", "comment"))
    }


def _advice_on_accelerate(raw: dict[str, Any]) -> str:
    settings = _block(raw, "deepspeed_config")
    stage = str(settings.get("zero_stage", 3 if raw.get("distributed_type") == "FSDP" else 1))
    offloads = settings.get("offload_optimizer_device") == "cpu"
    if stage in ("2", "3") or offloads:
        name = f"ds_zero{3 if stage == '3' else 2}{'_offload' if offloads else ''}.json"
    else:
        name = "ds_config.json"
    flags = f"--ds {settings.get('deepspeed_config_file') or name}"
    if raw.get("mixed_precision") in ("bf16", "fp16"):
        flags += f" --precision {raw['mixed_precision']}"
    return f"This is a config of Accelerate, and not of DeepSpeed. The same here is: {flags}"


def _without_auto(block: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquoted(value)
        for key, value in block.items()
        if value is not None and str(value).strip().lower() != "auto"
    }


def _unquoted(value: Any) -> Any:
    """Convert the numbers and booleans that were written as strings."""
    if isinstance(value, dict):
        return _without_auto(value)
    if isinstance(value, list):
        return list(map(_unquoted, value))
    with suppress(ValueError, AttributeError):
        return json.loads(value.lower())
    return value


def _block(raw: dict[str, Any], key: str) -> dict[str, Any]:
    block = raw.get(key) or {}
    if not isinstance(block, dict):
        raise InputError(f"'{key}' in the DeepSpeed config must be an object with keys, not {block!r}.")
    return block


def _read_precision(raw: dict[str, Any], parsed: DeepSpeedConfig) -> None:
    for name, scale_keys in (("fp16", SCALE_KEYS), ("bf16", set())):
        check_keys(_block(raw, name), f"{name}.", {"enabled", *scale_keys, *FIXED_PRECISION_KEYS})
        block = _without_auto(_block(raw, name))
        enabled = block.get("enabled")
        if enabled not in (True, False, None):
            raise InputError(f'{name}.enabled in the DeepSpeed config must be true, false or "auto", not {enabled!r}.')
        if enabled and "precision" in parsed.recipe:
            raise InputError("The DeepSpeed config enables both fp16 and bf16. Enable one of them.")
        if enabled:
            parsed.set_recipe_key("precision", f"{name}.enabled", name)
        elif enabled is not None:
            parsed.disabled.add(name)
        for key in sorted(FIXED_PRECISION_KEYS & block.keys()):
            parsed.note_no_effect(f"{name}.{key}", "master weights are always fp32, and gradients are always checked")
        for key in sorted(scale_keys & block.keys()):
            value = parsed.loss_scale[key] = block[key]
            if not isinstance(value, int | float) or not 0 <= value <= (100 if "power" in key else 2.0**100):
                raise InputError(f"fp16.{key} in the DeepSpeed config is out of range or no number: {value!r}.")


def _read_optimizer(raw: dict[str, Any], parsed: DeepSpeedConfig) -> None:
    block = _block(raw, "optimizer")
    check_keys(block, "optimizer.", {"type", "params", "legacy_fusion"})
    if str(block.get("type", "adamw")).lower() not in ("adam", "adamw", "fusedadam", "cpuadam", "auto"):
        raise InputError(f"The DeepSpeed config asks for the optimizer {block['type']}. Only AdamW is supported.")
    switches = {"torch_adam", "adam_w_mode", "bias_correction", "fused"}
    check_keys(_block(block, "params"), "optimizer.params.", {*OPTIMIZER_KEYS, "betas", *switches})
    for key, value in _without_auto(_block(block, "params")).items():
        if key in switches:
            parsed.note_no_effect(f"optimizer.params.{key}", "the optimizer is torch's AdamW")
        elif key != "betas":
            parsed.set_recipe_key(OPTIMIZER_KEYS[key], f"optimizer.params.{key}", value)
        elif not isinstance(value, list) or len(value) != 2:
            raise InputError(f"optimizer.params.betas in the DeepSpeed config must be two numbers, not {value!r}.")
        else:
            for index, beta in enumerate(value):
                if beta != "auto":
                    parsed.set_recipe_key(f"adam_beta{index + 1}", f"optimizer.params.betas[{index}]", beta)


def _read_scheduler(raw: dict[str, Any], parsed: DeepSpeedConfig) -> None:
    block = _block(raw, "scheduler")
    check_keys(block, "scheduler.", {"type", "params"})
    kind = block.get("type", "auto")
    if kind != "auto":
        if str(kind) not in SCHEDULERS:
            raise InputError(f"The DeepSpeed scheduler {kind} is not supported. Use one of {', '.join(SCHEDULERS)}.")
        parsed.set_recipe_key("lr_scheduler_type", f"scheduler.type {kind}", SCHEDULERS[kind])
    check_keys(_block(block, "params"), "scheduler.params.", {*SCHEDULER_KEYS, *SCHEDULER_SHAPE})
    for key, value in _without_auto(_block(block, "params")).items():
        if key in SCHEDULER_KEYS:
            parsed.set_recipe_key(SCHEDULER_KEYS[key], f"scheduler.params.{key}", value)
        elif value != SCHEDULER_SHAPE[key]:
            parsed.note_no_effect(f"scheduler.params.{key}", "the learning rate rises linearly from 0, and decays to 0")
