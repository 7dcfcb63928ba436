"""Branches that fork at random have the logits that the stock model gives each of them alone."""

import random

import pytest
import torch

from grpo.sampling.builtin.branches import Growth, open_branches, trees_at_once
from grpo.sampling.builtin.settings import SamplerSettings
from tests.support.families import HYBRIDS, make_family
from tests.support.launch import slow
from tests.support.tiny import VOCABULARY, choose_paths, make_lm, wrap

WIDTH = 5
STEPS = 8


@torch.no_grad()
def assert_exact(make, settings=None):
    rng = random.Random(0)
    model, stock = wrap(make()), make()
    settings = settings or choose_paths(model)[0]
    prompts = [(9,) * 9 + tuple(rng.choices(range(4, VOCABULARY), k=length)) for length in (1, 14, 6)]
    prompts = prompts if settings.paged else prompts[:1]
    branches = open_branches(model, settings, prompts, WIDTH, STEPS)
    trees = [[prompt[:-1]] for prompt in prompts]
    growths = [Growth([0], [prompt[-1]]) for prompt in prompts]
    for step in range(STEPS):
        trees = [
            [(*tree[parent], token) for parent, token in zip(*growth, strict=True)]
            for tree, growth in zip(trees, growths, strict=True)
        ]
        rows = [torch.tensor([branch]) for tree in trees for branch in tree]
        expected = torch.stack([stock(row, use_cache=False).logits[0, -1] for row in rows])
        torch.testing.assert_close(branches.step(growths), expected, atol=3e-4, rtol=0)
        counts = [0 if index == 1 and step >= 3 else rng.randint(1, WIDTH) for index in range(len(trees))]
        growths = [
            Growth(rng.choices(range(len(tree) or 1), k=count), rng.choices(range(4, VOCABULARY), k=count))
            for tree, count in zip(trees, counts, strict=True)
        ]


@pytest.mark.parametrize(
    "family",
    ["qwen3", "mixed windows", "hybrid", "alibi", *map(slow, ["learned positions", "soft-capping", "recurrent"])],
)
def test_branches_have_the_stock_models_logits(family):
    assert_exact(lambda: make_lm(family))


@pytest.mark.parametrize("model_type", [slow(name) for name in (*HYBRIDS, "gpt_oss", "gemma4")])
def test_so_do_those_with_states_sinks_or_shared_keys(model_type):
    assert_exact(lambda: make_family(model_type))


def test_so_do_those_of_a_model_without_a_cache():
    assert_exact(make_lm, SamplerSettings(stock_cache=False))


def test_trees_run_together_as_far_as_the_cache_and_the_batch_allow():
    model = wrap(make_lm())
    settings = SamplerSettings(cache_tokens=1000, max_sequences=100, paged=True)
    counts = [trees_at_once(model, settings, width, slots) for width, slots in [(10, 300), (40, 10), (10, 5000)]]
    assert counts == [3, 2, 1] and trees_at_once(model, SamplerSettings(), 1, 1) == 1
