"""A stored model: the transformers class that its config names, and the tensors in its weight files."""

import copy
import json
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from grpo.errors import InputError, first_line

# The quantized formats that transformers dequantizes as it loads them, by their `quant_method`.
DEQUANTIZERS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
Shapes = dict[str, tuple[int, ...]]


def auto_class(config: Any) -> Any:
    """Return the class that loads the whole checkpoint. `AutoModelForCausalLM` would drop some models' towers."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    has_no_other = multimodal and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_named = multimodal in (config.architectures or ())
    return AutoModelForImageTextToText if is_named or has_no_other else AutoModelForCausalLM


def quantization_of(config: Any) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")


def load_pretrained(folder: Path, *, trust_remote_code: bool) -> PreTrainedModel:
    """Load a model in its stored dtype, which leaves the weights memory-mapped unless they must be converted."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        method = quantization_of(config)
        options = {"quantization_config": DEQUANTIZERS[method](dequantize=True)} if method else {}
        lm, report = auto_class(config).from_pretrained(
            folder, dtype="auto", output_loading_info=True, trust_remote_code=trust_remote_code, **options
        )
    except Exception as error:
        raise InputError(f"Cannot load {folder} as a causal language model: {first_line(error)}") from None
    missing = sorted(report["missing_keys"])
    if missing:
        raise InputError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}. Fetch it again.")
    if method:
        lm._weight_conversions = None  # saving undoes the conversions of loading, so it would quantize again
    return lm


def skeleton(name: str, config: Any, *, trust_remote_code: bool) -> PreTrainedModel:
    """Build a model on the meta device, where it has shapes and no values."""
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Only causal language models can be trained.")
    try:
        with torch.device("meta"):
            # On the meta device, the experts' grouped matmuls run only in bf16.
            return auto_class(config).from_config(
                copy.deepcopy(config), dtype=torch.bfloat16, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # a model's constructor may refuse its config in any way
        raise InputError(f"{name} is not a causal language model: {first_line(error)}") from None


def saved_shapes(lm: PreTrainedModel) -> Shapes:
    """Return the names and shapes that transformers would save for this model."""
    persistent = lm.state_dict().keys()
    tensors = {name: tensor for name, tensor in (*lm.named_parameters(), *lm.named_buffers()) if name in persistent}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(lm, tensors).items()}


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load. Some repositories hold the weights again in further files."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            weight_map = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            return [folder / file for file in sorted(set(weight_map.values()))]
    raise FileNotFoundError(
        "it holds no model.safetensors or pytorch_model.bin, whole or in shards. Only `grpo check --device_memory` "
        "works without them"
    )


def stored_tensors(folder: Path, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield all tensors, or those named, under their names in the files. They are memory-mapped, and read lazily."""
    for path in weight_files(folder):
        if path.suffix == ".bin":
            tensors = torch.load(path, "cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
            yield from ((name, tensor) for name, tensor in tensors.items() if names is None or name in names)
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if names is None or name in names:
                    yield name, file.get_tensor(name)


def fingerprint(folder: Path) -> str:
    """Hash 256 evenly spaced pieces of each weights file, which is enough to tell two models apart."""
    digest = xxhash.xxh3_128()
    piece = 2**16
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(piece, size // 256)):
                file.seek(offset)
                digest.update(file.read(piece))
    return digest.hexdigest()


def stored_shapes(folder: Path) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(folder)}
