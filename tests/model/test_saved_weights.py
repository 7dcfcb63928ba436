"""Adapters that also train whole modules or some tokens' rows, or that bring resized embeddings. peft is the oracle."""

import copy
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import grpo
from grpo.model import upcast
from grpo.model.adapters import lora
from grpo.model.loading import cast_weights, load_weights, open_model
from grpo.model.patches import patch_for_training
from grpo.trl_style.model_object import trained_weights
from tests.support.launch import assert_identical
from tests.support.tiny import VOCABULARY, make_lm, make_sample, make_tokenizer, plain_logprobs, save_model, wrap
from tests.trl_style.test_honoured import in_ranks, make_trainer

KINDS = {
    "embeddings and a norm": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    "the head": {"modules_to_save": ["lm_head"]},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "a linear layer": {"modules_to_save": ["layers.0.mlp"], "target_modules": ["q_proj", "up_proj"]},
    "rows": {"trainable_token_indices": [6, 5]},
    "rows of each": {"trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [7]}},
    "the same rows of each": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}},
    "added tokens": {"added": 3},
    "added and trained tokens": {"added": 3, "trainable_token_indices": [5, VOCABULARY + 1]},
    "added tokens and embeddings": {"added": 3, "modules_to_save": ["embed_tokens"]},
}
PROMPT, COMPLETION, IDS = (5, 6, 9), (7, 5, 6), torch.tensor([[5, 6, 7]])


def save_adapter(folder, kind, is_tied):
    """Save an adapter whose every trained weight differs from the base model's, and return peft's model."""
    options, tokenizer = dict(KINDS[kind]), make_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(save_model(folder / "base", make_lm(tie_word_embeddings=is_tied)))
    torch.manual_seed(0)
    if added := options.pop("added", 0):
        tokenizer.add_tokens([f"<mark{number}>" for number in range(added)])
        model.resize_token_embeddings(VOCABULARY + added)
    model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | options))
    for weight in trained_weights(model).values():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_policy_the_reference_and_the_gradient_are_pefts(tmp_path, kind, is_tied):
    theirs, files = save_adapter(tmp_path, kind, is_tied), open_model(str(tmp_path / "adapter"))
    model, config = (
        load_weights(files.weights_folder, files.adapter),
        grpo.Config(model="m", data="d", precision="fp32", gradient_checkpointing=True),
    )
    model.use_packs(True)
    patch_for_training(
        model, files, config.model_copy(update={"lora_rank": 2}), model.device, None, has_warm_start=False
    )
    samples, expected = [make_sample(PROMPT, COMPLETION)], plain_logprobs(theirs, PROMPT, COMPLETION)
    logprobs = model(samples, 1.0)[0]
    torch.testing.assert_close([logprobs, plain_logprobs(files.load().lm, PROMPT, COMPLETION)], [expected] * 2)
    (logprobs.sum() + expected.sum()).backward()
    trained = {name: weight for name, weight in model.lm.named_parameters() if weight.requires_grad}
    gradients = [{name: weight.grad for name, weight in own.items()} for own in (trained, trained_weights(theirs))]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for weight in trained.values():
            weight += 0.1 * torch.randn_like(weight)
        moved = model(samples, 1.0)[0]
        with lora.as_reference(model):
            torch.testing.assert_close(model(samples, 1.0)[0], expected)
        assert torch.equal(model(samples, 1.0)[0], moved) and not torch.allclose(moved, expected)


@pytest.mark.parametrize("block", ["model.layers.0", "lm_head"])
def test_trained_rows_of_a_tied_model_work_beside_an_upcast_block(block):
    model, samples = wrap(make_lm("qwen2")), [make_sample(PROMPT, COMPLETION)]
    expected = model(samples, 1.0)[0]
    settings = {"r": 2, "target_modules": ["q_proj"], "trainable_token_indices": [5, 7]}
    lora.add_adapters(model, settings, 0, with_reference=False)
    cast_weights(model, torch.float16, model.device)
    upcast.upcast(model, [block])
    with torch.no_grad():
        without_gradient = model(samples, 1.0)[0]
    (logprobs := model(samples, 1.0)[0]).sum().backward()
    torch.testing.assert_close([logprobs, without_gradient], [expected] * 2, atol=0.02, rtol=0)
    assert model.head.lora_rows.grad.abs().sum(1).all()


