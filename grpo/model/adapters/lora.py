"""LoRA through peft, which is imported only when it is used."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grpo.errors import InputError, first_line
from grpo.model.adapters import files as adapter_files
from grpo.model.adapters.files import may_be_repeat
from grpo.model.adapters.layers import adapted_weight, keep_small_changes, lora_layers
from grpo.model.adapters.saved_weights import (
    SAVED_KEYS,
    add_saved_weights,
    twin_name,
    with_trained,
    with_twins_in_place,
)
from grpo.model.embeddings import embedding_names
from grpo.model.experts import is_fused_experts
from grpo.model.forwards import is_gathered_copy, replace_forwards
from grpo.model.language_model import LanguageModel, text_blocks
from grpo.model.rounding import round_stochastically, store_rounded
from grpo.model.vision.towers import tower_modules

# The names of the two adapters.
POLICY = "default"
REFERENCE = "reference"
FACTORS = (f"lora_A.{POLICY}.weight", f"lora_B.{POLICY}.weight")


def target_settings(model: LanguageModel, names: list[str], *, train_vision: bool = False) -> dict[str, Any]:
    """Return peft's settings that target the named layers or, without names, all layers that take LoRA."""
    if names:
        return {"target_modules": names, "exclude_modules": exclusions(model.lm, names, train_vision=train_vision)}
    return {
        "target_modules": "all-linear",
        "target_parameters": sorted(fused_experts(model)) or None,
        "exclude_modules": exclusions(model.lm, "all-linear", train_vision=train_vision),
    }


def exclusions(lm: Any, targets: Any, earlier: Any = None, *, train_vision: bool = False) -> Any:
    """Return peft's `exclude_modules`: the `earlier` ones, frozen towers, and what "all-linear" must leave out."""
    modules = [entry for block in text_blocks(lm).values() for entry in block.named_modules()]
    # Mamba's fused kernel reads the weight of `out_proj` and so skips its adapter, and peft refuses one there.
    mamba = {f"{name}.out_proj" for name, module in modules if hasattr(module, "A_log") and hasattr(module, "D")}
    towers = tower_modules(lm, except_vision=train_vision)
    forbidden = sorted(mamba) if targets == "all-linear" else []
    return adapter_files.excluding(towers, forbidden, earlier) if towers or forbidden else earlier


def fused_experts(model: LanguageModel) -> set[str]:
    """Return the names, within a block, of the weights that hold one matrix for each expert."""
    return {
        f"{name}.{own_name}"
        for block in model.blocks.values()
        for name, module in block.named_modules()
        for own_name, weight in module.named_parameters(recurse=False)
        if is_fused_experts(module, weight)
    }


def add_adapters(
    model: LanguageModel, settings: dict[str, Any], seed: int, *, with_reference: bool, has_kl: bool = True
) -> None:
    """Freeze the model and add an adapter, plus a frozen one if `with_reference`. `settings` are peft's."""
    from peft import LoraConfig, inject_adapter_in_model

    for_peft = {key: value for key, value in settings.items() if key not in SAVED_KEYS}
    saved_modules = add_saved_weights(model, settings, with_twins=has_kl)
    if saved_modules:
        for_peft["exclude_modules"] = adapter_files.excluding(saved_modules, earlier=for_peft.get("exclude_modules"))
    config = LoraConfig(**for_peft)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            inject_adapter_in_model(config, model.lm, POLICY)
        except ValueError as error:
            raise InputError(f"peft cannot add these adapters: {first_line(error)} See lora_target_modules.") from None
    keep_small_changes(model.lm)
    if with_reference:
        _add_reference(model)
    trained = set(_names_by_key(model, POLICY).values())
    for name, weight in model.lm.named_parameters():
        weight.requires_grad_(name in trained)
    for layer in lora_layers(model.lm).values():
        layer.cast_input_dtype_enabled = False  # peft would cast the input of an upcast block back to fp16
    _activate(lora_layers(model.lm).values(), POLICY)
    model.eval()


def _activate(layers: Iterable[Any], adapter: str) -> None:
    """Switch the layers to an adapter. peft's public `set_adapter` would also change `requires_grad`."""
    for layer in layers:
        layer._active_adapter = [adapter]


def _add_reference(model: LanguageModel) -> None:
    """Copy the policy's adapter. In a mixture of experts, a second call of peft would choose other layers."""
    for layer in lora_layers(model.lm).values():
        for by_adapter in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
            by_adapter[REFERENCE] = copy.deepcopy(by_adapter[POLICY])


def load_adapter(model: LanguageModel, folder: Path, dtype: torch.dtype) -> None:
    """Load an adapter as both the policy's start and the reference. Call it before the engine takes the model."""
    weights = dict(model.lm.named_parameters())
    for adapter in (POLICY, REFERENCE):
        for name, value in read_adapter(model, folder, adapter).items():
            weights[name].data = working_copy(name, value, dtype).clone()


