"""The paged sampler on hybrids, whose sequences each hold a recurrent state."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.sampling.builtin import extend, paged, scheduler
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import StopStrings
from tests.sampling.test_later_turns import PARAMS, as_on_a_gpu, assert_exact, play
from tests.sampling.test_sampler import generate, make_requests, token_ids
from tests.support.families import HYBRIDS, make_family
from tests.support.launch import slow
from tests.support.tiny import COMMON, choose_paths, make_tokenizer, wrap


def tokens_read_by(model):
    read = []
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape))
    return read


CASES = [
    (model_type, on_gpu, cache_tokens, rows)
    for model_type in [*HYBRIDS, "gpt_oss", "gemma4"]
    for on_gpu in (False, True)
    for cache_tokens, rows in [(300, 512), (9000, 5)]
]
QUICK = [
    ("qwen3_5", True, 300, 512),
    ("falcon_h1", False, 9000, 5),
    ("gemma4", True, 9000, 5),
    ("gpt_oss", False, 300, 512),
]


@pytest.mark.parametrize(
    ("model_type", "on_gpu", "cache_tokens", "rows"), [case if case in QUICK else slow(*case) for case in CASES]
)
def test_log_probs_are_the_stock_models_while_sequences_come_and_go(
    monkeypatch, model_type, on_gpu, cache_tokens, rows
):
    monkeypatch.setattr(extend, "MAX_TILE_QUERIES", 7)
    monkeypatch.setattr(scheduler, "MAX_SEQUENCES", rows)
    if on_gpu:
        as_on_a_gpu(monkeypatch)
    sampler = BuiltinSampler(
        wrap(make_family(model_type)), SamplerSettings(cache_tokens, 60, paged=True, compiled=on_gpu)
    )
    with torch.no_grad():
        assert_exact(make_family(model_type), play(sampler.multi_turn(PARAMS), seed=0, max_tokens=60))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_group_reads_its_prompt_once_and_a_later_turn_only_what_is_new(monkeypatch, on_gpu):
    if on_gpu:
        as_on_a_gpu(monkeypatch)
    read = tokens_read_by(model := wrap(make_family("qwen3_5")))
    played = play(BuiltinSampler(model, SamplerSettings(paged=True, compiled=on_gpu)).multi_turn(PARAMS), seed=0)
    new = sum(len(request.prompt_ids) - request.earlier_tokens for request, _ in played if request.earlier_tokens)
    assert sum(width for _, width in read if width > 1) <= 3 * 40 + new


def test_a_state_that_ran_past_a_stop_string_is_computed_again(monkeypatch):
    as_on_a_gpu(monkeypatch)
    params = replace(PARAMS, stop_ids=(), stop_strings=StopStrings(tuple("abcdefgh"), make_tokenizer().decode))
    sampler = BuiltinSampler(wrap(make_family("qwen3_5")), SamplerSettings(paged=True, compiled=True))
    assert_exact(make_family("qwen3_5"), play(sampler.multi_turn(params), seed=0))


def test_a_model_without_attention_and_a_prompt_of_one_token():
    config = AutoConfig.for_model("mamba2", **COMMON, num_heads=8, head_dim=8, state_size=4, n_groups=1, chunk_size=8)
    model, requests = wrap(AutoModelForCausalLM.from_config(config)), make_requests([(5,), (5, 6, 7)], max_tokens=8)
    settings, fallbacks = choose_paths(model)
    assert settings.paged and not fallbacks
    assert token_ids(generate(model, requests, settings)) == token_ids(generate(model, requests, SamplerSettings()))


def test_keys_that_layers_share_are_cached_once():
    sequences = [SequenceState(0, make_requests(max_tokens=2)[0])]
    decoder = paged.PagedDecoder(
        wrap(make_family("gemma4")), sequences, PARAMS, SamplerSettings(), keeps_finished=False
    )
    decoder.run()
    assert len(decoder.cache.layers) == 4 and sum(map(len, decoder.cache.pools)) == 2


@pytest.mark.slow
def test_compiled_blocks_step_the_states():
    model, requests = wrap(make_family("qwen3_5")), make_requests(max_tokens=12)
    settings, fallbacks = choose_paths(model, compiled=True)
    assert settings.compiled and not fallbacks
    assert token_ids(generate(model, requests, settings)) == token_ids(generate(model, requests))
