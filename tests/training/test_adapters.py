from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import grpo
from grpo.model.adapters import lora
from grpo.model.adapters.quantize import QuantizedLinear
from grpo.model.loading import cast_weights, open_model
from tests.model.test_log_probs import random_samples
from tests.support import faults
from tests.support.families import make_family
from tests.support.launch import assert_identical
from tests.support.tiny import make_lm, plain_logprobs, save_model, wrap

IDS = torch.tensor([[5, 6, 7]])


def adapter_of(run, step):
    return load_file(run.path / f"checkpoint-{step}" / "adapter_model.safetensors")


def save_adapter(folder, base, **settings):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **settings)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("kind", "stage", "precision"),
    [("adapter", 3, "fp32"), ("4 bits", 2, "bf16"), ("4 bits", 1, "fp16"), ("targets", 3, "bf16")],
)
def test_a_killed_run_resumes_exactly(toy, tmp_path, tiny_model, kind, stage, precision):
    settings = {
        "adapter": {"model": save_adapter(tmp_path / "adapter", tiny_model)},
        "4 bits": {"load_in_4bit": True, "lora_rank": 2, "gradient_checkpointing": True},
        "targets": {"lora_rank": 2, "lora_target_modules": ["q_proj", "up_proj"]},
    }[kind] | {"save_steps": 1, "learning_rate": 1e-2, "precision": precision}
    unbroken, broken = toy("unbroken", **settings), toy("broken", **settings)
    assert "slower" not in unbroken.train(ranks=2, stage=stage).out
    broken.train(ranks=2, stage=stage, faults=[partial(faults.before_step, 2, faults.kill_at_once)], code=-9)
    broken.train("--resume", ranks=2, stage=stage)
    assert_identical(adapter_of(broken, 3), adapter_of(unbroken, 3))
    assert broken.log() == unbroken.log() and [kl > 0 for kl in broken.column("kl")] == [False, True, True]
    assert len(adapter_of(broken, 3)) == 2 * 2 * (7 if kind == "4 bits" else 2)


@pytest.mark.launches
def test_a_run_goes_on_from_an_adapter(toy, tmp_path, tiny_model):
    start = save_adapter(tmp_path / "adapter", tiny_model, use_rslora=True)
    run = toy(model=start, learning_rate=0, max_steps=1)
    run.train()
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), start)(IDS).logits
    for folder in ("final", "adapter"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run.path / folder)(IDS).logits, expected)


@pytest.mark.launches
def test_the_final_model_of_a_4_bit_run_is_the_one_that_was_trained(toy, tiny_model):
    run = toy(load_in_4bit=True, lora_rank=2, max_steps=2, learning_rate=1e-2, beta=0)
    run.train()
    final = AutoModelForCausalLM.from_pretrained(run.path / "final")
    run.train("--resume", "--max_steps", 3, "--learning_rate", 0, "--callbacks", f"{__file__}:RecordLogprobs")
    prompt, completion, logprobs = torch.load(run.path / "logprobs.pt")
    torch.testing.assert_close(plain_logprobs(final, prompt, completion), torch.tensor(logprobs), atol=1e-4, rtol=0)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.allclose(final.state_dict()[name], load_file(f"{tiny_model}/model.safetensors")[name], atol=1e-3)


@pytest.mark.launches
def test_a_4_bit_adapter_goes_on_in_4_bits_unless_that_is_turned_off(toy):
    first = toy("first", load_in_4bit=True, lora_rank=2, max_steps=1)
    first.train()
    for name, flags in {"true": [], "false": ["--load_in_4bit", "false"]}.items():
        run = toy(name, model=str(first.path / "adapter"), max_steps=1)
        run.train(*flags)
        assert f"load_in_4bit: {name}" in (run.path / "recipe.yaml").read_text()


@pytest.mark.launches
def test_an_adapter_is_not_put_on_other_weights_than_it_was_trained_on(toy, tmp_path):
    base = save_model(tmp_path / "base")
    run = toy(model=base, lora_rank=2, max_steps=1)
    run.train()
    assert open_model(str(run.path / "adapter")).base_folder == tmp_path / "base"
    save_model(base, make_lm(seed=1))
    for folder in ("adapter", "checkpoint-1"):
        with pytest.raises(grpo.GrpoError, match="trained on other weights"):
            open_model(str(run.path / folder))


@pytest.mark.launches
def test_a_mixture_with_a_dense_block_reads_back_its_warm_start(toy, tmp_path):
    model = save_model(tmp_path / "glm", make_family("glm4_moe"))
    run = toy(model=model, lora_rank=2, warm_start_steps=2, warm_start_learning_rate=1e-2, max_steps=2)
    run.train()
    assert [kl > 0 for kl in run.column("kl")] == [False, True]


