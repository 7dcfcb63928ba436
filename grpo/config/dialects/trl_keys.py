"""The keys of TRL's configs, and of recipes written for it, that are not settings here. See docs/trl.md."""

from typing import Any

# TRL 1.21's defaults, where they differ from ours.
DEFAULTS: dict[str, Any] = {
    "output_dir": "trainer_output", "seed": 42, "num_train_epochs": 3.0, "logging_steps": 10, "beta": 0.0,
    "use_bias_correction_kl": True, "max_completion_length": 512, "gradient_checkpointing": True,
    "vllm_importance_sampling_mode": "sequence_mask", "router_aux_loss_coef": "auto", "learning_rate": 1e-6,
    "scale_rewards": "group",
}  # fmt: skip
# The rewards that TRL's own command knows by name.
TRL_REWARDS: dict[str, Any] = {
    "accuracy_reward": "trl.rewards:accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards:reasoning_accuracy_reward",
    "think_format_reward": "trl.rewards:think_format_reward",
    "get_soft_overlong_punishment": {
        "name": "trl.rewards:get_soft_overlong_punishment",
        "args": {"max_completion_len": 1280, "soft_punish_cache": 256},
    },
}
RENAMED = {
    "model_name_or_path": "model", "dataset_name": "data", "dataset_id_or_path": "data",
    "lora_r": "lora_rank", "deepspeed": "ds", "activation_checkpointing": "gradient_checkpointing",
    "teacher_model_name_or_path": "teacher_model", "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
}  # fmt: skip
GENERATION_KEYS = ("generation_batch_size", "steps_per_generation")
BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps", *GENERATION_KEYS)
# Each of these has a rule in trl.py.
CONVERTED = {
    "reward_funcs": "Taken as `rewards`. It may also name a function by its dotted path, or one of TRL's own, such as "
    "`accuracy_reward`, which is then imported from TRL.",
    "reward_model_name_or_path": "Becomes the first of `rewards`.",
    "fp16": "Sets `precision`.",
    "bf16": "Sets `precision`.",
    "dtype": "Sets `precision` if it is a half one, and nothing else sets it.",
    "torch_dtype": "As `dtype`.",
    "model_init_kwargs": "Its `dtype`, `revision`, `trust_remote_code` and `quantization_config` are taken.",
    "quantization_config": "One for 4 bits sets `load_in_4bit` and `bnb_4bit_quant_type`.",
    "generation_kwargs": "Its `temperature`, `top_k`, `top_p`, `min_p`, `max_new_tokens`, `stop_strings` and "
    "`eos_token_id` are taken, and win over those settings.",
    "lr_scheduler_kwargs": "Its `min_lr_rate` is taken.",
    "optim": "AdamW in fp32 runs in place of its 8-bit and paged forms, with a notice. Other optimizers are refused.",
    "use_peft": "Turns LoRA on, with rank 16 and alpha 32 unless they are set.",
    "eval_strategy": "`no` drops `eval_steps` and `dataset_test_split`. With `steps`, `eval_steps` is by default "
    "`logging_steps`. Every epoch's end is evaluated in any case.",
    "vllm_server_host": "Sets `vllm_server_base_url`.",
    "vllm_server_port": "Sets `vllm_server_base_url`.",
}
_NO_ADAPTER_VARIANTS = "Only plain LoRA is trained."
# For each key: the values that match this trainer's behaviour, and the advice for any other. `null` is always accepted.
FIXED = {
    "optim_args": ((), "Set `adam_beta1`, `adam_beta2` and `adam_epsilon`."),
    "optim_target_modules": ((), "The optimizer is AdamW."),
    "train_sampling_strategy": (("random",), "Set `shuffle_dataset`."),
    "data_seed": ((), "`seed` is the one seed."),
    "dataloader_drop_last": (("false",), "An epoch's last, shorter step is kept."),
    "resume_from_checkpoint": (("false",), "Pass `--resume`, or give it to `train()`."),
    "repetition_penalty": (("1", "1.0"), "Sampling has no penalty. A reward can have one."),
    "use_adaptive_entropy": (("false",), "`entropy_coef` is constant."),
    "off_policy_mask_threshold": ((), "Set `vllm_importance_sampling_mode`."),
    "label_smoothing_factor": (("0", "0.0"), "GRPO has no labels."),
    "neftune_noise_alpha": ((), "No noise is added."),
    "cast_lm_head_to_fp32": (("false",), "The softmax is in fp32, and the output layer in `precision`."),
    "use_cpu": (("false",), 'Set CUDA_VISIBLE_DEVICES="". `GRPOConfig` takes it on a machine without a GPU.'),
    "fsdp": (("", "false", "[]"), "Name `ds_zero3.json` as the DeepSpeed config."),
    "parallelism_config": ((), "Training is data parallel, with ZeRO."),
    "vllm_tensor_parallel_size": (("1",), "A colocated engine has one device. `grpo serve` can span several."),
    "vllm_structured_outputs_regex": ((), "Sampling is not constrained."),
    "hub_token": ((), "Settings are saved with the run, so set HF_TOKEN instead. `GRPOConfig` does take it."),
    "load_in_8bit": (("false",), "Set `load_in_4bit`."),
    "bias": (("none",), _NO_ADAPTER_VARIANTS),
    "use_dora": (("false",), _NO_ADAPTER_VARIANTS),
    "use_rslora": (("false",), "Multiply `lora_alpha` by the root of the rank."),
    "lora_target_parameters": (("[]",), "Leave `lora_target_modules` out, and a mixture's experts get adapters too."),
}  # fmt: skip
# The keys that have no effect, grouped by the reason.
_NO_EFFECT = {
    "the trainer keeps its own logs": """
        log_completions num_completions_to_print log_unique_prompts log_multimodal logging_strategy logging_first_step
        logging_dir logging_nan_inf_filter log_on_each_node log_level log_level_replica disable_tqdm
        trackio_bucket_id trackio_static_space_id include_num_input_tokens_seen debug
        skip_memory_metrics""",
    "W&B reads WANDB_ENTITY, WANDB_PROJECT and the like from the environment": """
        wandb_entity wandb_project wandb_run_group wandb_log_unique_prompts""",
    "only `GRPOTrainer` uploads to the hub, and only the trained model": """
        push_to_hub hub_model_id hub_model_revision hub_revision hub_strategy hub_always_push
        push_to_hub_revision overwrite_hub_revision log_completions_hub_repo""",
    "a run is never overwritten, and its checkpoints are always whole": """
        overwrite_output_dir save_only_model save_on_each_node save_safetensors enable_jit_checkpoint
        restore_callback_states_from_checkpoint""",
    "held-out rows are evaluated by their reward whenever there are any": """
        do_train do_eval do_predict eval_delay per_device_eval_batch_size prediction_loss_only
        eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
        bf16_full_eval fp16_full_eval benchmarks""",
    "the trainer chooses its own kernels and batches": """
        attn_implementation tf32 use_liger_kernel use_liger_loss liger_kernel_config use_cache cache_implementation
        torch_compile_backend torch_compile_mode torch_empty_cache_steps auto_find_batch_size pad_to_multiple_of
        gradient_checkpointing_kwargs activation_checkpointing_kwargs full_determinism average_tokens_across_devices
        use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config
        ds3_gather_for_generation vllm_device vllm_dtype vllm_group_port vllm_model_impl vllm_max_model_length
        vllm_max_model_len vllm_enable_prefix_caching use_bnb_nested_quant bnb_4bit_quant_storage lora_task_type""",
    "the launcher starts the ranks, and DeepSpeed joins them": """
        num_processes accelerator_config fsdp_config ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        local_rank ddp_static_graph ddp_backend ddp_timeout ignore_bias_buffers""",
    "the trainer reads the rows itself, and every column reaches the rewards": """
        remove_unused_columns label_names length_column_name dataset_num_proc dataset_configs
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order""",
    "dropout is always off": "disable_dropout lora_dropout",
    "it belongs to a feature that this trainer lacks": """
        vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target""",
    "give a reward its options in `args`": """
        code_language code_eval_test_batch_size code_eval_scoring_mode cosine_min_value_wrong cosine_max_value_wrong
        cosine_min_value_correct cosine_max_value_correct cosine_max_len repetition_n_grams repetition_max_penalty""",
}
NO_EFFECT = {key: reason for reason, keys in _NO_EFFECT.items() for key in keys.split()}
TRL_KEYS = (*RENAMED, *BATCH_KEYS, *CONVERTED, *FIXED, *NO_EFFECT)
