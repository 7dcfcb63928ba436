"""The decoder for models that the paged one cannot serve exactly. It runs the stock forward pass."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from grpo.model.architecture import has_attention
from grpo.model.language_model import LanguageModel
from grpo.model.vision.features import Vision
from grpo.sampling.builtin.draw import draw_tokens
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import MAX_SEQUENCES, SamplerSettings
from grpo.types import Ids, SamplingParams

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # varies with the model and transformers' version


def decode_padded(
    model: LanguageModel, sequences: Sequence[SequenceState], params: SamplingParams, settings: SamplerSettings
) -> None:
    with model.using_packs(False):
        for batch in _batches(sequences, settings):
            _decode(model, batch, params, use_cache=settings.stock_cache)


def _batches(sequences: Sequence[SequenceState], settings: SamplerSettings) -> list[list[SequenceState]]:
    max_tokens = max(sequence.remaining for sequence in sequences)
    batches: list[list[SequenceState]] = []
    for sequence in sorted(sequences, key=lambda sequence: sequence.position):
        capacity = min(MAX_SEQUENCES, settings.cache_tokens // (len(sequence.token_ids) + max_tokens))
        has_room = batches and len(batches[-1]) < capacity
        if has_room and (settings.left_padding or batches[-1][0].position == sequence.position):
            batches[-1].append(sequence)
        else:
            batches.append([sequence])
    return batches


def _decode(model: LanguageModel, sequences: list[SequenceState], params: SamplingParams, *, use_cache: bool) -> None:
    cache: dict[str, Cache] = {}
    lengths = {len(sequence.token_ids) for sequence in sequences}
    width = max(lengths)
    if len(lengths) > 1 and width % 32 == 1:
        width += 1  # a GPU's kernel misreads the mask of a last block of one query (pytorch issue 191937)
    takes_positions = "position_ids" in inspect.signature(model.lm.forward).parameters
    while sequences:
        token_ids = [sequence.token_ids[-1:] if cache else _left_padded(sequence, width) for sequence in sequences]
        inputs = {"input_ids": torch.tensor(token_ids, device=model.device)}
        if has_attention(model.config) or not cache:  # a recurrent state holds no padding to mask
            inputs |= _padding(sequences, width, inputs["input_ids"], takes_positions=takes_positions)
        if model.vision and any(sequence.request.images for sequence in sequences):
            inputs |= _images(model.vision, sequences, width, is_cached=bool(cache))
        output = model.lm(**inputs, use_cache=use_cache, logits_to_keep=1, **cache)
        uniform = torch.from_numpy(np.concatenate([sequence.uniform(1) for sequence in sequences])).to(model.device)
        tokens, logprobs = draw_tokens(output.logits[:, -1], uniform, params)
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.extend([token], [logprob], params)
        if params.on_tokens:
            params.on_tokens(sequences[0].completion_ids)
        unfinished = [index for index, sequence in enumerate(sequences) if not sequence.is_done]
        # A model without a standard KV cache is given its whole sequence again.
        name = cache_name(output) if use_cache else None
        if name:
            cache = {name: output[name]}
            if 0 < len(unfinished) < len(sequences):
                cache[name].reorder_cache(torch.tensor(unfinished, device=model.device))
        sequences = [sequences[index] for index in unfinished]
        width += 1


def cache_name(output: Any) -> str | None:
    """Return the name under which a model's output holds a standard KV cache, if it holds one."""
    fields = dict(output)
    return next((name for name in CACHE_NAMES if isinstance(fields.get(name), Cache)), None)


def _left_padded(sequence: SequenceState, width: int) -> Ids:
    return sequence.token_ids[:1] * (width - len(sequence.token_ids)) + sequence.token_ids


def _images(vision: Vision, sequences: Sequence[SequenceState], width: int, *, is_cached: bool) -> dict[str, Any]:
    """Return the inputs that show the images. Once those are cached, only their effect on the positions is left."""
    if is_cached:
        positions = [[sequence.rotary_position] for sequence in sequences]
        return {"position_ids": torch.tensor(positions, device=vision.lm.device)}
    samples = [sequence.as_sample() for sequence in sequences]
    rows = torch.arange(len(sequences) * width).view(-1, width)
    paths = [row[width - len(sample.input_ids) :] for row, sample in zip(rows.tolist(), samples, strict=True)]
    return vision.padded_inputs(samples, paths, rows.shape, None)


def _padding(
    sequences: Sequence[SequenceState], width: int, input_ids: Tensor, *, takes_positions: bool
) -> dict[str, Tensor]:
    """Return the attention mask and position ids that describe the padding, if there is any."""
    device = input_ids.device
    paddings = [width - len(sequence.token_ids) for sequence in sequences]
    if not any(paddings):
        return {}
    positions = torch.arange(width, device=device) - torch.tensor(paddings, device=device)[:, None]
    inputs = {"attention_mask": (positions >= 0).long()}
    if takes_positions:
        inputs["position_ids"] = positions[:, -input_ids.shape[1] :].clamp(min=0)
    return inputs
