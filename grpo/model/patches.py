"""Every lasting change to a transformers model that is to be trained, in the order in which they must be made."""

from pathlib import Path
from typing import Any

import torch

from grpo.config.recipe import Config
from grpo.config.sections import AdapterConfig
from grpo.model.adapters import lora
from grpo.model.adapters.files import read_settings
from grpo.model.adapters.quantize import quantize_blocks
from grpo.model.adapters.settings import KEPT_KEYS
from grpo.model.freezing import freeze
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.runtime.hardware import DTYPES


def patch_for_training(
    model: LanguageModel,
    files: ModelFiles,
    config: Config,
    device: torch.device,
    resumed: Path | None,
    *,
    has_warm_start: bool,
) -> None:
    """Add adapters, frozen weights, quantization and gradient checkpointing, as the config asks.

    Before this, `use_packs` replaces attention and the output layer, once they have matched the stock model. After
    this, `upcast` wraps the resulting layers, once a block has overflowed fp16.
    """
    model.trains_entropy = config.entropy_coef != 0 or config.has_own_loss
    # 1. Adapters, which wrap linear layers.
    settings = adapter_settings(model, files, config, resumed)
    if settings:
        with_reference = has_warm_start or bool(files.adapter)
        lora.add_adapters(model, settings, config.seed, with_reference=with_reference, has_kl=config.beta > 0)
    if files.adapter:
        lora.load_adapter(model, files.adapter, DTYPES[config.precision])
    freeze(model, config.frozen_parameters, train_vision=config.train_vision)
    # 2. Quantization, which replaces the linear layers inside the adapters.
    if config.load_in_4bit:
        quantize_blocks(model, device, config.bnb_4bit_quant_type)
    # 3. Checkpointing, which wraps whole blocks.
    if config.gradient_checkpointing:
        model.checkpoint_blocks()
        if config.train_vision:
            model.checkpoint_tower()


def adapter_settings(
    model: LanguageModel, files: ModelFiles, config: AdapterConfig, resumed: Path | None = None
) -> dict[str, Any] | None:
    """Return peft's settings for the run's adapter, or None if it trains all weights."""
    if not (config.lora_rank or files.adapter):
        return None
    folder = files.adapter or resumed
    if folder:  # a stored adapter keeps its own layers, which may differ from those that the config would choose
        return {key: value for key, value in read_settings(model.lm, folder).items() if key in KEPT_KEYS}
    names = [name for name in config.lora_target_modules if name != "all-linear"]
    targets = lora.target_settings(model, names, train_vision=config.train_vision)
    shape = {"r": config.lora_rank, "lora_alpha": config.lora_alpha or config.lora_rank}
    return shape | targets | {"modules_to_save": config.lora_modules_to_save}
