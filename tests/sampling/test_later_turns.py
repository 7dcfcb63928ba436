"""A later turn goes on from the cache of the earlier ones."""

import random

import pytest
import torch

from grpo.sampling.builtin import extend, layers, paged
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Request, SamplingParams
from tests.support.launch import slow
from tests.support.tiny import FAMILIES, VOCABULARY, make_lm, plain_logprobs, wrap

PARAMS = SamplingParams(stop_ids=tuple(range(8)))


def play(generate, seed, max_tokens=90):
    """Random replies to random turns. Returns each request with its completion."""
    rng, played = random.Random(seed), []

    def some(most):
        return tuple(rng.choices(range(VOCABULARY), k=rng.randint(1, most)))

    prompts = [(9,) * 20 + some(20) for _ in range(3)]
    requests = [Request(prompt, max_tokens, (seed, index % 3)) for prompt in prompts for index in range(4)]
    while requests:
        turns, requests, common = list(zip(requests, generate(requests), strict=True)), [], some(25)
        for request, completion in turns:
            past, reply = request.prompt_ids + completion.token_ids, rng.choice([common, common, some(25)])
            left = request.max_tokens - len(completion.token_ids) - len(reply)
            if left > 0 and rng.random() < 0.85:
                requests.append(Request(past + reply, left, (*request.rng_key, 1), len(past)))
        played += turns
    return played


def as_on_a_gpu(monkeypatch):
    """Under `compiled`, rows run eight tokens ahead, with filler rows beside them, and more are admitted than fit."""
    monkeypatch.setattr(layers, "compiled_blocks", lambda model: {})
    monkeypatch.setattr(paged, "GPU_RESERVE", 0.05)


def assert_exact(lm, played):
    assert sum(request.earlier_tokens > 0 for request, _ in played) > 12
    for request, completion in played:
        expected = plain_logprobs(lm, list(request.prompt_ids), list(completion.token_ids))
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "learned positions", "mixed windows", "soft-capping", "hybrid"])
def test_later_turns_have_the_stock_models_log_probs(family):
    sampler = BuiltinSampler(wrap(make_lm(family)), SamplerSettings(paged=FAMILIES[family][2]))
    assert_exact(make_lm(family), play(sampler.multi_turn(PARAMS), seed=0))


@pytest.mark.parametrize("seed", [1, 6, *map(slow, [0, 2, 3, 4, 5, 7])])
def test_any_cache_size_and_runner_gives_them(monkeypatch, seed):
    monkeypatch.setattr(extend, "MAX_TILE_QUERIES", [128, 7][seed // 4])
    if seed % 2:
        as_on_a_gpu(monkeypatch)
    settings = SamplerSettings([1, 200, 400, 700][seed % 4], prefill_tokens=40, paged=True, compiled=bool(seed % 2))
    assert_exact(make_lm(), play(BuiltinSampler(wrap(make_lm()), settings).multi_turn(PARAMS), seed))


def test_a_later_turn_reads_only_what_is_new():
    model, read = wrap(make_lm()), []
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    played = play(BuiltinSampler(model, SamplerSettings(paged=True)).multi_turn(PARAMS), seed=0)
    later = [(request, own) for request, own in played if request.earlier_tokens]
    new = sum(len(request.prompt_ids) - request.earlier_tokens for request, _ in later)
    assert sum(read) <= 3 * 40 + new + sum(len(completion.token_ids) for _, completion in played)


def test_an_agents_turn_that_was_cut_at_its_limit_stays_in_the_cache():
    model, read, played = wrap(make_lm()), [], []
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    generate = BuiltinSampler(model, SamplerSettings(paged=True)).multi_turn(SamplingParams(stop_ids=()))
    past = ()
    for turn in range(14):
        request = Request((*past, 9, 10, 11), 4, (turn,), len(past), later_tokens=100)
        [completion] = generate([request])
        played.append((request, completion))
        past = request.prompt_ids + completion.token_ids
    assert_exact(make_lm(), played)
    assert sum(read) < len(past) + 3
