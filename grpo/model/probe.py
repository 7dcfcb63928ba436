"""Decide whether the shared-prefix path serves a model exactly."""

from itertools import cycle, islice
from typing import Any

import torch
from torch import nn

from grpo.distributed.world import World
from grpo.errors import first_line
from grpo.model.language_model import LanguageModel
from grpo.model.packing import pack_samples
from grpo.model.upcast import all_in_fp32
from grpo.types import Sample

# Ordinary text: on tokens that a model never saw in training, rounding alone moves a log-prob by 0.01.
PROBE_TEXT = "The rain came down all night, and in the morning we walked 12 miles to the sea."
TOLERANCE = 2e-3


def choose_path(model: LanguageModel, tokenizer: Any, max_length: int, world: World) -> str | None:
    """Put the model on the shared-prefix path, or on all ranks leave it on the plain one and return the reason."""
    try:
        reason = ruled_out_by_config(model, max_length) or _ruled_out_by_comparison(model, tokenizer)
    except Exception as error:  # model code may fail in any way on an attention that it was not written for
        reason = first_line(error)
    reason = world.first(reason)
    model.use_packs(reason is None)
    return reason


def ruled_out_by_config(model: LanguageModel, max_length: int) -> str | None:
    """What a short input would not show."""
    config: Any = model.lm.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    for key in ("sliding_window", "attention_chunk_size"):
        if kinds != {"full_attention"} and (getattr(config, key, None) or max_length) < max_length:
            return f"its {key} of {getattr(config, key)} is shorter than the run's {max_length} tokens"
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        return "it soft-caps its logits"
    if not model.lm._supports_attention_backend:
        return "it does not use transformers' attention interface"
    if type(model.head) is not nn.Linear:
        return "its output layer is not a plain linear one"
    return None


@torch.no_grad()
def _ruled_out_by_comparison(model: LanguageModel, tokenizer: Any) -> str | None:
    ids = tuple(islice(cycle(tokenizer.encode(PROBE_TEXT)), 12))
    # Branches within the prompts and after them: a model that lets one leak into another cannot pass.
    pairs = [(ids[:5], ids[5:8]), (ids[:5], ids[8:10]), (ids[:3] + ids[6:8], ids[8:])]
    samples = [Sample(prompt, completion, (True,) * len(completion)) for prompt, completion in pairs]
    shapes = {}
    with all_in_fp32(model):  # half precision's noise would hide a small difference
        plain = model(samples, 1.0)[0]
    model.use_packs(True)
    with all_in_fp32(model):
        packed = model(samples, 1.0)[0]
        model.run_pack(
            pack_samples(samples), lambda layer, keys, values: shapes.update({layer: (keys.shape, values.shape)})
        )
    if sorted(shapes) != list(range(len(model.blocks()))) or len(set(shapes.values())) > 1:
        return "its blocks do not all have the same attention"
    if not torch.allclose(packed, plain, rtol=1e-5, atol=TOLERANCE, equal_nan=True):
        return f"the two paths differ by {(packed - plain).abs().max():.2g} on a short input"
    return None
