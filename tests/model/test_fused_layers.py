"""Fused norms, RoPE and SwiGLU, and joined projections. A CPU runs them here, though only a GPU takes them."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._inductor import metrics
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from grpo.model import fused_ops
from grpo.model.upcast import upcast
from grpo.sampling.builtin import layers
from grpo.sampling.builtin.settings import SamplerSettings
from tests.model.test_log_probs import random_samples
from tests.sampling.test_sampler import generate, make_requests, token_ids
from tests.support.families import MATRIX, make_family
from tests.support.tiny import make_lm, wrap


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(fused_ops, "compiled", lambda formula: formula)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def with_random_norms(lm):
    torch.manual_seed(0)
    for name, weight in lm.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return wrap(lm)


def logprobs_and_gradients(model):
    model.zero_grad()
    logprobs = model(random_samples(0), 0.7)[0]
    logprobs.mean().backward()
    return logprobs, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("model_type", MATRIX)
@pytest.mark.slow
def test_every_family_keeps_its_gradients_and_its_tokens(uncompiled, model_type):
    model, settings = with_random_norms(make_family(model_type)), SamplerSettings(paged=True)
    expected = logprobs_and_gradients(model)
    tokens = token_ids(generate(model, make_requests(), settings))
    model.fuse_layers(is_on=True)
    model.checkpoint_blocks(0.5)
    torch.testing.assert_close(logprobs_and_gradients(model), expected, atol=1e-4, rtol=1e-3)
    fused = replace(settings, fused_layers=True, joined_projections=True)
    assert token_ids(generate(model, make_requests(), fused)) == tokens


@pytest.mark.parametrize(
    ("model_type", "settings", "ropes", "swiglus"),
    [
        ("qwen3", {}, 4, 2),
        ("qwen3", {"hidden_act": "gelu"}, 4, 0),
        ("cohere", {}, 0, 2),  # it rotates neighbouring channels
        ("phi3", {"partial_rotary_factor": 0.5, "pad_token_id": 0}, 4, 0),
    ],
)
def test_only_a_layer_that_computes_the_formula_is_fused(uncompiled, model_type, settings, ropes, swiglus):
    model = with_random_norms(make_lm(model_type, **settings))
    expected = logprobs_and_gradients(model)
    model.fuse_layers(is_on=True)
    with Operations() as packed:
        model(random_samples(0), 1.0)
    with model.using_packs(False), Operations() as padded:
        model(random_samples(0), 1.0)
    assert (packed.calls["rope"], packed.calls["swiglu"]) == (ropes, swiglus)
    assert not padded.calls["rope"] and not padded.calls["swiglu"]
    torch.testing.assert_close(logprobs_and_gradients(model), expected, atol=1e-4, rtol=1e-3)


def test_an_upcast_block_is_fused_in_fp32(uncompiled):
    results = []
    for is_on in (False, True):
        model = with_random_norms(make_lm("qwen3").half())
        model.fuse_layers(is_on=is_on)
        model.lm.model.layers[0].mlp.up_proj.weight.data *= 3e4
        assert not model(random_samples(0), 1.0)[0].isfinite().all()
        upcast(model, ["model.layers.0"])
        results.append(model(random_samples(0), 1.0)[0])
    torch.testing.assert_close(*results, atol=0.05, rtol=0)


@pytest.mark.parametrize(("share", "passes"), [(0, [1, 1, 1, 1]), (0.5, [2, 2, 1, 1]), (True, [2, 2, 2, 2])])
def test_a_share_of_the_blocks_is_recomputed_and_no_bit_changes(share, passes):
    model = wrap(make_lm(num_hidden_layers=4))
    expected, calls = logprobs_and_gradients(model), Counter()
    model.checkpoint_blocks(share)
    for block in model.blocks.values():
        block.self_attn.register_forward_hook(lambda attention, *_: calls.update([attention.layer_idx]))
    torch.testing.assert_close(logprobs_and_gradients(model), expected, atol=0, rtol=0)
    assert list(calls.values()) == passes


@pytest.mark.slow
def test_the_compiler_makes_each_formula_one_kernel_that_serves_any_length():
    metrics.reset()
    model = with_random_norms(make_lm("qwen3"))
    settings = SamplerSettings(paged=True, fused_layers=True, joined_projections=True)
    expected = logprobs_and_gradients(model)
    tokens = token_ids(generate(model, make_requests(), SamplerSettings(paged=True)))
    model.fuse_layers(is_on=True)
    model.checkpoint_blocks()
    with torch._inductor.config.patch(force_disable_caches=True):
        torch.testing.assert_close(logprobs_and_gradients(model), expected, atol=1e-4, rtol=1e-3)
        compiled = metrics.generated_kernel_count
        assert 4 <= compiled <= 6  # RoPE and SwiGLU, forwards and backwards; RoPE perhaps again for the keys
        model(random_samples(1), 1.0)[0].sum().backward()
        assert metrics.generated_kernel_count == compiled
    assert token_ids(generate(model, make_requests(), settings)) == tokens


def test_a_norm_whose_gate_is_optional_keeps_its_own_order(uncompiled):
    config = make_family("falcon_h1").config
    config.update({"mamba_rms_norm": True, "mamba_norm_before_gate": False})
    model = with_random_norms(AutoModelForCausalLM.from_config(config))
    expected = logprobs_and_gradients(model)
    model.fuse_layers(is_on=True)
    torch.testing.assert_close(logprobs_and_gradients(model), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_one_compiled_block_still_serves_every_layer(monkeypatch):
    graphs = []
    compiled = torch.compile(layers.run_block, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(layers, "_compiled_block", lambda: compiled)
    torch.compiler.reset()
    model = wrap(make_lm(num_hidden_layers=4))
    model.fuse_layers(is_on=True)
    generate(model, make_requests()[:2], SamplerSettings(paged=True, compiled=True, fused_layers=True))
    assert len(graphs) == 1 and "forward" in vars(model.lm.model.norm)
