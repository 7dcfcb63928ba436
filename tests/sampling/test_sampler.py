from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grpo.sampling.builtin import draw, layers, runners
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.scheduler import PAGE_TOKENS, Pages
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.protocol import NonFiniteLogits
from grpo.types import Request, SamplingParams, StopStrings
from tests.support.launch import slow
from tests.support.tiny import FAMILIES, VOCABULARY, choose_paths, make_lm, make_tokenizer, plain_logprobs, wrap

PROMPTS = [(5, 6, 7, 8, 9), (5, 6, 7), (5, 6, 7, 8, 9), (5, 6, 11, 12, 13, 14, 15, 16), (5, 6, 20), (5, 6, 7, 8, 9, 10)]
PARAMS = SamplingParams(stop_ids=(0, 2), temperature=0.7)
WAYS_TO_DRAW = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}]


def make_requests(prompts=PROMPTS, group_size=3, max_tokens=40):
    return [Request(ids, max_tokens, (0, draw, i)) for draw, ids in enumerate(prompts) for i in range(group_size)]


def generate(model, requests, settings=None, **params):
    return BuiltinSampler(model, settings or SamplerSettings(paged=model.packed)).generate(
        requests, replace(PARAMS, **params)
    )


def token_ids(completions):
    return [completion.token_ids for completion in completions]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_equals_transformers(family):
    oracle, requests = make_lm(family), make_requests([*PROMPTS, (9,)], 1, 20)
    model = wrap(make_lm(family))
    settings, fallbacks = choose_paths(model)
    assert not fallbacks and (settings.paged or settings.left_padding)
    for request, completion in zip(requests, generate(model, requests, settings, temperature=0), strict=True):
        prompt = torch.tensor([request.prompt_ids])
        output = oracle.generate(
            prompt,
            do_sample=False,
            max_new_tokens=20,
            eos_token_id=[0, 2],
            pad_token_id=0,
            use_cache=family != "longrope",
        )
        assert completion.token_ids == tuple(output[0, prompt.shape[1] :].tolist())


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "longrope"])
def test_sampling_log_probs_equal_recomputed_ones_at_the_same_temperature(family):
    oracle, requests = make_lm(family), make_requests(PROMPTS[:4], max_tokens=20)
    for request, completion in zip(requests, generate(wrap(make_lm(family)), requests), strict=True):
        expected = plain_logprobs(oracle, request.prompt_ids, completion.token_ids, 0.7)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "alibi"])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1.0, 0), (5, 1.0, 0), (0, 0.6, 0), (8, 0.7, 0), (0, 1.0, 0.3), (20, 0.9, 0.3)]
)
def test_tokens_follow_the_distribution(family, top_k, top_p, min_p):
    logits = make_lm(family)(torch.tensor([PROMPTS[0]])).logits[:, -1].detach() / 0.7
    for warper in (TopKLogitsWarper(top_k or VOCABULARY), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        logits = warper(None, logits)
    expected = logits.softmax(-1)[0] * 2000
    completions = generate(
        wrap(make_lm(family)), make_requests(PROMPTS[:1], 2000, 1), top_k=top_k, top_p=top_p, min_p=min_p
    )
    counts = Counter(completion.token_ids[0] for completion in completions)
    seen, possible = torch.tensor([counts[token] for token in range(VOCABULARY)]), expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected) ** 2 / expected)[possible].sum(), int(possible.sum()) - 1
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5


def test_a_nucleus_longer_than_the_short_list_is_not_cut(monkeypatch):
    model = wrap(make_lm())
    expected = token_ids(generate(model, make_requests(), top_p=0.9))
    monkeypatch.setattr(draw, "NUCLEUS_CANDIDATES", 3)
    assert token_ids(generate(model, make_requests(), top_p=0.9)) == expected


def run_as_on_a_gpu(monkeypatch):
    """A GPU's runner, and its habit of admitting more sequences than are sure to fit."""
    monkeypatch.setattr(layers, "compiled_blocks", lambda model: {})
    return SamplerSettings(paged=True, compiled=True)


@pytest.mark.parametrize("family", ["llama", slow("mixed windows"), slow("longrope")])
def test_batching_and_the_cache_budget_do_not_change_what_is_drawn(family, monkeypatch):
    model, requests = wrap(make_lm(family)), make_requests()
    together = token_ids(generate(model, requests))
    assert together == [generate(model, [request])[0].token_ids for request in requests]
    assert together[:3] != together[6:9], "the same prompt twice makes two different groups"
    assert together == token_ids(generate(model, requests, SamplerSettings(300, prefill_tokens=4, paged=True)))
    for left_padding in (False, True):
        assert together == token_ids(generate(model, requests, SamplerSettings(left_padding=left_padding)))
    settings = run_as_on_a_gpu(monkeypatch)
    for cache_tokens in (1, 100, 300, 10_000):
        assert together == token_ids(generate(model, requests, replace(settings, cache_tokens=cache_tokens)))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_what_the_cache_held_before_never_reaches_a_sequence(monkeypatch, as_on_a_gpu):
    model, requests = wrap(make_lm("mixed windows")), make_requests()
    expected = token_ids(generate(model, requests))
    settings = run_as_on_a_gpu(monkeypatch) if as_on_a_gpu else SamplerSettings(paged=True)
    empty, release, caches = torch.empty, Pages.release, []

    def poisoned(*args, **options):
        caches.append(empty(*args, **options).fill_(torch.nan))
        return caches[-1]

    def release_and_poison(pages, slots):
        release(pages, slots)
        for page in pages.free:
            caches[-1][:, page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS] = torch.nan

    monkeypatch.setattr(torch, "empty", poisoned)
    monkeypatch.setattr(Pages, "release", release_and_poison)
    assert token_ids(generate(model, requests, replace(settings, cache_tokens=200))) == expected


