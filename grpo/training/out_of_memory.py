"""After running out of memory: one change of settings that helps in that phase, and that a resume accepts."""

from grpo.config.recipe import Config
from grpo.engine.layout import Layout


def advice(phase: str, config: Config, layout: Layout, *, prompt_tokens: int, on_cpu: bool, has_begun: bool) -> str:
    """Flags to add to the command. Adapters cannot be added once a run `has_begun`."""
    sequence_tokens = prompt_tokens + config.max_completion_length
    group_tokens = prompt_tokens + config.num_generations * config.max_completion_length
    micro_batch_tokens, cache_tokens = int(config.micro_batch_tokens), int(config.sampler_cache_tokens)
    # A budget is halved from what a step can use of it. One sequence is held whatever the budget.
    step_tokens = config.prompts_per_step * group_tokens
    if config.colocates_vllm and not on_cpu:
        if phase in ("starting vLLM", "sampling"):
            return f"--vllm_gpu_memory_utilization {0.8 * config.vllm_gpu_memory_utilization:.2g}"
        if phase != "loading the model" and not config.vllm_enable_sleep_mode:
            return "--vllm_enable_sleep_mode true"
    if phase == "sampling" and min(cache_tokens, step_tokens) > sequence_tokens:
        return f"--sampler_cache_tokens {max(sequence_tokens, min(cache_tokens, step_tokens) // 2)}"
    if phase == "update" and not config.gradient_checkpointing:
        return "--gradient_checkpointing true"
    if phase in ("reference", "update") and min(micro_batch_tokens, step_tokens) > sequence_tokens:
        return f"--micro_batch_tokens {max(sequence_tokens, min(micro_batch_tokens, step_tokens) // 2)}"
    # The phase cannot shrink without changing the result, so make room beside it.
    if not on_cpu and not layout.offloads_optimizer and not config.lora_rank:
        return "--ds ds_zero3_offload.json" if layout.stage == 3 else "--ds ds_zero2_offload.json"
    if not has_begun and not config.lora_rank:
        return "--lora_rank 16"
    if phase in ("sampling", "reference", "update") and config.max_completion_length > 1:
        return f"--max_completion_length {config.max_completion_length // 2}"
    if config.beta and not config.lora_rank:
        return "--beta 0"  # drops the reference
    return ""
