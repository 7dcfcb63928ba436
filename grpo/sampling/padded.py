"""The plain decoder, for models that the shared-prefix one cannot serve exactly."""

from collections import defaultdict

import torch
from transformers import Cache

from grpo.model.language_model import LanguageModel
from grpo.sampling.draw import draw_tokens, random_numbers
from grpo.sampling.protocol import MAX_ROWS, NonFiniteLogits, Request, Rollout, SamplingOptions, finish


def decode_padded(model: LanguageModel, requests: list[Request], options: SamplingOptions) -> list[list[Rollout]]:
    """Only prompts of one length share a batch: some models cannot ignore padding on the left."""
    by_length = defaultdict(list)
    for index, request in enumerate(requests):
        by_length[len(request.prompt_ids)].append(index)
    groups: dict[int, list[Rollout]] = {}
    for length, indices in by_length.items():
        size = max(1, min(MAX_ROWS, options.cache_tokens // (length + options.max_tokens)) // options.num_generations)
        for start in range(0, len(indices), size):
            groups |= _decode(model, {index: requests[index] for index in indices[start : start + size]}, options)
    return [groups[index] for index in range(len(requests))]


def _decode(model: LanguageModel, requests: dict[int, Request], options: SamplingOptions) -> dict[int, list[Rollout]]:
    owners = [index for index in requests for _ in range(options.num_generations)]
    uniform = torch.cat([random_numbers(request, options) for request in requests.values()]).to(model.device)
    token_ids, logprobs = torch.zeros_like(uniform, dtype=torch.long), torch.zeros_like(uniform)
    inputs = torch.tensor([requests[index].prompt_ids for index in owners], device=model.device)
    stop_ids = torch.tensor(options.stop_ids, dtype=torch.long, device=model.device)
    live = torch.arange(len(owners), device=model.device)
    cache: dict[str, Cache] = {}
    for age in range(options.max_tokens):
        output = model.lm(input_ids=inputs, use_cache=True, logits_to_keep=1, **cache)
        tokens, drawn = draw_tokens(output.logits[:, -1], uniform[live, age], options)
        if not drawn.isfinite().all():
            raise NonFiniteLogits(owners[int(live[~drawn.isfinite()][0])])
        token_ids[live, age], logprobs[live, age] = tokens, drawn.double()
        if options.on_tokens:
            options.on_tokens(tuple(token_ids[live[0], : age + 1].tolist()))
        going = (~torch.isin(tokens, stop_ids)).nonzero()[:, 0]
        if not len(going):
            break
        if isinstance(output.get("cache"), Cache):
            inputs, cache = tokens[:, None], {"cache": output.cache}
            if len(going) < len(live):
                output.cache.reorder_cache(going)
        else:  # a model without a standard cache reads its whole text again
            inputs = torch.cat([inputs, tokens[:, None]], dim=1)
        inputs, live = inputs[going], live[going]
    groups = defaultdict(list)
    for index, own_ids, own_logprobs in zip(owners, token_ids.tolist(), logprobs.tolist(), strict=True):
        groups[index].append(finish(requests[index], own_ids, own_logprobs, options))
    return groups
