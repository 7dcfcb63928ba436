"""Keep a multimodal model's towers, and the weights that `frozen_parameters` names, as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from grpo.errors import InputError, suggest
from grpo.model.adapters import lora
from grpo.model.language_model import LanguageModel
from grpo.model.vision.towers import tower_weights, vision_weights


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
    """Take the towers and the named weights out of training, so that they get no gradient or optimizer state."""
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
