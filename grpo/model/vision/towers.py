"""The parts of a multimodal model: its language model, and its towers, which text never reaches.

transformers has two classes for such a checkpoint, which name the same weight differently:

    the config's class    Qwen3_5ForConditionalGeneration    model.language_model.layers.0.mlp.up_proj.weight
    the text class        Qwen3_5ForCausalLM                 model.layers.0.mlp.up_proj.weight

This trainer loads the config's class. Adapters and older checkpoints may come from the text class.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def is_multimodal(lm: Any) -> bool:
    return lm.config.get_text_config() is not lm.config


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def has_text_class(lm: Any) -> bool:
    """Return whether `AutoModelForCausalLM` would load this model's checkpoint in another class, without its towers."""
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(lm.config.model_type, type(lm).__name__) != type(lm).__name__


def tower_weights(lm: Any, *, except_vision: bool = False) -> dict[str, nn.Parameter]:
    """Return the weights of the vision and audio towers and their projectors."""
    if not is_multimodal(lm):
        return {}
    text_parts = (lm.get_decoder(), lm.get_input_embeddings(), lm.get_output_embeddings())
    for_text = {id(weight) for part in text_parts if part is not None for weight in part.parameters()}
    weights = {name: weight for name, weight in lm.named_parameters() if id(weight) not in for_text}
    return {name: weight for name, weight in weights.items() if "audio" in name} if except_vision else weights


def vision_weights(lm: Any) -> dict[str, nn.Parameter]:
    """Return the weights of the vision tower and its projector."""
    others = tower_weights(lm, except_vision=True)
    return {name: weight for name, weight in tower_weights(lm).items() if name not in others}


def tower_modules(lm: Any, *, except_vision: bool = False) -> list[str]:
    """Return the names of the outermost modules that hold only weights of towers."""
    in_towers = {id(weight) for weight in tower_weights(lm, except_vision=except_vision).values()}
    if not in_towers:
        return []
    names: list[str] = []
    for name, module in lm.named_modules():
        weights = {id(weight) for weight in module.parameters()}
        if weights and weights <= in_towers and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def tower_blocks(lm: Any) -> list[nn.Module]:
    modules = (module for name in tower_modules(lm) for module in lm.get_submodule(name).modules())
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def decoder_prefix(lm: Any) -> str:
    """Return how the names of the embeddings and blocks start, such as `model.language_model.`."""
    decoder = lm.get_decoder()
    return _prefix_of(lm, getattr(decoder, "base_model", decoder))


def renamer(lm: Any) -> Callable[[str], str]:
    """Return a function that gives a module's or a tensor's name in `lm`, from its name in either class."""
    own_starts = {_first_two_parts(name) for name in (*dict(lm.named_modules()), *lm.state_dict())}
    decoder = decoder_prefix(lm)
    head = _prefix_of(lm, lm.get_output_embeddings())
    own_prefixes = {"model.language_model.": decoder, "model.": decoder, "lm_head.": head}

    def rename(name: str) -> str:
        if _first_two_parts(name) in own_starts:
            return name
        for prefix, own_prefix in own_prefixes.items():
            if name.startswith(prefix):
                return own_prefix + name.removeprefix(prefix)
        return name

    return rename


def _first_two_parts(name: str) -> str:
    return ".".join(name.split(".")[:2])


def _prefix_of(lm: Any, part: nn.Module) -> str:
    return next((f"{name}." for name, module in lm.named_modules() if module is part and name), "")
