from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpo.sampling import decoder, draw
from grpo.sampling.builtin import sample
from grpo.sampling.protocol import NonFiniteLogits, Request, SamplingOptions
from tests.tiny import FAMILIES, VOCABULARY, make_lm, plain_logprobs, wrap

PROMPTS = [(5, 6, 7, 8, 9), (5, 6, 7), (5, 6, 7, 8, 9), (5, 6, 11, 12, 13, 14, 15, 16), (5, 6, 20), (5, 6, 7, 8, 9, 10)]
REQUESTS = [Request(prompt, draw) for draw, prompt in enumerate(PROMPTS)]
OPTIONS = SamplingOptions(num_generations=3, max_tokens=40, stop_ids=(0, 2), temperature=0.7)


def completions(groups):
    return [[rollout.completion_ids for rollout in group] for group in groups]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_equals_transformers(family):
    oracle, requests = make_lm(family), [*REQUESTS, Request((9,), 6)]
    options = replace(OPTIONS, temperature=0, num_generations=1, max_tokens=20)
    for request, [rollout] in zip(requests, sample(wrap(make_lm(family)), requests, options), strict=True):
        prompt = torch.tensor([request.prompt_ids])
        output = oracle.generate(prompt, do_sample=False, max_new_tokens=20, eos_token_id=[0, 2], pad_token_id=0)
        assert rollout.completion_ids == tuple(output[0, prompt.shape[1] :].tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_log_probs_equal_recomputed_ones_at_the_same_temperature(family):
    oracle = make_lm(family)
    for group in sample(wrap(make_lm(family)), REQUESTS[:4], replace(OPTIONS, max_tokens=20)):
        for rollout in group:
            expected = plain_logprobs(oracle, rollout.prompt_ids, rollout.completion_ids, 0.7)
            torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "soft-capping"])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (8, 0.7)])
def test_tokens_follow_the_distribution(family, top_k, top_p):
    logits = make_lm(family)(torch.tensor([PROMPTS[0]])).logits[:, -1].detach() / 0.7
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCABULARY)(None, logits)).softmax(-1)[0] * 2000
    options = replace(OPTIONS, num_generations=2000, max_tokens=1, top_k=top_k, top_p=top_p)
    counts = Counter(rollout.completion_ids[0] for rollout in sample(wrap(make_lm(family)), REQUESTS[:1], options)[0])
    seen, possible = torch.tensor([counts[token] for token in range(VOCABULARY)]), expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected) ** 2 / expected)[possible].sum(), int(possible.sum()) - 1
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5


def test_a_nucleus_longer_than_the_short_list_is_not_cut(monkeypatch):
    model, options = wrap(make_lm()), replace(OPTIONS, top_p=0.9)
    expected = completions(sample(model, REQUESTS, options))
    monkeypatch.setattr(draw, "NUCLEUS_CANDIDATES", 3)
    assert completions(sample(model, REQUESTS, options)) == expected


def test_batching_and_the_cache_budget_do_not_change_what_is_drawn():
    model = wrap(make_lm())
    together = completions(sample(model, REQUESTS, OPTIONS))
    assert together == [completions(sample(model, [request], OPTIONS))[0] for request in REQUESTS]
    assert together == completions(sample(model, REQUESTS, replace(OPTIONS, cache_tokens=300, prefill_tokens=4)))
    with torch.no_grad():
        as_on_a_gpu = decoder.Decoder(model, REQUESTS, replace(OPTIONS, cache_tokens=300))
        as_on_a_gpu.tokens_per_sync = decoder.GPU_TOKENS_PER_SYNC
        assert as_on_a_gpu.cache.slots == 2
        assert completions(as_on_a_gpu.run()) == together
    model.use_packs(False)
    assert completions(sample(model, REQUESTS, OPTIONS)) == together
    assert together[0] != together[2], "the same prompt twice makes two different groups"


def test_either_stop_token_ends_a_completion_and_finished_rows_leave():
    model, rows_run = wrap(make_lm()), []
    model.head.register_forward_pre_hook(lambda _, inputs: rows_run.append(len(inputs[0])))
    rollouts = [own for group in sample(model, REQUESTS, replace(OPTIONS, num_generations=8)) for own in group]
    assert {own.completion_ids[-1] for own in rollouts if own.finish_reason == "stop"} == {0, 2}
    for own in rollouts:
        assert not {0, 2} & set(own.completion_ids[:-1])
        assert (own.finish_reason == "length") == (own.completion_ids[-1] not in (0, 2))
        assert own.finish_reason == "stop" or len(own.completion_ids) == 40
    assert rows_run[0] == 48 and rows_run[-1] <= 24


@pytest.mark.parametrize("family", ["llama", "sliding window"])
@pytest.mark.parametrize("changes", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_is_drawn_from_a_row_with_one_broken_logit(family, changes, poison):
    model = wrap(make_lm(family))

    def break_row(_module, _inputs, logits):
        logits[1, ..., 7] = poison

    model.head.register_forward_hook(break_row)
    with pytest.raises(NonFiniteLogits):
        sample(model, REQUESTS[:1], replace(OPTIONS, **changes))
