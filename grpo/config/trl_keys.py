"""Keys of TRL's `GRPOConfig` that differ from ours: taken where they have one meaning, explained otherwise."""

from typing import Any

from grpo.errors import InputError

RENAMED = {
    "model_name_or_path": "model", "dataset_name": "data", "reward_funcs": "rewards", "lora_r": "lora_rank",
    "deepspeed": "ds",
}  # fmt: skip
_BATCH = (
    "It counted prompts in TRL 0.14 and has counted completions since. Set `prompts_per_step`: batch size x "
    "accumulation x GPUs for 0.14, and that over `num_generations` for later versions. "
    "`micro_batch_tokens` sets the memory."
)
EXPLAINED = {
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": "Set `prompts_per_step` for the whole step; `micro_batch_tokens` splits it.",
    "generation_batch_size": "Set `prompts_per_step`, and `num_iterations` for several updates on one batch.",
    "steps_per_generation": "Set `prompts_per_step`, and `num_iterations` for several updates on one batch.",
    "per_device_eval_batch_size": "`sampler_cache_tokens` sets how many rows are sampled at once.",
    "eval_strategy": "Every epoch's end is evaluated. Set `eval_steps` for more, or `eval_fraction: 0` for none.",
    "save_strategy": "Set `save_steps` or `save_minutes`.",
    "resume_from_checkpoint": "Pass `--resume`.",
    "use_peft": "Set `lora_rank`.",
    "torch_dtype": "Set `precision`.",
    "dtype": "Set `precision`.",
    "model_init_kwargs": "Set `precision`; the attention implementation is chosen for you.",
    "num_mini_batches": "Set `num_iterations`.",
    "vllm_server_host": "Set `vllm_server_base_url`.",
    "vllm_server_port": "Set `vllm_server_base_url`.",
    "data_seed": "`seed` is the one seed.",
}
# Key: the values that mean what this trainer does anyway, and what to say about any other.
FIXED = {
    "vllm_tensor_parallel_size": (("1",), "A colocated engine has one device. `grpo serve` can span several."),
    "optim": (("adamw_torch", "adamw_torch_fused"), "The optimizer is AdamW."),
    "remove_unused_columns": (("false",), "Every column reaches the rewards."),
    "shuffle_dataset": (("true",), "The rows are shuffled for each epoch, by `seed`."),
    "disable_dropout": (("true",), "Dropout is always off."),
    "sync_ref_model": (("false",), "The reference never changes."),
    "repetition_penalty": (("1", "1.0"), "Sampling takes `temperature`, `top_k` and `top_p`, and no penalty."),
    "ds3_gather_for_generation": (("true",), "ZeRO-3 always gathers the weights to sample."),
    "push_to_hub": (("false",), "Upload the run's `final/` folder yourself."),
    "overwrite_output_dir": (("false",), "A run is never overwritten; choose another `output_dir`."),
    "logging_strategy": (("steps",), "Set `logging_steps`."),
}
NO_EFFECT = (
    "log_completions", "num_completions_to_print", "logging_first_step", "logging_dir", "log_on_each_node", "run_name",
    "dataloader_num_workers", "gradient_checkpointing_kwargs", "vllm_device", "vllm_group_port",
)  # fmt: skip
TURNED_OFF = "precisions turned off"  # the key under which `translate` lists `bf16: false` and `fp16: false`
TRL_KEYS = (*RENAMED, "fp16", "bf16", *EXPLAINED, *FIXED, *NO_EFFECT)


def translate(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings under our keys, and notes. Keys may be spelt with `-` for `_`."""
    result: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    notes, problems = [], []
    for original, value in settings.items():
        key, word = original.replace("-", "_"), str(value).lower()
        if key in NO_EFFECT:
            notes.append(f"TRL's {key} has no effect here.")
        elif key in EXPLAINED or (key in FIXED and word not in FIXED[key][0]):
            problems.append(f"TRL's {key} ({value}) is not taken. {EXPLAINED.get(key) or FIXED[key][1]}")
        elif key in ("fp16", "bf16") and word not in ("true", "false", "yes", "no", "1", "0", "none"):
            problems.append(f"{key} must be true or false, not {value!r}.")
        elif key in ("fp16", "bf16") and word in ("false", "no", "0"):
            result.setdefault(TURNED_OFF, set()).add(key)
        elif key not in FIXED and not (key in ("fp16", "bf16") and word == "none"):
            key, value = ("precision", key) if key in ("fp16", "bf16") else (RENAMED.get(key, key), value)
            if key in result and result[key] != value:
                problems.append(
                    f"{spellings[key]} and {original} both set {key}, to {result[key]} and {value}. Keep one."
                )
            result[key], spellings[key] = value, original
    if problems:
        raise InputError("\n".join(problems))
    return result, notes
