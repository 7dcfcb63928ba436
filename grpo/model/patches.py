"""Every lasting change to a transformers model that is to be trained, in the order in which they must be made."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from grpo.config.recipe import Config
from grpo.config.sections import AdapterConfig
from grpo.errors import InputError, suggest
from grpo.model.adapters import lora
from grpo.model.adapters.files import read_settings
from grpo.model.adapters.quantize import quantize_blocks
from grpo.model.adapters.settings import KEPT_KEYS
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.model.vision.towers import tower_weights, vision_weights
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
        lora.add_adapters(model, settings, config.seed, with_reference=with_reference, has_kl=config.needs_reference)
    if files.adapter:
        lora.load_adapter(model, files.adapter, DTYPES[config.precision])
    freeze(model, config.frozen_parameters, train_vision=config.train_vision)
    # 2. Quantization, which replaces the linear layers inside the adapters.
    if config.load_in_4bit:
        quantize_blocks(model, device, config.bnb_4bit_quant_type)
    # 3. Checkpointing, which wraps whole blocks.
    if config.gradient_checkpointing:
        model.checkpoint_blocks(float(config.gradient_checkpointing))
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


def matching_weights(lm: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """Return the weights that the patterns name, directly or by a module. A tied weight answers to all its names."""
    weights = list(lm.named_parameters(remove_duplicate=False))
    chosen = set()
    for pattern in patterns:
        found = {id(weight) for name, weight in weights if _matches(name, pattern)}
        if not found:
            nearest = suggest(pattern, (name for name, _ in weights))
            raise InputError(f"frozen_parameters has '{pattern}', which names no weight of the model.{nearest}")
        chosen |= found
    return {name: weight for name, weight in lm.named_parameters() if id(weight) in chosen}


def freeze(model: LanguageModel, patterns: Sequence[str], *, train_vision: bool = False) -> None:
    """Take a multimodal model's towers, and the weights that `patterns` name, out of training.

    They then get no gradient and no optimizer state.
    """
    towers = tower_weights(model.lm, except_vision=train_vision)
    for name, weight in (towers | matching_weights(model.lm, patterns)).items():
        if weight.requires_grad:
            weight.requires_grad_(False)
            model.frozen.add(name)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("frozen_parameters leaves nothing to train. Freeze fewer weights.")
    if train_vision and not any(weight.requires_grad for weight in vision_weights(model.lm).values()):
        raise InputError(
            "train_vision finds nothing to train in the tower: its weights are frozen, or none has an adapter. Name "
            "its layers among the adapter's target modules too, or turn train_vision off."
        )


def _matches(name: str, pattern: str) -> bool:
    """Match a weight's name. A LoRA factor also answers to the weight that it would change."""
    layer, is_factor, _ = name.partition(".lora_")
    names = (name, f"{layer}.weight") if is_factor else (lora.stock_name(name),)
    return any(fnmatchcase(own, pattern) or fnmatchcase(own, f"{pattern}.*") for own in names)
