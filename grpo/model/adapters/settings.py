"""Check the LoRA settings of a run, and those of an adapter that it starts from, before any weights load."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo.config.recipe import Config
from grpo.config.sections import AdapterConfig
from grpo.errors import InputError, Problems, suggest
from grpo.model.adapters.saved_weights import SAVED_KEYS
from grpo.model.embeddings import embedding_names, is_named
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.model.vision.towers import tower_modules

# The keys of peft's config that decide an adapter's shape and scale.
KEPT_KEYS = (
    "r", "lora_alpha", "target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
    "layers_pattern", "rank_pattern", "alpha_pattern", "use_rslora", *SAVED_KEYS,
)  # fmt: skip
# These describe the adapter, or only matter beside a refused key. Any other key that is set, a new one too, is refused.
DESCRIPTIVE_KEYS = (
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config",
)  # fmt: skip
# Other initialisations, such as PiSSA, change the base model's weights too.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")


def refuse_variants(adapter: dict[str, Any], name: str) -> None:
    """Raise if peft's config of an adapter asks for more than plain LoRA."""
    if adapter.get("peft_type") != "LORA":
        raise InputError(f"{name} is no LoRA adapter, but {adapter.get('peft_type')}. Only LoRA is trained.")
    taken = (*KEPT_KEYS, *DESCRIPTIVE_KEYS, "lora_dropout", "init_lora_weights")
    variants = [key for key, value in adapter.items() if key not in taken and value and value != "none"]
    if adapter.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
        variants.append("init_lora_weights")
    if variants:
        raise InputError(
            f"{name} is no plain LoRA adapter ({', '.join(variants)}). Take plain LoRA. If the adapter is trained "
            "already, merge it with peft, and train from the merged model."
        )


def adapter_warnings(config: AdapterConfig, files: ModelFiles) -> list[str]:
    warnings = []
    dropout = files.adapter_config.get("lora_dropout")
    if dropout:
        warnings.append(f"The adapter's lora_dropout {dropout} has no effect: dropout is always off.")
    for key in ("lora_target_modules", "lora_modules_to_save"):
        if getattr(config, key) and not config.lora_rank:
            warnings.append(f"{key} has no effect, since lora_rank is 0: all weights train.")
    return warnings


def with_adapter_settings(config: Config, files: ModelFiles) -> Config:
    """Return the config with the rank, alpha and base weights of the model, if the model is an adapter."""
    adapter = files.adapter_config
    if not adapter:
        return config
    refuse_variants(adapter, files.name)
    stored = {"lora_rank": adapter["r"], "lora_alpha": float(adapter["lora_alpha"])}
    for key, value in stored.items():
        if getattr(config, key) and getattr(config, key) != value:
            raise InputError(
                f"{files.name} is an adapter whose {key} is {value:g}. Leave {key} out, or merge it first."
            )
    if files.qlora_type:  # the adapter was trained on 4-bit weights, so the run takes the same ones by default
        quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": files.qlora_type}
        stored |= {key: value for key, value in quantization.items() if key not in config.model_fields_set}
    return config.replace(**stored)


def refuse_idle_layer_names(config: AdapterConfig, files: ModelFiles) -> None:
    """Raise if a new run names layers for LoRA, and would train others."""
    for key in ("target_modules", "modules_to_save"):
        named = set(getattr(config, f"lora_{key}")) - {"all-linear"}
        if named and not files.adapter and "lora_rank" not in config.model_fields_set:
            raise InputError(f"lora_{key} is set without lora_rank, so all weights would train. Set lora_rank too.")
        own = files.adapter_config.get(key) or []
        if isinstance(own, str):
            own = [own]
        if named and files.adapter and _last_parts(named) != _last_parts(own):
            raise InputError(
                f"{files.name} is an adapter, and has other {key} than lora_{key} names. Leave that setting out, or "
                "start from the merged model, such as the run's final/."
            )


def _last_parts(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def check_adapter_settings(config: Config, files: ModelFiles, model: LanguageModel, stage: int) -> None:
    """Check the LoRA settings before the weights load. `model` is a skeleton, and `stage` is the ZeRO stage."""
    problems = Problems()
    if config.load_in_4bit and not config.lora_rank:
        problems.append("load_in_4bit freezes the weights, so it needs adapters. Set lora_rank.")
    if config.sampler_merges_adapter is True and (config.load_in_4bit or not config.lora_rank):
        problems.append("sampler_merges_adapter needs lora_rank, and weights that are not in 4 bits. Set it to false.")
    if config.sync_ref_model and config.lora_rank:
        problems.append("sync_ref_model needs a reference with weights of its own, which LoRA lacks. Turn one off.")
    if config.load_in_4bit and stage == 3:
        problems.append("ZeRO-3 cannot shard the weights of load_in_4bit. Take --ds ds_zero2.json.")
    if config.load_in_4bit and not find_spec("bitsandbytes"):
        problems.append("load_in_4bit needs bitsandbytes. Install it with `pip install bitsandbytes`.")
    _check_saved_modules(config, model, problems)
    _check_targets(config, files, model, problems)
    problems.raise_if_any()


def _check_saved_modules(config: AdapterConfig, model: LanguageModel, problems: Problems) -> None:
    modules = [name for name, _ in model.lm.named_modules()]
    for end in config.lora_modules_to_save:
        if not any(is_named(name, [end]) for name in modules):
            nearest = suggest(end, _last_parts(modules))
            problems.append(f"lora_modules_to_save has '{end}', which names no module of the model.{nearest}")


def _check_targets(config: AdapterConfig, files: ModelFiles, model: LanguageModel, problems: Problems) -> None:
    targets = files.adapter_config.get("target_modules") if files.adapter else config.lora_target_modules
    if isinstance(targets, str):  # a regular expression
        targets = [name for name in embedding_names(model.lm) if re.fullmatch(targets, name)]
    if not config.lora_rank or not isinstance(targets, list):
        return
    parts = list(model.blocks.values())
    if config.train_vision:
        parts += [model.lm.get_submodule(name) for name in tower_modules(model.lm)]
    layers = [entry for part in parts for entry in part.named_modules()]
    known = sorted(_last_parts(name for name, layer in layers if isinstance(layer, nn.Linear | Conv1D)))
    unknown = [name for name in targets if name.rpartition(".")[2] not in (*known, "all-linear")]
    if files.adapter:  # its list may name layers that only other models have, and `load_adapter` checks its tensors
        unknown = [name for name in unknown if name.endswith(("embed_tokens", "lm_head"))]
    if unknown:
        problems.append(
            f"Adapters go on the linear layers of the blocks, and lora_target_modules has {', '.join(unknown)}."
            f"{suggest(unknown[0], known)} This model has {', '.join(known)}. To train the embeddings, name "
            "them in lora_modules_to_save, or in peft's modules_to_save."
        )
