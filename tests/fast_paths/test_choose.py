"""A fast path that differs or raises is left out, and the log says why."""

import pytest
import torch

from grpo.fast_paths.choose import PathChooser
from grpo.model import language_model
from grpo.model.architecture import LogitTransform
from grpo.model.language_model import LanguageModel
from grpo.model.packed import pack_attention
from grpo.runtime.world import World
from grpo.sampling.builtin import layers, padded, runners
from grpo.sampling.builtin.cpu_attention import extents_of
from tests.sampling.test_sampler import generate, make_requests, token_ids
from tests.support.tiny import choose_paths, make_lm, make_tokenizer, wrap


@pytest.mark.parametrize(
    ("family", "name", "wrong"),
    [
        ("scaled logits", "logit_transform", lambda config: LogitTransform()),
        ("wide window", "layer_windows", lambda config, layers: [None] * layers),  # far wider than the probe
    ],
)
def test_a_part_of_the_architecture_that_packs_miss_is_noticed(monkeypatch, family, name, wrong):
    monkeypatch.setattr(language_model, name, wrong)
    paths = PathChooser(model := LanguageModel(make_lm(family)), make_tokenizer(), World(torch.device("cpu")))
    paths.on_host(max_length=128)
    assert not model.packed and "plain padded path, which is slower: its log-probs differ by" in paths.fallbacks()[0]


def test_a_kernel_with_a_wrong_gradient_turns_packs_off(monkeypatch):
    model, attend_tiles = wrap(make_lm()), pack_attention.attend_tiles
    monkeypatch.setattr(pack_attention, "attend_tiles", lambda *args: attend_tiles(*args).detach())
    settings, [line] = choose_paths(model)
    assert not model.packed and not settings.paged and "its gradients differ" in line


def test_a_wrong_cache_leaves_packs_on_and_takes_the_padded_sampler(monkeypatch):
    model = wrap(make_lm())
    expected = token_ids(generate(model, make_requests()))
    monkeypatch.setattr(runners, "extents_of", lambda slots: extents_of(slots % 16))
    settings, [line] = choose_paths(model)
    assert model.packed and settings.left_padding and "takes the padded sampler" in line
    assert token_ids(generate(model, make_requests(), settings)) == expected


def test_a_compiler_that_raises(monkeypatch):
    def fail():
        raise RuntimeError("No working C++ compiler found.\nMore lines")

    monkeypatch.setattr(layers, "_compiled_block", fail)
    settings, lines = choose_paths(wrap(make_lm()), compiled=True)
    assert settings.paged and not settings.compiled
    assert lines == ["The sampler is not compiled: No working C++ compiler found."]


def test_the_padded_sampler_batches_unequal_prompts_only_where_that_changes_nothing(monkeypatch):
    model, shapes = LanguageModel(make_lm("hybrid")), []  # its packs are not turned on
    settings = choose_paths(model)[0]
    with model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        generate(model, make_requests(max_tokens=2), settings, stop_ids=())
    assert shapes == [(18, 8), (18, 1)], "one batch, and a cache that spares it reading its text again"
    monkeypatch.setattr(padded, "_padding", lambda *args, **options: {})
    settings, [line] = choose_paths(model)
    assert not settings.left_padding and "Only prompts of equal length" in line


def test_soft_capped_scores_stay_capped_where_transformers_would_drop_the_cap():
    lm = make_lm("soft-capping")
    lm.config._attn_implementation = "sdpa"
    assert wrap(lm).packed
