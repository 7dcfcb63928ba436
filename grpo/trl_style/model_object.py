"""Check a script's model object, and save it: as the run's starting model, which a resume needs, or for the user."""

import copy
import gc
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from grpo.checkpoint.authorship import is_ours
from grpo.checkpoint.export import without_origin
from grpo.checkpoint.format import seal
from grpo.errors import InputError, first_line
from grpo.files import START_ADAPTER, START_MODEL, UNFINISHED, create_private, remove, write_text, writing
from grpo.model.adapters import files as adapter_files
from grpo.model.adapters import lora
from grpo.model.adapters.saved_weights import ROWS
from grpo.model.adapters.settings import refuse_variants
from grpo.trl_style import hub


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def quantization_of(model: Any) -> dict[str, Any]:
    """Return the settings under which a run holds the weights as a model object in 4 bits does, or {} for another."""
    if not getattr(model, "is_loaded_in_4bit", False):
        return {}
    return {"load_in_4bit": True, "bnb_4bit_quant_type": model.config.quantization_config.bnb_4bit_quant_type}


def check_model(model: Any, peft_config: Any = None) -> None:
    """Refuse a model or an adapter that cannot be trained as it is. Call this before peft changes the model."""
    if not hasattr(model, "save_pretrained") or not issubclass(type(model), torch.nn.Module):
        raise InputError(f"The model must be a name, or a model of transformers or peft, not {type(model).__name__}.")
    if getattr(model, "is_quantized", False):
        if not quantization_of(model):
            raise InputError(
                "The model object is quantized, and not in bitsandbytes' 4 bits. Load it in those, or in bf16."
            )
        if peft_config is None and not is_peft(model):
            raise InputError("A model in 4 bits can train only an adapter. Give a peft_config.")
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise InputError(
            "The model object is sharded, since TRL's GRPOConfig for ZeRO-3 was made before it was loaded. Take this "
            "package's GRPOConfig, or give the model by its name."
        )
    if hasattr(model, "peft_config") and not is_peft(model):
        raise InputError("The model holds an adapter of its own. Load that with peft's PeftModel.from_pretrained.")
    if peft_config is not None:
        if is_peft(model):
            raise InputError(
                "The model has an adapter already, and peft_config would replace it. Leave peft_config out to train "
                "that adapter, or merge it first with merge_and_unload()."
            )
        refuse_variants(_as_saved(peft_config).to_dict(), "peft_config")
    elif is_peft(model):
        refuse_variants(_as_saved(model.active_peft_config).to_dict(), "The model's adapter")
        status = model.get_model_status()
        if status.enabled is not True or status.merged_adapters or len(model.active_adapters) != 1:
            raise InputError("The model must have one active adapter, which is neither disabled nor merged.")


def with_new_adapter(model: Any, peft_config: Any, seed: int, *, train_vision: bool) -> Any:
    """Return peft's model with a new adapter, which spares frozen towers and the layers that peft forbids."""
    from peft import get_peft_model

    config = copy.deepcopy(peft_config)
    config.exclude_modules = lora.exclusions(
        model, config.target_modules, config.exclude_modules, train_vision=train_vision
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"peft cannot add this adapter: {first_line(error)} Change peft_config, or set lora_rank in its place."
            ) from None


def trained_weights(model: Any) -> dict[str, torch.nn.Parameter]:
    """Return the object's weights, or under peft those of its active adapter, under their names in the run."""
    if not is_peft(model):
        return dict(model.named_parameters())
    active = model.active_adapter
    spellings = {
        **{f".lora_{factor}.{active}.": f".lora_{factor}.{lora.POLICY}." for factor in "AB"},
        f".modules_to_save.{active}.": ".",
        f".{adapter_files.ROWS_KEY}.{active}": f".{ROWS}",
    }
    weights = model.get_base_model().named_parameters()
    return {name.replace(old, new): weight for name, weight in weights for old, new in spellings.items() if old in name}


def frozen_parameters(model: Any, *, gets_adapters: bool) -> list[str]:
    """Return the weights that the user has frozen, under their names in the run."""
    if is_peft(model):
        weights = trained_weights(model)
        adapters = {id(weight) for weight in weights.values()}
        named = model.get_base_model().named_parameters()
        others = [name for name, weight in named if weight.requires_grad and id(weight) not in adapters]
        if others:
            raise InputError(
                f"{others[0]} requires a gradient, and under peft only the adapter is trained. Freeze it, or name its "
                "module in modules_to_save."
            )
    else:
        weights = dict(model.named_parameters())
    frozen = [name for name, weight in weights.items() if not weight.requires_grad]
    if len(frozen) < len(weights):
        return frozen
    if gets_adapters and not is_peft(model):
        return []
    fix = "Load the adapter with is_trainable=True" if is_peft(model) else "Call model.requires_grad_(True)"
    raise InputError(f"Every weight of the model is frozen, so nothing could be trained. {fix}.")


