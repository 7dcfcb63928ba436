"""Every lasting change to a transformers model that is to be trained, in the order in which they must be made."""

from grpo.config.recipe import Config
from grpo.model import lora
from grpo.model.language_model import LanguageModel


def patch_for_training(model: LanguageModel, config: Config, *, has_warm_start: bool) -> None:
    """Before these, `use_packs` replaces attention and the output layer, once they have matched the stock model.

    After these, `upcast` wraps whatever layers they leave, once a block has overflowed fp16.
    """
    # 1. Adapters, which replace linear layers.
    if config.lora_rank:
        alpha = config.lora_alpha or config.lora_rank
        lora.add_adapters(model, config.lora_rank, alpha, config.seed, with_reference=has_warm_start)
    # 2. Checkpointing, which wraps whole blocks.
    if config.gradient_checkpointing:
        model.checkpoint_blocks()
