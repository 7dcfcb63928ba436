"""Compare the way in which the trainer shows an image with the stock model's, given its own processor's output."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.fast_paths.checks import PLAIN_SAMPLING, Mismatch, compare_exactly, sampled_and_plain
from grpo.model.language_model import LanguageModel
from grpo.model.upcast import all_in_fp32
from grpo.model.vision.features import Vision
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Ids, Request, Sample

BEFORE_THE_IMAGE = "the sea "
AFTER_THE_IMAGE = " and the rain came down"
COMPLETION_TOKENS = 4


@torch.no_grad()
def check_images(model: LanguageModel, _ids: Ids, vision: Vision) -> None:
    """Raise unless the padded path matches. The stock model's masks also show where it attends both ways."""
    sample, inputs = _probe(vision)

    def note_mask(layer: int, _block: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        if _sees_the_next_token(kwargs.get("attention_mask"), sample.images[0].positions[0]):
            vision.two_way_layers.add(layer)

    with model.using_packs(False), all_in_fp32(model):
        with ExitStack() as hooks:
            for layer, block in enumerate(model.blocks.values()):
                hooks.enter_context(block.register_forward_pre_hook(partial(note_mask, layer), with_kwargs=True))
            logits = model.lm(**vision.on_device(inputs), use_cache=False).logits[0, -COMPLETION_TOKENS - 1 : -1]
        if hasattr(model.lm.base_model, "rope_deltas"):  # Qwen would add them to the positions of later sequences
            model.lm.base_model.rope_deltas = None
        stock = logits.float().log_softmax(-1)[range(COMPLETION_TOKENS), sample.completion_ids]
        ours = model.plain_logprobs([sample], 1.0)[0]
        if not ours.isfinite().all() and not model.non_finite_weight():
            raise Mismatch("its log-probs are not finite")
    compare_exactly(ours, stock)


@torch.no_grad()
def check_packed_images(model: LanguageModel, _ids: Ids, vision: Vision) -> None:
    samples = [_probe(vision)[0]]
    with all_in_fp32(model):
        with model.using_packs(False):
            plain = model.plain_logprobs(samples, 1.0)[0]
        compare_exactly(model.packed_logprobs(samples, 1.0)[0], plain)


def check_sampled_images(model: LanguageModel, ids: Ids, vision: Vision, settings: SamplerSettings) -> None:
    sample = _probe(vision)[0]
    requests = [Request(sample.prompt_ids, 3, rng_key=(0,), images=sample.images), Request(ids[:5], 2, rng_key=(1,))]
    if not model.non_finite_weight():  # the guard reports broken weights
        with all_in_fp32(model):
            compare_exactly(*sampled_and_plain(model, requests, PLAIN_SAMPLING, settings))


def _probe(vision: Vision) -> tuple[Sample, dict[str, Any]]:
    """Return a sample with an image, and the processor's inputs for the same tokens."""
    processor = vision.processor
    file = processor.probe().file
    files = [file] if file else []
    inputs = processor(files, BEFORE_THE_IMAGE + processor.marker + AFTER_THE_IMAGE)
    token_ids = tuple(inputs["input_ids"][0].tolist())
    prompt_ids = token_ids[:-COMPLETION_TOKENS]
    completion_ids = token_ids[-COMPLETION_TOKENS:]
    images = processor.place(prompt_ids, files)
    return Sample(prompt_ids, completion_ids, (True,) * COMPLETION_TOKENS, images=images), inputs


def _sees_the_next_token(mask: Any, position: int) -> bool:
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return False
    entry = mask[0, 0, position, position + 1]
    return bool(entry if mask.dtype == torch.bool else entry == 0)
