"""Build the class that a model's config names, with its stored weights or with none."""

import copy
from pathlib import Path
from typing import Any

import torch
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
from grpo.model.weight_files import Shapes

# The quantized formats that transformers dequantizes as it loads them, by their `quant_method`.
DEQUANTIZERS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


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
