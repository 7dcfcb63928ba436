"""Flash attention over a pack, against plain attention with the tree's mask."""

import random

import pytest
import torch

from grpo.fast_paths import checks
from grpo.model.packed import flash_attention, pack_attention
from grpo.model.packed.attention import ScoreTransform
from grpo.model.packed.flash_attention import FlashAttention, branches_of
from grpo.model.packed.packing import pack_sequences
from tests.model.test_log_probs import random_samples
from tests.support.families import make_family
from tests.support.launch import Ranks
from tests.support.stand_in_kernels import plain_attention
from tests.support.tiny import choose_paths, make_lm, plain_logprobs, wrap


def random_pack(rng):
    sequences = [()]
    for _ in range(rng.randint(1, 9)):
        donor, length = rng.choice(sequences), rng.choice([1, 2, 5, 40])
        shared = rng.choice([len(donor), rng.randint(0, len(donor))])
        sequences.append(donor[:shared] + tuple(rng.choices(range(50), k=length)))
    return pack_sequences(sequences[1:])


def visible_pairs(pack, window):
    indices, ends, positions = (
        torch.arange(len(pack.positions)),
        *map(torch.tensor, (pack.subtree_ends, pack.positions)),
    )
    visible = (indices[None] <= indices[:, None]) & (indices[:, None] < ends[None])
    return visible & (positions[:, None] - positions[None] < (window or len(indices)))


@pytest.mark.parametrize("seed", range(60))
def test_the_branches_cover_each_visible_pair_once(seed):
    rng = random.Random(seed)
    pack, window, share = random_pack(rng), rng.choice([None, None, 1, 6]), rng.choice([0, 0.25, 100])
    causal, full = branches_of(pack, window, share)
    counts = torch.zeros(len(pack.positions), len(pack.positions))
    for queries, keys in causal:
        for seen, query in enumerate(queries, len(keys) - len(queries) + 1):
            counts[query, keys[:seen][-(window or 0) :]] += 1
    for branches in full:
        assert len({query for branch in branches for query in branch.queries}) == sum(len(b.queries) for b in branches)
        for queries, keys in branches:
            counts[queries.start : queries.stop, keys] += 1
    assert [query for branch in causal for query in branch.queries] == list(range(len(counts)))
    assert torch.equal(counts, visible_pairs(pack, window).float())


def compare_with_plain_attention(seed, device, dtype, windows):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pack, window, width = random_pack(rng), rng.choice(windows), rng.choice([8, 24, 64])
    shapes = [(6, width), (2, width), (2, rng.choice([width, 8]))]
    inputs = [torch.randn(len(pack.positions), *shape) for shape in shapes] + [torch.randn(6)] * rng.randint(0, 1)
    exact = [tensor.to(dtype).float().requires_grad_() for tensor in inputs]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
    expected = plain_attention(*exact[:3], visible_pairs(pack, window), 0.2, None, *exact[3:])
    output = FlashAttention(pack, window, device)(*inputs[:3], ScoreTransform(0.2, None, *inputs[3:]))
    grad = torch.randn_like(expected)
    results = output, *torch.autograd.grad(output, inputs, grad.to(device, dtype))
    for result, plain in zip(results, (expected, *torch.autograd.grad(expected, exact, grad)), strict=True):
        limit = checks.FLASH_TOLERANCES[dtype]
        assert (result.float().cpu() - plain).norm() <= limit * (plain.norm() + 0.1), seed


@pytest.mark.parametrize("seed", range(20))
def test_outputs_and_gradients_equal_plain_attentions_on_a_cpu(seed):
    compare_with_plain_attention(seed, torch.device("cpu"), torch.float32, [None])


def compare_on_the_pretend_gpu():
    from tests.support import pretend_gpu

    gpu = pretend_gpu.install()
    torch.autograd.grad = in_backward_on_the_host(torch.autograd.grad)
    for seed in range(40):
        compare_with_plain_attention(seed, gpu.device, [torch.float16, torch.bfloat16][seed % 2], [None, None, 2, 6])
    assert gpu.calls["_flash_attention_backward"] == gpu.calls["_flash_attention_forward"] > 40


def in_backward_on_the_host(grad):
    """The pretend device claims what a backward formula makes, so the oracle's pass must run without it."""

    def run(output, *arguments):
        if output.device.type != "cpu":
            return grad(output, *arguments)
        with torch.utils._python_dispatch._disable_current_modes():
            return grad(output, *arguments)

    return run


@pytest.mark.launches
def test_outputs_and_gradients_equal_plain_attentions_on_the_pretend_gpu(tmp_path):
    Ranks(compare_on_the_pretend_gpu, tmp_path).wait()


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_a_model_has_the_plain_gradient_with_flash_attention(model_type, monkeypatch):
    monkeypatch.setattr(pack_attention, "MIN_CPU_FLASH_TOKENS", 0)
    calls, real = [], FlashAttention.__call__
    model, oracle, samples = wrap(make_family(model_type)), make_family(model_type), random_samples(0)
    assert not choose_paths(model)[1] and model.uses_flash
    monkeypatch.setattr(FlashAttention, "__call__", lambda *arguments: calls.append(1) or real(*arguments))
    model.checkpoint_blocks()
    model(samples, 1.0)[0].sum().backward()
    sum(plain_logprobs(oracle, sample.prompt_ids, sample.completion_ids).sum() for sample in samples).backward()
    gradients = [{name: w.grad for name, w in lm.named_parameters() if w.grad is not None} for lm in (model.lm, oracle)]
    assert calls
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


def test_flash_attention_that_computes_wrongly_is_left_out_with_the_reason(monkeypatch):
    monkeypatch.setattr(flash_attention, "branches_of", lambda *arguments: (branches_of(*arguments)[0], []))
    model = wrap(make_lm())
    [line] = choose_paths(model)[1]
    assert not model.uses_flash and model.packed and "attention in tiles" in line and "results differ" in line