@pytest.mark.launches
@pytest.mark.parametrize("stage", [1, 3])
def test_adapted_experts_that_overflow_fp16_are_upcast(toy, tmp_path, stage):
    lm = make_family("qwen3_moe")
    with torch.no_grad():
        lm.model.layers[0].mlp.experts.gate_up_proj.mul_(1000)
    run = toy(model=save_model(tmp_path / "moe", lm), lora_rank=2, precision="fp16", max_steps=2, learning_rate=1e-2)
    run.train(stage=stage, ranks=2)
    assert run.column("applied") == [True, True] and min(run.column("widened_blocks")) > 0
    assert run.column("kl")[1] > 0 and max(run.column("sampler_gap")) < 0.03
    assert adapter_of(run, 2)["base_model.model.model.layers.0.mlp.experts.lora_B.weight"].any()


class RecordLogprobs(grpo.Callback):
    def on_start(self, info):
        self.path = f"{info.config.output_dir}/logprobs.pt"

    def on_step_end(self, result):
        rollout = result.groups[0].rollouts[0]
        torch.save((rollout.prompt_ids, rollout.completion_ids, rollout.sampler_logprobs), self.path)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_adapter_gives_the_same_log_probs_and_leaves_the_weights_as_they_were(model_type, dtype):
    model, samples = wrap(make_family(model_type)), random_samples(0)
    base = model(samples, 1.0)[0]
    lora.add_adapters(
        model, lora.target_settings(model, []) | {"r": 2, "init_lora_weights": False}, 0, with_reference=True
    )
    expected = model(samples, 1.0)[0]
    cast_weights(model, dtype, model.device)
    before, calls = {name: (w.data_ptr(), w.clone()) for name, w in model.named_parameters()}, []
    for name, module in model.named_modules():
        if ".lora_A." in name:
            module.register_forward_hook(lambda *_: calls.append(1))
    with lora.merged_in_place(model, {}), torch.no_grad():
        error = (model(samples, 1.0)[0] - expected).abs().mean()
    assert not calls and error < (1e-4 if dtype == torch.float32 else (base - expected).abs().mean() / 4)
    assert_identical({name: (w.data_ptr(), w) for name, w in model.named_parameters()}, before)


@pytest.mark.launches
@pytest.mark.parametrize("stage", [1, 3])
def test_merging_the_adapter_changes_no_sample(toy, stage):
    runs = [
        toy(str(merges), lora_rank=2, learning_rate=0.01, sampler_merges_adapter=merges) for merges in ("auto", False)
    ]
    for run in runs:
        run.train(stage=stage, ranks=2)
    assert "sampler_merges_adapter: true" in (runs[0].path / "recipe.yaml").read_text()
    assert runs[0].log("samples") == runs[1].log("samples") and max(runs[0].column("sampler_gap")) < 1e-5
    assert "sampler_merges_adapter needs lora_rank" in toy().refusal("--sampler_merges_adapter")


def test_a_4_bit_layer_is_its_dequantized_weight_in_an_eighth_of_the_room():
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(128, 64), torch.randn(2, 3, 128, requires_grad=True)
    layer = QuantizedLinear(plain, torch.device("cpu"), "nf4")
    assert (
        layer.packed.nbytes == plain.weight.nbytes // 8
        and (layer.dequantized() - plain.weight).norm() < 0.12 * plain.weight.norm()
    )
    outputs = layer(inputs), torch.nn.functional.linear(inputs, layer.dequantized(), plain.bias)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in outputs))


def test_what_adapters_cannot_do_is_refused_at_once(toy, tmp_path, tiny_model):
    flags = ["--load_in_4bit", "--lora_rank", 2, "--lora_target_modules", "q_proj", "embed_tokens"]
    error = toy().refusal(*flags, stage=3)
    assert "ZeRO-3 cannot shard" in error and "has embed_tokens" in error
    assert "use_dora" in toy(model=save_adapter(tmp_path / "dora", tiny_model, use_dora=True)).refusal()
    assert "lora_rank is 2" in toy(model=save_adapter(tmp_path / "two", tiny_model), lora_rank=4).refusal()
    assert "without lora_rank" in toy().refusal("--lora_target_modules", "q_proj")
    assert "has other target_modules" in toy(model=str(tmp_path / "two")).refusal("--lora_target_modules", "k_proj")
    toy(model=str(tmp_path / "two")).check("--lora_target_modules", "up_proj", "q_proj")
