"""A small adapter's effect on a layer's output survives half precision."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo.model.adapters import lora
from grpo.model.adapters.layers import keep_small_changes, lora_layers
from grpo.model.adapters.quantize import QuantizedLinear
from grpo.sampling.builtin.layers import _packed_linear
from tests.support.families import make_family
from tests.support.launch import assert_identical, slow
from tests.support.tiny import make_lm, wrap

WIDTH = 96
IDS = torch.tensor([[5, 6, 7, 8]])


class OwnLinear(nn.Linear):
    def forward(self, inputs):
        return inputs @ self.weight.T


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 10)

    def forward(self, inputs):
        return inputs @ self.weight.mT


def with_large_bias():
    layer = nn.Linear(WIDTH, WIDTH)
    nn.init.normal_(layer.bias, std=3)
    return layer


LAYERS = {
    "plain": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "bias": with_large_bias,
    "Conv1D": lambda: Conv1D(WIDTH, WIDTH),
    "own forward": lambda: OwnLinear(WIDTH, WIDTH, bias=False),
    "experts": Experts,
    "4 bits": lambda: nn.Linear(WIDTH, WIDTH),
}


def adapted(kind, dtype=torch.float32, *, is_patched):
    """One layer, whose weights `dtype` can hold, with an adapter."""
    torch.manual_seed(0)
    model = nn.Sequential(LAYERS[kind]()).to(dtype).float()
    targets = (
        {"target_modules": [], "target_parameters": ["0.weight"]} if kind == "experts" else {"target_modules": ["0"]}
    )
    config = LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, fan_in_fan_out=kind == "Conv1D", **targets)
    inject_adapter_in_model(config, model)
    if is_patched:
        keep_small_changes(model)
    if kind == "4 bits":
        model[0].base_layer = QuantizedLinear(model[0].base_layer, torch.device("cpu"), "nf4")
    return model


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_adapter_far_below_the_last_digit_keeps_its_effect(kind, dtype, has_gradient):
    model = adapted(kind, dtype, is_patched=True)
    inputs = torch.randn(2048, WIDTH).to(dtype)
    up = model[0].lora_B["default"].weight
    base = model[0].base_layer(inputs.float()).detach()
    effect = model(inputs.float()).detach() - base
    shrink = 0.03 * torch.finfo(dtype).eps * base.std(-2).mean() / effect.std()
    with torch.no_grad():
        up.mul_(shrink * 64)
    model[0].scaling["default"] /= 64  # so that fp16 can hold the factor
    model.to(dtype)
    with torch.set_grad_enabled(has_gradient):
        shown = (model(inputs).float() - model[0].base_layer(inputs).float()).detach()
    assert (shown * effect).sum() / (shrink * effect.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("trains_base", [False, True])
def test_outputs_and_gradients_are_those_of_peft(kind, trains_base):
    results = []
    for is_patched in (False, True):
        model = adapted(kind, is_patched=is_patched)
        model[0].base_layer.requires_grad_(trains_base)
        inputs = torch.randn(4, 3, WIDTH, requires_grad=True)
        output = model(inputs)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append([output, torch.autograd.grad(output.sin().sum(), [inputs, *trained])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_prepacked_layer_adds_the_adapters_output():
    layer = with_large_bias().requires_grad_(False)
    inputs, delta = torch.randn(2, 3, 1, WIDTH)
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)
    torch.testing.assert_close(_packed_linear(packed, layer.bias, inputs, delta), layer(inputs) + delta)


@pytest.mark.parametrize("family", ["qwen2", "learned positions"])
def test_a_users_model_keeps_pefts_other_functions(family):
    lm = make_lm(family)
    base = lm(IDS).logits
    model = get_peft_model(lm, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
    expected = model(IDS).logits
    keep_small_changes(model)
    with model.disable_adapter():
        torch.testing.assert_close(model(IDS).logits, base)
    model.merge_adapter()
    torch.testing.assert_close(model(IDS).logits, expected)
    model.unmerge_adapter()
    torch.testing.assert_close(copy.deepcopy(model).unload()(IDS).logits, base)
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(IDS).logits, expected)
    assert not any("forward" in vars(module) for module in merged.modules())


@pytest.mark.parametrize("model_type", ["glm4_moe", slow("deepseek_v3"), slow("gpt_oss")])
def test_the_reference_adapter_lies_on_the_policys_layers(model_type):
    model = wrap(make_family(model_type))
    settings = lora.target_settings(model, []) | {"r": 2, "init_lora_weights": False}
    lora.add_adapters(model, settings, 0, with_reference=True)
    assert {tuple(layer.lora_A) for layer in lora_layers(model.lm).values()} == {(lora.POLICY, lora.REFERENCE)}
    with model.using_packs(False):
        policy = model.lm(IDS).logits
        with lora.as_reference(model):
            assert_identical(model.lm(IDS).logits, policy)


@pytest.mark.parametrize("with_reference", [False, True])
def test_the_reference_stays_while_the_policy_moves(with_reference):
    """The switch writes peft's private `_active_adapter`. If peft renames it, the reference is the policy."""
    model = wrap(make_lm())
    settings = lora.target_settings(model, []) | {"r": 2}
    lora.add_adapters(model, settings, 0, with_reference=with_reference)
    with model.using_packs(False), torch.no_grad():
        start = model.lm(IDS).logits
        for layer in lora_layers(model.lm).values():
            layer.lora_B[lora.POLICY].weight.normal_()
        with lora.as_reference(model):
            torch.testing.assert_close(model.lm(IDS).logits, start)
        assert not torch.allclose(model.lm(IDS).logits, start, atol=1e-3)
