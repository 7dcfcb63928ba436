"""Every lasting change to a transformers model that is to be trained, in the order in which they must be made."""

from typing import Any

from grpo.config.recipe import Config
from grpo.distributed.world import World
from grpo.model import lora
from grpo.model.language_model import LanguageModel
from grpo.model.probe import choose_path


def patch_for_training(
    model: LanguageModel, tokenizer: Any, config: Config, world: World, *, has_warm_start: bool
) -> str | None:
    """Returns why the model cannot take the shared-prefix path, if it cannot.

    One patch comes later: `upcast` wraps whatever layers these leave, once a block has overflowed fp16.
    """
    # 1. Attention and the output layer. The probe compares them with the stock model, so nothing else is changed yet.
    reason = choose_path(model, tokenizer, config.max_prompt_length + config.max_completion_length, world)
    # 2. Adapters, which replace linear layers.
    if config.lora_rank:
        alpha = config.lora_alpha or config.lora_rank
        lora.add_adapters(model, config.lora_rank, alpha, config.seed, with_reference=has_warm_start)
    # 3. Checkpointing, which wraps whole blocks.
    if config.gradient_checkpointing:
        model.checkpoint_blocks()
    return reason
