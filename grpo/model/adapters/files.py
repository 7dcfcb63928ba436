"""Read and write adapters in peft's format.

An adapter that was made on a multimodal model's text class also fits the whole model. See vision/towers.py.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from grpo.errors import InputError, first_line
from grpo.files import create_private
from grpo.model.adapters.layers import keep_small_changes
from grpo.model.embeddings import embedding_names, is_named, is_tied, trained_tokens, untie
from grpo.model.rounding import round_stochastically
from grpo.model.vision.towers import decoder_prefix, has_text_class, is_multimodal, renamer, tower_modules

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FILE_PREFIX = "base_model.model."
ROWS_KEY = "token_adapter.trainable_tokens_delta"  # despite its name, it holds the trained tokens' whole rows
# How the key of an embedding's own weight may end, if the adapter brings one, as it does after adding tokens.
BASE_ENDS = ("original_module.weight", "token_adapter.base_layer.weight", "weight")
# The keys of peft's config that hold modules' names, or their ends.
NAME_KEYS = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "modules_to_save",
    "trainable_token_indices",
    "rank_pattern",
    "alpha_pattern",
)


def read_tensors(lm: Any, folder: Path) -> dict[str, Tensor]:
    """Return an adapter's tensors, named as peft would save them for `lm`."""
    rename = renamer(lm)
    return {FILE_PREFIX + rename(key.removeprefix(FILE_PREFIX)): value for key, value in _stored(folder).items()}


def read_settings(lm: Any, folder: Path) -> dict[str, Any]:
    """Return an adapter's config, changed if need be to choose the same layers in `lm`."""
    settings = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    if not is_multimodal(lm) or read_tensors(lm, folder).keys() <= _stored(folder).keys():
        return settings
    prefix = decoder_prefix(lm)
    text_names = [f"model.{name.removeprefix(prefix)}" for name, _ in lm.named_modules() if name.startswith(prefix)]
    for key in ("target_modules", "exclude_modules"):
        pattern = settings.get(key)
        if isinstance(pattern, str) and pattern != "all-linear":  # peft matches a pattern against the whole name
            settings[key] = [name for name in (*text_names, "lm_head") if re.fullmatch(pattern, name)]
    return _for_both_classes(settings, "model.", tower_modules(lm))


def stored_vocabulary(lm: Any, folder: Path) -> int | None:
    """Return the number of tokens in the embeddings that an adapter brings, or None if it brings none."""
    stored = read_tensors(lm, folder)
    for name in embedding_names(lm):
        for end in BASE_ENDS:
            key = f"{FILE_PREFIX}{name}.{end}"
            if key in stored:
                return len(stored[key])
    return None


def load_embeddings(lm: Any, folder: Path) -> bool:
    """Give a stock model the untrained embeddings that an adapter brings. Return whether their size has changed."""
    size = stored_vocabulary(lm, folder)
    before = len(lm.get_input_embeddings().weight)
    if size is None:
        return False
    if size != before:
        lm.resize_token_embeddings(size, mean_resizing=False)
    stored = read_tensors(lm, folder)
    saved_modules = read_settings(lm, folder).get("modules_to_save")
    for name in embedding_names(lm):
        layer = lm.get_submodule(name)
        prefix = f"{FILE_PREFIX}{name}."
        ends = BASE_ENDS[:-1] if is_named(name, saved_modules) else BASE_ENDS  # a saved module's `weight` is trained
        for end in ends:
            if prefix + end in stored:
                layer.weight.data = stored[prefix + end].to(lm.dtype)
        if prefix + "bias" in stored:
            layer.bias.data = stored[prefix + "bias"].to(lm.dtype)
    return size != before


def excluding(trees: list[str], ends: Collection[str] = (), earlier: str | Collection[str] | None = None) -> str | None:
    """Return a pattern for peft's `exclude_modules`.

    It matches all modules within `trees`, those whose names have one of the `ends`, and those that `earlier` excludes.
    """
    if isinstance(earlier, str):
        patterns = earlier.split("|")
    else:
        patterns = []
        ends = [*ends, *sorted(earlier or ())]
    added = [rf"{re.escape(tree)}(\..*)?" for tree in trees] + [rf"(.*\.)?{re.escape(end)}" for end in ends]
    return "|".join(patterns + [pattern for pattern in added if pattern not in patterns]) or None