@pytest.mark.parametrize("family", ["llama", "alibi"])
def test_each_request_has_its_own_limit_and_carries_the_policy_version(family):
    sampler, whole = (
        BuiltinSampler(wrap(make_lm(family)), SamplerSettings(paged=FAMILIES[family][2])),
        make_requests()[1:],
    )
    requests = [replace(request, max_tokens=1 + 7 * index % 13) for index, request in enumerate(whole)]
    with sampler.sync_weights(policy_version=5):
        uncut, completions = sampler.generate(whole, PARAMS), sampler.generate(requests, PARAMS)
    assert token_ids(completions) == [c.token_ids[: r.max_tokens] for c, r in zip(uncut, requests, strict=True)]
    assert {completion.policy_version for completion in completions} == {5}


def test_either_stop_token_ends_a_completion_and_finished_sequences_leave():
    model, rows_run = wrap(make_lm()), []
    model.head.register_forward_pre_hook(lambda _, inputs: rows_run.append(len(inputs[0])))
    completions = generate(model, make_requests(group_size=8))
    assert {completion.token_ids[-1] for completion in completions if completion.finish_reason == "stop"} == {0, 2}
    for completion in completions:
        assert not {0, 2} & set(completion.token_ids[:-1])
        assert (completion.finish_reason == "length") == (completion.token_ids[-1] not in (0, 2))
        assert completion.finish_reason == "stop" or len(completion.token_ids) == 40
    assert rows_run[0] == 5, "sequences with one history run once"
    assert max(rows_run) > 40 and rows_run[-1] <= 24


@pytest.mark.parametrize("family", ["llama", "alibi"])
@pytest.mark.parametrize("params", WAYS_TO_DRAW)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_is_drawn_from_a_row_with_one_broken_logit(family, params, poison):
    model = wrap(make_lm(family))

    def break_row(_module, _inputs, logits):
        logits[1, ..., 7] = poison

    model.head.register_forward_hook(break_row)
    with pytest.raises(NonFiniteLogits) as raised:
        generate(model, make_requests([(5, 6), (5, 7), (5, 8)], 1), **params)
    assert raised.value.request_index == 1


@pytest.mark.parametrize("params", WAYS_TO_DRAW)
def test_several_tokens_are_decoded_before_the_first_host_sync(params, monkeypatch):
    """A tensor on the meta device has no values, so the first attempt to read one raises."""
    monkeypatch.setattr("grpo.runtime.hardware._idle_bytes", lambda device: 0)
    monkeypatch.setattr("grpo.runtime.hardware.total_bytes", lambda device: 1)
    model, tokens_run = wrap(make_lm()).to("meta"), []
    model.head.register_forward_hook(lambda *_: tokens_run.append(None))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        generate(model, make_requests(), **params)
    assert len(tokens_run) == runners.FixedShapeRunner.tokens_per_sync


@pytest.mark.slow
def test_one_compiled_block_serves_all_layers(monkeypatch):
    model, graphs = wrap(make_lm(num_hidden_layers=12)), []
    expected = generate(model, make_requests())

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(layers.run_block, backend=keep, fullgraph=True, dynamic=True)
    monkeypatch.setattr(layers, "_compiled_block", lambda: compiled)
    assert token_ids(generate(model, make_requests(), SamplerSettings(paged=True, compiled=True))) == token_ids(
        expected
    )
    assert 1 <= len(graphs) <= 2


def test_a_padded_batch_never_ends_in_a_block_of_one_query():
    model, widths = wrap(make_lm("hybrid")), []
    requests = make_requests([tuple(range(5, 38)), (5, 6)], 1, 4)
    expected = token_ids(generate(model, requests, SamplerSettings()))
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert token_ids(generate(model, requests, SamplerSettings(left_padding=True))) == expected
    assert widths[0] == 34


@pytest.mark.parametrize("family", ["llama", "alibi"])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(family, monkeypatch):
    model, requests, decode = wrap(make_lm(family)), make_requests(), make_tokenizer().decode
    free = generate(model, requests)
    texts = tuple(decode(completion.token_ids[4:6]) for completion in free if len(completion.token_ids) > 6)[::4]
    expected = []
    for ids in token_ids(free):
        ends = [end for end in range(1, len(ids) + 1) if any(text in decode(ids[:end]) for text in texts)]
        expected.append(ids[: min(ends, default=None)])
    for settings in [None, run_as_on_a_gpu(monkeypatch)] if model.packed else [None]:
        stopped = generate(model, requests, settings, stop_strings=StopStrings(texts, decode))
        assert token_ids(stopped) == expected != token_ids(free)
        assert {completion.finish_reason for completion in stopped if len(completion.token_ids) < 40} == {"stop"}