def is_factor(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def working_copy(name: str, master: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a trained weight as the forward pass sees it.

    A LoRA factor is rounded to nearest. It holds only the change, so its rounding error is a small share of that.
    """
    return master.to(dtype) if is_factor(name) else round_stochastically(master, dtype)


@contextmanager
def as_reference(model: LanguageModel) -> Iterator[None]:
    """Run the model with the adapter that GRPO started from, or with none if GRPO started from the base model."""
    layers = lora_layers(model.lm).values()
    _activate(layers, REFERENCE)
    try:
        with with_twins_in_place(model):
            yield
    finally:
        _activate(layers, POLICY)


def save_adapter(
    folder: Path, model: LanguageModel, weights: dict[str, Tensor], base: dict[str, Any], start: Path | None
) -> None:
    """Save the policy's adapter in peft's format, with any embeddings that came with the `start` adapter."""
    settings = model.lm.peft_config[POLICY].to_dict() | model.saved_settings | base | {"task_type": "CAUSAL_LM"}
    tensors = {key: weights[name].clone() for key, name in _names_by_key(model, POLICY).items()}
    brought = adapter_files.read_tensors(model.lm, start) if start else {}
    frozen = {key: brought[key] for key in brought if _is_of_embeddings(model, key) and not may_be_repeat(key)}
    adapter_files.write_adapter(folder, model.lm, settings, frozen | _saved_buffers(model) | tensors)


def read_adapter(model: LanguageModel, folder: Path, adapter: str) -> dict[str, Tensor]:
    """Return a folder's tensors under the names of one of the model's adapters. Raise if any is missing or extra."""
    stored = adapter_files.read_tensors(model.lm, folder)
    names = _names_by_key(model, adapter)
    others = stored.keys() - names.keys() - _saved_buffers(model).keys()
    unexpected = [key for key in others if not _is_of_embeddings(model, key)]
    adapter_files.refuse_misfit(folder, names.keys() - stored.keys(), unexpected)
    weights = dict(model.lm.named_parameters())
    return {name: stored[key] for key, name in names.items() if name in weights}  # without a KL term there are no twins


def _names_by_key(model: LanguageModel, adapter: str) -> dict[str, str]:
    """Map each key of an adapter's file to the weight that it holds."""
    factors = [name for name, _ in model.lm.named_parameters() if ".lora_" in name and f".{adapter}." in name]
    saved = {key: name if adapter == POLICY else twin_name(name) for key, name in model.saved.items()}
    return {file_key(name, adapter): name for name in factors} | {file_key(key): name for key, name in saved.items()}


def _saved_buffers(model: LanguageModel) -> dict[str, Tensor]:
    modules = [(name, module) for name, module in model.lm.named_modules() if hasattr(module, "is_saved")]
    return {
        file_key(key): buffer.to("cpu", copy=True)
        for name, module in modules
        for key, buffer in module.named_buffers(prefix=name, recurse=False)
        if key.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


def _is_of_embeddings(model: LanguageModel, key: str) -> bool:
    prefixes = tuple(file_key(f"{name}.") for name in embedding_names(model.lm))
    return key.startswith(prefixes) and ".lora_" not in key


def file_key(name: str, adapter: str = POLICY) -> str:
    return adapter_files.FILE_PREFIX + name.replace(f".{adapter}.", ".")


def stock_name(name: str) -> str:
    """Return the name that a tensor had before adapters wrapped its layer."""
    return name.replace(".base_layer", "")


def merged(
    model: LanguageModel, weights: Iterable[tuple[str, Tensor]], adapter: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the stock model's weights, with the adapter merged in. The weights that the adapter changes are in fp32."""
    layers = lora_layers(model.lm)
    # An adapter of MoE experts wraps one named parameter, and several may wrap one module in turn.
    owners = {
        stock_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): name for name, layer in layers.items()
    }
    for name, weight in weights:
        if ".lora_" in name:
            continue
        owner = owners.get(stock_name(name))
        if owner:
            factors = {f"layer.{factor}": adapter[f"{owner}.{factor}"] for factor in FACTORS}
            delta = torch.func.functional_call(_DeltaWeight(layers[owner]), factors)
            weight = weight.float() + delta.to(weight.device, torch.float32)
        yield stock_name(name), with_trained(model, name, weight, adapter)


@contextmanager
def merged_in_place(model: LanguageModel, originals: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Merge the policy's adapter into the weights, which must be whole, and put them back exactly afterwards.

    The weights keep their addresses, so CUDA graphs stay valid. They are put back from host memory. A GPU's frozen
    weights are copied there once, into `originals`, which the caller keeps for the next merge.
    """
    layers = lora_layers(model.lm).values()
    with ExitStack() as undo:
        with torch.no_grad():
            for layer in layers:
                weight = adapted_weight(layer)
                is_discarded = is_gathered_copy(weight) and not getattr(weight, "ds_persist", False)
                if not is_discarded:
                    original = originals[weight] if weight in originals else weight.to("cpu", copy=True)
                    if weight.device.type != "cpu" and not weight.requires_grad:
                        originals[weight] = original
                    undo.callback(_put_back, weight, original)
                factors = {f"layer.{name}": layer.get_parameter(name).float() for name in FACTORS}
                store_rounded(weight, weight, torch.func.functional_call(_DeltaWeight(layer), factors))
        undo.enter_context(replace_forwards({layer: layer.base_layer.__call__ for layer in layers}))
        yield


def _put_back(weight: nn.Parameter, original: Tensor) -> None:
    weight.data.copy_(original)  # `data` is read only now, since the sampler may have moved the weight


def has_adapted_experts(model: LanguageModel) -> bool:
    return any(settings.target_parameters for settings in getattr(model.lm, "peft_config", {}).values())


def adapted_weights(model: LanguageModel) -> dict[Any, Tensor]:
    """Return each of peft's layers with the weight that it adapts."""
    return {layer: adapted_weight(layer).data for layer in lora_layers(model.lm).values()}


class _DeltaWeight(nn.Module):
    """peft's matmul of a layer's LoRA factors. `functional_call` swaps in full fp32 ones for the 16-bit shards."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self) -> Tensor:
        return self.layer.get_delta_weight(POLICY)