def with_adapter(lm: Any, folder: Path, *, is_trainable: bool = False) -> Any:
    """Return peft's model of `lm` and this adapter. peft's own loader only warns of a missing tensor."""
    from peft import PeftConfig, get_peft_model

    try:
        load_embeddings(lm, folder)
        if is_tied(lm) and embedding_names(lm)[1] in trained_tokens(lm, read_settings(lm, folder)):
            untie(lm)  # or peft would merge the output layer's rows into the embedding too
        config = PeftConfig.from_peft_type(**read_settings(lm, folder) | {"inference_mode": not is_trainable})
        base_name = config.base_model_name_or_path
        config.base_model_name_or_path = None  # or peft would warn that the name has changed
        adapted = get_peft_model(lm, config)
        config.base_model_name_or_path = base_name
        report = set_tensors(adapted, read_tensors(lm, folder))
    except Exception as error:
        raise InputError(f"Cannot load the adapter in {folder}: {first_line(error)}") from None
    unexpected = [key for key in report.unexpected_keys if not may_be_repeat(key)]
    missing = [key for key in report.missing_keys if ".default" in key and "lora_" in key]
    refuse_misfit(folder, missing, unexpected)
    return adapted.eval()


def set_tensors(adapted: Any, tensors: dict[str, Tensor]) -> Any:
    """Load trained tensors into the active adapter of peft's model, so that half precision keeps their effect."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    keep_small_changes(adapted)
    own = get_peft_model_state_dict(adapted, adapter_name=adapted.active_adapter, save_embedding_layers=False)
    embedding_dtype = adapted.get_input_embeddings().weight.dtype
    dtypes = {key: embedding_dtype if key.endswith(ROWS_KEY) else own[key].dtype for key in own.keys() & tensors.keys()}
    rounded = {key: round_stochastically(tensors[key], dtype) for key, dtype in dtypes.items()}
    return set_peft_model_state_dict(adapted, tensors | rounded, adapted.active_adapter)


def may_be_repeat(key: str) -> bool:
    """Return whether peft stores a trained tensor a second time under such a key, which it then does not read."""
    return key.endswith((".modules_to_save.weight", ROWS_KEY))


def refuse_misfit(folder: Path, missing: Collection[str], unexpected: Collection[str]) -> None:
    if missing or unexpected:
        fault = f"it lacks {min(missing)}" if missing else f"the model has no place for {min(unexpected)}"
        raise InputError(
            f"The adapter in {folder} does not fit its model: {fault}. Check that base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} names the model that it was trained on, and that its file is whole."
        )


def write_adapter(folder: Path, lm: Any, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write an adapter. If it lies in a multimodal model's decoder, peft can then load it on either class."""
    prefix = FILE_PREFIX + decoder_prefix(lm)
    if is_multimodal(lm) and all(key.startswith(prefix) for key in tensors):
        settings = _for_both_classes(settings, decoder_prefix(lm), tower_modules(lm))
        if has_text_class(lm):  # peft does not rename the keys, and only warns of those that it lacks
            for_text_class = {
                f"{FILE_PREFIX}model.{key.removeprefix(prefix)}": tensor.clone() for key, tensor in tensors.items()
            }
            tensors = tensors | for_text_class
    create_private(folder / ADAPTER_CONFIG)  # it holds the path of a local base model
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=1, default=sorted), encoding="utf-8")
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _stored(folder: Path) -> dict[str, Tensor]:
    from peft.utils import load_peft_weights

    return load_peft_weights(str(folder), device="cpu")


def _for_both_classes(settings: dict[str, Any], prefix: str, towers: list[str]) -> dict[str, Any]:
    """Return settings that choose the same layers in a multimodal model's whole class and in its text class.

    The decoder's prefix is cut from the modules' names. peft matches the ends of names, which a tower's modules may
    share, so the towers are excluded.
    """
    start = re.compile(r"^\^?" + re.escape(prefix).replace(r"\.", r"\\?\."))  # also in a pattern, as in `^model\.`
    changed: dict[str, Any] = {}
    for key in NAME_KEYS:
        names = settings.get(key)
        if isinstance(names, dict):
            changed[key] = {start.sub("", name): value for name, value in names.items()}
        elif isinstance(names, list | set) and key != "trainable_token_indices":
            changed[key] = sorted(start.sub("", name) for name in names)
    settings = settings | changed
    return settings | {"exclude_modules": excluding(towers, earlier=settings.get("exclude_modules"))}
