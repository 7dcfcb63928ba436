"""The decoder for models that the paged one cannot serve exactly. It runs the stock forward pass."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from grpo.model.architecture import recurrent_layers
from grpo.model.language_model import LanguageModel
from grpo.sampling.draw import draw_tokens
from grpo.sampling.rows import Row
from grpo.sampling.settings import MAX_ROWS, SamplerSettings
from grpo.types import Ids, SamplingParams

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
    takes_positions = "position_ids" in inspect.signature(model.lm.forward).parameters
    has_attention = set(recurrent_layers(model.config)) != {True}
    while rows:
        token_ids = [row.token_ids[-1:] if cache else _left_padded(row, width) for row in rows]
        inputs = {"input_ids": torch.tensor(token_ids, device=model.device)}
        if has_attention or not cache:  # a recurrent state holds no padding to mask
            inputs |= _padding(rows, width, inputs["input_ids"], takes_positions=takes_positions)
        output = model.lm(**inputs, use_cache=True, logits_to_keep=1, **cache)
        uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows])).to(model.device)
        tokens, logprobs = draw_tokens(output.logits[:, -1], uniform, params)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.extend([token], [logprob], params)
        if params.on_tokens:
            params.on_tokens(rows[0].drawn)
        unfinished = [index for index, row in enumerate(rows) if not row.is_done]
        # A model without a standard cache reads its whole text again.
        if name := next((name for name in CACHE_NAMES if isinstance(dict(output).get(name), Cache)), None):
            cache = {name: output[name]}
            if 0 < len(unfinished) < len(rows):
                cache[name].reorder_cache(torch.tensor(unfinished, device=model.device))
        rows, width = [rows[index] for index in unfinished], width + 1


def _left_padded(row: Row, width: int) -> Ids:
    return row.token_ids[:1] * (width - len(row.token_ids)) + row.token_ids


def _padding(rows: Sequence[Row], width: int, input_ids: Tensor, *, takes_positions: bool) -> dict[str, Tensor]:
    """The inputs that tell the model about the padding, if there is any."""
    paddings, device = [width - len(row.token_ids) for row in rows], input_ids.device
    if not any(paddings):
        return {}
    positions = torch.arange(width, device=device) - torch.tensor(paddings, device=device)[:, None]
    inputs = {"attention_mask": (positions >= 0).long()}
    if takes_positions:
        inputs["position_ids"] = positions[:, -input_ids.shape[1] :].clamp(min=0)
    return inputs
