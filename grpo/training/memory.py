"""Estimate a rank's memory, and choose the token budgets from what is free."""

import math
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from grpo.config.recipe import Config
from grpo.distributed.hardware import DTYPES, free_bytes
from grpo.distributed.world import World
from grpo.engine.layout import Layout
from grpo.errors import InputError, first_line
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.model.probe import ruled_out_by_config
from grpo.sampling.cache import bytes_per_token, key_width

LIBRARY_BYTES = 1e9  # Python's modules on a CPU; the CUDA context on a GPU
# The smallest budget worth running, and the one beyond which a CPU or a GPU gets no faster.
BUDGET_RANGES = {"micro_batch_tokens": (256, 2048, 16384), "sampler_cache_tokens": (1024, 16384, 262144)}


@dataclass(frozen=True)
class MemoryModel:
    """Bytes on one device."""

    states: dict[str, float]  # held all the time
    gathered: float  # added while sampling
    optimizer_step: float  # added while the optimizer steps
    per_token: dict[str, float]  # for each token of each budget

    def peak(self, config: Config, ranks: int, prompt_tokens: int) -> dict[str, float]:
        """The parts of the peak, for a step whose completions all reach their limit."""
        group_tokens = prompt_tokens + config.num_generations * config.max_completion_length
        step_tokens = math.ceil(config.prompts_per_step / ranks) * group_tokens
        held = {key: size * min(step_tokens, getattr(config, key)) for key, size in self.per_token.items()}
        phases = {
            "sampling": self.gathered + held["sampler_cache_tokens"],
            "activations": held["micro_batch_tokens"],
            "the optimizer's step": self.optimizer_step,
        }
        largest = max(phases, key=phases.__getitem__)
        return self.states | {f"{largest}, the largest phase": phases[largest], "libraries": LIBRARY_BYTES}


def memory_model(config: Config, files: ModelFiles, layout: Layout, device: torch.device, ranks: int) -> MemoryModel:
    try:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(files.config)
    except ValueError as error:
        raise InputError(f"{files.name} is not a causal language model: {first_line(error)}") from None
    weights = trained = sum(weight.numel() for weight in skeleton.parameters())
    if config.lora_rank:
        linear = [layer for layer in skeleton.base_model.modules() if isinstance(layer, torch.nn.Linear)]
        trained = config.lora_rank * sum(layer.in_features + layer.out_features for layer in linear)
    text, width = files.config.get_text_config(), DTYPES[config.precision].itemsize
    hidden, layers = text.hidden_size, text.num_hidden_layers
    kv_width = key_width(text)
    block = 8 * hidden + width * (8 * hidden + 4 * (getattr(text, "intermediate_size", 0) or 4 * hidden) + 8 * kv_width)
    activations = layers * hidden * width + 2 * block if config.gradient_checkpointing else (layers + 1) * block
    scales_logits = any(getattr(text, key, None) not in (None, 1) for key in ("logits_scaling", "logit_scale"))
    longest = config.max_prompt_length + config.max_completion_length
    if scales_logits or ruled_out_by_config(LanguageModel(skeleton), longest):
        activations += 20 * text.vocab_size  # the plain path holds whole logits, in several copies

    copy = weights * width / (ranks if layout.stage == 3 else 1)
    on_device = 0 if layout.offloads_optimizer and device.type != "cpu" else trained / ranks
    states = {
        "weights": copy,
        "reference": copy if config.beta and not config.lora_rank else 0,
        "gradients": trained * width / (ranks if layout.stage >= 2 else 1),
        "master weights and AdamW": 12 * on_device,
    }
    per_token = {"micro_batch_tokens": activations, "sampler_cache_tokens": bytes_per_token(text)}
    return MemoryModel(states, weights * width if layout.stage == 3 else 0, 4 * on_device, per_token)


def choose_budgets(config: Config, memory: MemoryModel, world: World) -> dict[str, int]:
    """For each `auto` budget, the largest power of two that takes at most half of the spare memory."""
    spare = min(world.gather(free_bytes(world.device))) - sum(memory.states.values()) - memory.gathered
    budgets = {}
    for key, (tokens, cpu_most, gpu_most) in BUDGET_RANGES.items():
        most = cpu_most if world.device.type == "cpu" else gpu_most
        while tokens < most and 2 * tokens * memory.per_token[key] <= spare / 2:
            tokens *= 2
        budgets[key] = tokens if getattr(config, key) == "auto" else getattr(config, key)
    return budgets