def save_model(model: Any, folder: Path) -> None:
    """Save the model or its adapter. A local folder is named only where peft needs it, in a file for its owner."""
    folder.mkdir(parents=True, exist_ok=True)
    model.save_pretrained(folder)
    if is_peft(model):
        for name in model.peft_config:  # peft gives each adapter but the default one a folder of its own
            (folder / ("" if name == "default" else name) / adapter_files.ADAPTER_CONFIG).chmod(0o600)
        hub.withhold_base_folder(folder / "README.md")
    else:
        config = json.loads((folder / "config.json").read_bytes())
        write_text(folder / "config.json", json.dumps(without_origin(config), indent=2) + "\n")


def start_folder(model: Any, run: Path) -> Path:
    return run / (START_ADAPTER if is_peft(model) else START_MODEL)


def save_start(model: Any, save_prompting: Callable[[Path], None], run: Path) -> None:
    """Save the run's starting model, which is also its reference, in the run folder."""
    folders = [run / START_MODEL, run / START_ADAPTER] if is_peft(model) else [run / START_MODEL]
    for folder in folders:
        if folder.exists() and not is_ours(folder):
            raise InputError(f"{folder} was not written by this trainer, which needs that name. Move it, or delete it.")
    drafts = [folder.with_name(UNFINISHED + folder.name) for folder in folders]
    with writing(run):
        if is_peft(model):
            _save_base_and_adapter(model, drafts[0], drafts[1], base_name=str(folders[0]))
        else:
            model.save_pretrained(drafts[0])
        save_prompting(drafts[0])
        for draft, folder in zip(drafts, folders, strict=True):
            seal(draft)
            remove(folder)
            draft.rename(folder)


def _save_base_and_adapter(model: Any, base_folder: Path, adapter_folder: Path, base_name: str) -> None:
    from peft import get_peft_model_state_dict

    base = model.get_base_model()
    weights = {
        lora.stock_name(name).replace(".original_module", "").replace(".token_adapter", ""): weight
        for name, weight in base.state_dict().items()
        if not any(part in name for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))
    }
    if quantization_of(model):
        _dequantized(base, weights).save_pretrained(base_folder)
    else:
        base.save_pretrained(base_folder, state_dict=weights)
    adapter_folder.mkdir()
    config = _as_saved(model.active_peft_config)
    config.base_model_name_or_path = base_name
    config.revision = None
    create_private(adapter_folder / adapter_files.ADAPTER_CONFIG)
    config.save_pretrained(adapter_folder)
    tensors = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
        adapter_folder / adapter_files.ADAPTER_WEIGHTS,
    )


def _dequantized(base: Any, weights: dict[str, Any]) -> Any:
    """Return a plain model with the values of one in 4 bits. The run quantizes them again, to the same codes."""
    from bitsandbytes.functional import dequantize_4bit

    quantized = {lora.stock_name(name): weight for name, weight in base.named_parameters() if _is_4_bit(weight)}
    dtype = next(iter(quantized.values())).quant_state.dtype
    config = copy.deepcopy(base.config)
    del config.quantization_config
    config.dtype = dtype
    with torch.device("meta"):
        plain = type(base)(config)
    values = {}
    for name in plain.state_dict():
        if name in quantized:
            values[name] = dequantize_4bit(quantized[name].data, quantized[name].quant_state)
        else:
            values[name] = weights[name].to(dtype) if weights[name].is_floating_point() else weights[name]
    plain.load_state_dict(values, assign=True)
    plain.tie_weights()
    plain.generation_config = base.generation_config
    return plain


def _is_4_bit(weight: Any) -> bool:
    return getattr(weight, "quant_state", None) is not None


def changes_base_weights(peft_config: Any) -> bool:
    return str(getattr(peft_config, "init_lora_weights", "")).startswith(("pissa", "olora"))


def _as_saved(peft_config: Any) -> Any:
    """Return the config to save. An initialisation that has changed the base model must not run again."""
    config = copy.copy(peft_config)
    if changes_base_weights(config):
        config.init_lora_weights = True
    return config


def move(model: Any, device: torch.device | str) -> None:
    gc.collect()  # a finished run's engine is held only by reference cycles
    model.to(device)
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
