"""The decoder for models that the paged one cannot serve exactly. It runs the stock forward pass."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import Cache

from grpo.model.architecture import recurrent_layers
from grpo.model.language_model import LanguageModel
from grpo.sampling.draw import draw_tokens
from grpo.sampling.rows import Row
from grpo.sampling.settings import MAX_ROWS, SamplerSettings
from grpo.types import SamplingParams

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the model, and by transformers' version


def decode_padded(model: LanguageModel, rows: Sequence[Row], params: SamplingParams, settings: SamplerSettings) -> None:
    with model.using_packs(False):
        for batch in _batches(rows, settings):
            _decode(model, batch, params)


def _batches(rows: Sequence[Row], settings: SamplerSettings) -> list[list[Row]]:
    max_tokens = max(row.remaining for row in rows)
    batches: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: row.position):
        fitting_rows = min(MAX_ROWS, settings.cache_tokens // (len(row.token_ids) + max_tokens))
        has_room = batches and len(batches[-1]) < fitting_rows
        if has_room and (settings.left_padding or batches[-1][0].position == row.position):
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def _decode(model: LanguageModel, rows: list[Row], params: SamplingParams) -> None:
    cache: dict[str, Cache] = {}
    lengths = {len(row.token_ids) for row in rows}
    width = max(lengths)
    if len(lengths) > 1 and width % 32 == 1:
        width += 1  # a GPU's kernel misreads the mask of a last block of one query (pytorch issue 191937)
    while rows:
        output = model.lm(
            **_inputs(model, rows, width, is_cached=bool(cache)), use_cache=True, logits_to_keep=1, **cache
        )
        uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows])).to(model.device)
        tokens, logprobs = draw_tokens(output.logits[:, -1], uniform, params)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.extend([token], [logprob], params.stop_ids)
        if params.on_tokens:
            params.on_tokens(rows[0].drawn)
        unfinished = [index for index, row in enumerate(rows) if not row.is_done]
        # A model without a standard cache reads its whole text again.
        if name := next((name for name in CACHE_NAMES if isinstance(dict(output).get(name), Cache)), None):
            cache = {name: output[name]}
            if 0 < len(unfinished) < len(rows):
                cache[name].reorder_cache(torch.tensor(unfinished, device=model.device))
        rows, width = [rows[index] for index in unfinished], width + 1


def _inputs(model: LanguageModel, rows: Sequence[Row], width: int, *, is_cached: bool) -> dict[str, Any]:
    """The rows' tokens, padded on the left to `width`; or with a cache, only the last."""
    paddings = [width - len(row.token_ids) for row in rows]
    if is_cached:
        token_ids = [row.token_ids[-1:] for row in rows]
    else:
        token_ids = [row.token_ids[:1] * padding + row.token_ids for row, padding in zip(rows, paddings, strict=True)]
    inputs = {"input_ids": torch.tensor(token_ids, device=model.device)}
    has_attention = set(recurrent_layers(model.config)) != {True}
    if any(paddings) and (has_attention or not is_cached):  # a recurrent state holds no padding to mask
        positions = torch.arange(width, device=model.device) - torch.tensor(paddings, device=model.device)[:, None]
        inputs["attention_mask"] = (positions >= 0).long()
        if "position_ids" in inspect.signature(model.lm.forward).parameters:
            inputs["position_ids"] = positions[:, -len(token_ids[0]) :].clamp(min=0)
    return inputs
