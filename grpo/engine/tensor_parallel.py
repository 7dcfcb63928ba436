"""Tensor parallelism, for generation."""

import io
from contextlib import redirect_stdout

import deepspeed
import torch

from grpo.errors import InputError, first_line
from grpo.model.language_model import LanguageModel
from grpo.model.loading import cast_weights
from grpo.model.upcast import all_in_fp32
from grpo.runtime.hardware import PRECISIONS, ROUNDING_LIMITS
from grpo.runtime.world import World
from grpo.types import Sample


def split_over_ranks(model: LanguageModel, dtype: torch.dtype, world: World, probe: Sample) -> None:
    """Shard the model, which is whole only in host memory, over all ranks. They must then decode the same requests.

    DeepSpeed splits linear layers by their names, which breaks other token mixers. So the result is checked on `probe`.
    """
    with torch.no_grad(), model.using_packs(False), all_in_fp32(model):
        whole = model.plain_logprobs([probe], 1.0)[0]
    _split(model, dtype, world)
    try:
        with torch.no_grad(), model.using_packs(False):
            error = float((model.plain_logprobs([probe], 1.0)[0].cpu() - whole).abs().mean())
    except (RuntimeError, ValueError, IndexError) as failure:
        raise _cannot_split(f"its forward pass then fails: {first_line(failure)}") from None
    if world.first(error > ROUNDING_LIMITS[PRECISIONS[dtype]]):  # NaN passes: the guard handles overflow
        raise _cannot_split(f"its log-probs then differ by {error:.2g}")


def _cannot_split(cause: str) -> InputError:
    return InputError(
        f"DeepSpeed cannot split this model, since {cause.rstrip('.')}. Leave out --tensor_parallel: each rank then "
        "holds the whole model, and takes its share of the prompts."
    )


def _split(model: LanguageModel, dtype: torch.dtype, world: World) -> None:
    config = model.lm.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % world.size:
        raise InputError(
            f"--tensor_parallel must divide the model's {heads} key-value heads, and {world.size} does not."
        )
    cast_weights(model, dtype, torch.device("cpu"))
    # The engine casts the whole module, and rotary frequencies need their fp32.
    buffers = {name: buffer.clone() for name, buffer in model.lm.named_buffers()}
    try:
        with redirect_stdout(io.StringIO()):  # DeepSpeed would print its plan among the results
            deepspeed.init_inference(model.lm, tensor_parallel={"tp_size": world.size}, dtype=dtype)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise _cannot_split(f"it raises: {first_line(error)}") from None
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.lm.get_submodule(owner), attribute, buffer.to(world.device))