def test_a_pattern_that_puts_an_adapter_on_the_head_is_refused(toy, tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(model, LoraConfig(r=2, target_modules=".*(q_proj|lm_head)")).save_pretrained(tmp_path / "adapter")
    assert "lora_target_modules has lm_head" in toy(model=str(tmp_path / "adapter")).refusal()


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["embeddings and a norm", "kept tied", "added tokens", "added and trained tokens"])
def test_such_an_adapter_trains_on_zero_3_resumes_and_is_exported(toy, tmp_path, kind):
    start = save_adapter(tmp_path, kind, is_tied=True)
    settings = {"model": str(tmp_path / "adapter"), "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    run, layout = toy(**settings, save_steps=2, warm_start_steps=1), {"stage": 3, "ranks": 2}
    run.train(**layout)
    log, moments = run.log(), run.tensors(3, ["optimizer"])
    assert log[0]["kl"] == 0 < log[1]["kl"] and max(run.column("sampler_gap")) < 1e-5
    run.train("--resume", run.path / "checkpoint-2", **layout)
    assert run.log() == log
    assert_identical(run.tensors(3, ["optimizer"]), moments)
    final = AutoModelForCausalLM.from_pretrained(run.path / "final")(IDS).logits
    for model in (
        AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter"),
        open_model(str(run.path / "adapter")).load().lm,
    ):
        torch.testing.assert_close(model(IDS).logits, final, atol=1e-4, rtol=0)
    assert (final - start(IDS).logits).abs().max() > 0.01


@pytest.mark.launches
def test_lora_modules_to_save_trains_with_4_bit_weights_in_fp16(toy):
    run = toy(lora_rank=2, lora_modules_to_save=["lm_head", "layers.1.mlp"], load_in_4bit=True, precision="fp16")
    run.train()
    assert {"lm_head.weight.exp_avg", "model.layers.1.mlp.up_proj.weight.exp_avg"} < run.tensors(
        3, ["optimizer"]
    ).keys()
    assert json.loads((run.path / "adapter" / "adapter_config.json").read_text())["modules_to_save"]
    final, adapter = (open_model(str(run.path / name)).load().lm.float()(IDS).logits for name in ("final", "adapter"))
    torch.testing.assert_close(adapter, final, atol=0.02, rtol=0)
    assert "Did you mean 'lm_head'" in toy("typo", lora_rank=2).refusal("--lora_modules_to_save", "lm_hed")


def train_the_object(name, folder, kind):
    model = save_adapter(folder, kind, is_tied=True)
    before = copy.deepcopy(trained_weights(model))
    tokenizer = open_model(str(folder / "adapter")).tokenizer
    trainer = make_trainer(model, folder, beta=0.1, options={"processing_class": tokenizer})
    trainer.train()
    assert all(not torch.equal(weight, before[own]) for own, weight in trained_weights(model).items())
    trainer.save_model(folder / "saved")
    final = AutoModelForCausalLM.from_pretrained(folder / "run" / "final")(IDS).logits
    for own in (model, AutoPeftModelForCausalLM.from_pretrained(folder / "saved")):
        torch.testing.assert_close(own(IDS).logits, final, atol=1e-4, rtol=0)


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["embeddings and a norm", "kept tied", "added and trained tokens"])
def test_grpo_trainer_trains_such_a_peft_model(tiny_model, tmp_path, kind):
    in_ranks(train_the_object, tiny_model, tmp_path, kind)
