"""What TRL's classes have and these lack, with what to do instead."""

from collections.abc import Mapping
from typing import Any

from grpo.errors import InputError


class Unsupported(InputError, AttributeError):
    """A script has asked for a part of TRL that is not here. As an AttributeError, it lets `hasattr` answer."""


def _by_name(names_by_advice: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in names_by_advice.items() for name in names.split()}


# A subclass that overrides one of these would be ignored.
TRAINER_METHODS = _by_name(
    {
        "Name a loss of your own in `loss_type`, as docs/extending.md shows.": """
            compute_loss _compute_loss compute_liger_loss training_step _get_per_token_logps
            _get_per_token_logps_and_entropies get_high_entropy_mask get_off_policy_mask get_gamma_weights""",
        "Use `tools` or an `environment_factory` to shape an episode, and rewards to score it.": """
            _generate _generate_single_turn _generate_and_score_completions _prepare_inputs _calculate_rewards
            _tool_call_loop _move_model_to_vllm""",
        "The optimizer is AdamW, and the config sets it and its schedule.": """
            create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names
            get_optimizer_cls_and_kwargs get_optimizer_group""",
        "The trainer reads the rows itself. See `shuffle_dataset` and the mixtures in docs/data.md.": """
            get_train_dataloader get_eval_dataloader get_test_dataloader get_resumed_dataloader get_batch_samples
            _get_train_sampler _get_eval_sampler""",
        "Call `evaluate()`, or `grpo.generate` on the saved model.": "predict prediction_step evaluation_loop",
        "Use a callback's `on_save`.": "_save _save_checkpoint _load_from_checkpoint _maybe_log_save_evaluate",
    }
)
# TRL's trainer reads these attributes while it trains. Here, setting one would have no effect.
TRAINER_SETTINGS = _by_name(
    {
        "Set the setting of that name on `args`, before train().": """
            beta chat_template chat_template_kwargs entropy_coef epsilon_high generation_kwargs
            importance_sampling_level loss_type mask_truncated_completions max_completion_length
            max_tool_calling_iterations min_p multi_objective_aggregation neftune_noise_alpha num_generations
            num_generations_eval num_iterations off_policy_mask_threshold repetition_penalty reward_weights
            router_aux_loss_coef scale_rewards shuffle_dataset temperature top_entropy_quantile top_k top_p
            use_adaptive_entropy use_vllm vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
            vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_mode""",
        "Set `args.epsilon`, before train().": "epsilon_low",
        "Set `args.router_aux_loss_coef`, before train().": "aux_loss_enabled",
        "Set `args.generation_kwargs`, before train(). The stop tokens are those of the model's generation_config.": """
            generation_config eos_token_ids""",
        "Set `environment_factory`, before train().": "environment_factories environments",
        "A reward is logged under its function's `__name__`.": "reward_func_names",
        "Set `args.metrics` to functions like rewards, before train().": """
            compute_metrics preprocess_logits_for_metrics""",
        "Set `model`, before train().": "model_init",
        "Name a loss of your own in `loss_type`, as docs/extending.md shows.": "compute_loss_func",
        "Use `tools` or an `environment_factory` to shape an episode, and rewards to score it.": "rollout_func",
        "Change the rows of `train_dataset`, or set `args.prepare`, before train().": "data_collator",
        "The optimizer is AdamW, and the config sets it and its schedule.": "optimizer_cls_and_kwargs",
    }
)
TRAINER_NAMES = (
    TRAINER_METHODS
    | TRAINER_SETTINGS
    | _by_name(
        {
            "It lives only inside `train()`, and `args` sets it up. `state.log_history` has the figures.": """
                optimizer lr_scheduler get_learning_rates ref_model deepspeed llm vllm_client
                vllm_generation _metrics _logs""",
            "Use `add_callback`, `pop_callback` and `remove_callback`.": "callback_handler",
        }
    )
)
CONFIG_NAMES = _by_name(
    {
        "Set its fields directly.": """
            set_dataloader set_evaluate set_logging set_lr_scheduler set_optimizer set_push_to_hub set_save set_testing
            set_training""",
        "Use `to_dict()`.": "to_sanitized_dict",
        "Use `distributed_state`.": "parallel_mode",
    }
)


class OutdatedModel:
    """Stands in for the model object while that lacks the run's weights. It only describes the model."""

    DESCRIPTION = ("config", "generation_config", "name_or_path", "device", "dtype", "num_parameters")

    def __init__(self, model: Any, advice: str) -> None:
        self._model = model
        self.refusal = f"During this train(), the model object does not hold the trained weights. {advice}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self.DESCRIPTION:
            raise Unsupported(f"The model's '{name}' cannot be used. {self.refusal}")
        return getattr(self._model, name)

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise Unsupported(self.refusal)


def missing(owner: str, name: str, advice: Mapping[str, str]) -> AttributeError:
    if name.startswith("__"):  # Python looks for these itself
        return AttributeError(name)
    return Unsupported(f"This {owner} has no '{name}'. {advice.get(name, 'docs/trl.md lists what it has.')}")
