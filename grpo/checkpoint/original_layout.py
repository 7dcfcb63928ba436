"""Give trained weights the names and shapes that they had in the starting model's files.

transformers renames and fuses some tensors as it loads them, and leaves out some, such as multi-token prediction's.
Servers read the files, so `final/` must undo that. For Mixtral with 8 experts:

    in memory    layers.0.mlp.experts.gate_up_proj                      [8, 2 x inner, hidden]
    in files     layers.0.block_sparse_moe.experts.{0..7}.{w1,w3}.weight   16 of [inner, hidden]
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.errors import ExportError
from grpo.model.adapters.lora import stock_name
from grpo.model.embeddings import embedding_names
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.model.pretrained import Shapes, stored_shapes, stored_tensors
from grpo.model.vision.towers import tower_weights

Tensors = Iterable[tuple[str, Tensor]]


def in_original_layout(model: LanguageModel, tensors: Tensors, shapes: Shapes, files: ModelFiles) -> Tensors:
    """Yield the tensors in the starting model's `shapes`. Untrained ones are copied from it, unless it is quantized."""
    blocks = model.blocks
    aliases = _tied_names(model)
    source = files.weights_folder
    untrained = set() if files.quantization else _untrained_names(model)
    missing = dict(shapes)
    buffers = dict(model.lm.named_buffers())

    def block_or_none(entry: tuple[str, Tensor]) -> str | None:
        return next((block for block in blocks if entry[0].startswith(f"{block}.")), None)

    trained = ((name, tensor) for name, tensor in tensors if name not in untrained)
    for _, entries in groupby(trained, block_or_none):  # tensors that are stored as one lie in one block
        untied = dict(entries)
        converted = []
        for name in sorted(untied.keys() & aliases.keys()):
            # The files hold a tied weight under one of its names, or under several.
            tensor = untied.pop(name)
            stored = list(_reverted(model, dict.fromkeys(aliases[name], tensor), shapes))
            converted += [entry for entry in stored if entry[0] in shapes] or stored
        for name, tensor in [*converted, *_reverted(model, untied, shapes)]:
            if name not in shapes and name in buffers:
                continue  # transformers creates this buffer whenever it loads the model
            if missing.pop(name, None) != tuple(tensor.shape):
                raise ExportError(f"the starting model has no tensor {name} of shape {list(tensor.shape)}")
            yield name, tensor
    if missing:
        try:
            yield from stored_tensors(source, missing)
        except OSError:
            raise ExportError(f"{min(missing)} must be copied from {source}, which is gone") from None


def with_all_tied_names(model: LanguageModel, shapes: Shapes) -> Shapes:
    """Return the starting model's shapes, as if its files held each tied weight under every one of its names."""
    untied = dict(shapes)
    for aliases in _tied_names(model).values():
        names = [name for name, _ in _reverted(model, dict.fromkeys(aliases, torch.empty(0)), shapes)]
        shape = next(shapes[name] for name in names if name in shapes)
        untied |= dict.fromkeys(names, shape)
    return untied


def with_new_embeddings(model: LanguageModel, shapes: Shapes) -> Shapes:
    """Return the starting model's shapes, with those of the embeddings if an adapter has resized or untied them."""
    if not model.has_new_embeddings:
        return shapes
    changed = dict(shapes)
    untied = dict(model.lm.named_parameters())
    for module in embedding_names(model.lm):
        for name, weight in model.lm.get_submodule(module).named_parameters(prefix=module):
            [(stored, _)] = _reverted(model, {name: torch.empty(0)}, shapes)
            if ".lora_" not in name and (stored in shapes or name in untied):
                changed[stored] = tuple(getattr(weight, "ds_shape", weight.shape))
    return changed


def check_layout(folder: Path, shapes: Shapes) -> None:
    written = stored_shapes(folder)
    differing = {name for name, _ in written.items() ^ shapes.items()}
    if differing:
        raise ExportError(f"{len(differing)} tensors differ from the starting model's, such as {min(differing)}")


def _reverted(model: LanguageModel, tensors: dict[str, Tensor], shapes: Shapes) -> Iterator[tuple[str, Tensor]]:
    """Undo the renaming and fusing that transformers did to these tensors as it loaded them."""
    prefix = f"{model.lm.base_model_prefix}."  # some files, such as GPT-2's, leave this out of their names
    for name, tensor in revert_weight_conversion(model.lm, tensors).items():
        lacks_prefix = name not in shapes and name.removeprefix(prefix) in shapes
        yield name.removeprefix(prefix) if lacks_prefix else name, tensor


def _tied_names(model: LanguageModel) -> dict[str, list[str]]:
    """Map the first name of each tied weight to all its names."""
    names = defaultdict(list)
    for name, weight in model.lm.named_parameters(remove_duplicate=False):
        if ".lora_" not in name:
            names[id(weight)].append(stock_name(name))
    return {aliases[0]: aliases for aliases in names.values() if len(aliases) > 1}


def _untrained_names(model: LanguageModel) -> set[str]:
    """Return the towers' frozen weights that have no adapter. In memory, they are rounded to the run's precision."""
    return {
        name
        for name, weight in tower_weights(model.lm).items()
        if name == stock_name(name) and not weight.requires_grad
    }
