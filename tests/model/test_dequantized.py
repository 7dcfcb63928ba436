"""FP8 and MXFP4 releases load dequantized, and what is written from them is a plain model."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import grpo
from grpo.errors import InputError
from grpo.model.loading import open_model
from grpo.model.pretrained import stored_shapes, stored_tensors
from tests.support.families import MATRIX, make_family
from tests.support.launch import Ranks, assert_identical
from tests.support.tiny import save_model, toy_rows
from tests.support.toy_rewards import scatter

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 8


def as_fp8(name, weight):
    """Random values and scales in the place of a weight. Returns the stored tensors, and the weight they stand for."""
    if not name.endswith("_proj.weight") or "vision" in name:
        return {name: weight}, weight
    values = torch.randn(weight.shape).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-4, -2, [size // BLOCK for size in weight.shape])
    plain = values.float() * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return {name: values, f"{name}_scale_inv": scales}, plain.bfloat16()


def as_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    plain = FP4_VALUES[codes.long()] * 2.0 ** (exponents[..., None].float() - 127)
    stored = {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
    return stored, plain.flatten(2).mT.contiguous().bfloat16()


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
RELEASES = {"qwen3_moe": (FP8, as_fp8), "mistral3": (FP8, as_fp8), "gpt_oss": ({"quant_method": "mxfp4"}, as_mxfp4)}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Makes a quantized model's folder, and that of the same weights in bf16."""

    def make(model_type):
        monkeypatch.setitem(MATRIX["gpt_oss"].settings, "intermediate_size", 32)  # a whole block of MXFP4
        quantized, plain = (Path(save_model(tmp_path / name, make_family(model_type).bfloat16())) for name in "qp")
        quantization, convert = RELEASES[model_type]
        converted = {
            name: convert(name, weight.clone()) for name, weight in load_file(plain / "model.safetensors").items()
        }
        stored = {name: tensor for tensors, _ in converted.values() for name, tensor in tensors.items()}
        save_file(stored, quantized / "model.safetensors")
        save_file({name: weight for name, (_, weight) in converted.items()}, plain / "model.safetensors")
        config = json.loads((plain / "config.json").read_text()) | {"quantization_config": quantization}
        (quantized / "config.json").write_text(json.dumps(config))
        return quantized, plain

    return make


@pytest.mark.parametrize("model_type", RELEASES)
def test_the_weights_are_the_values_times_their_scales(release, model_type):
    quantized, plain = map(open_model, map(str, release(model_type)))
    assert_identical(quantized.load().lm.state_dict(), plain.load().lm.state_dict())
    assert quantized.shapes == plain.shapes


@pytest.mark.parametrize("model_type", RELEASES)
def test_saving_does_not_quantize_again(release, tmp_path, model_type):
    """Loading clears transformers' private `_weight_conversions`, which `save_pretrained` would otherwise undo."""
    quantized, plain = release(model_type)
    open_model(str(quantized)).load().lm.save_pretrained(tmp_path / "saved")
    assert_identical(dict(stored_tensors(tmp_path / "saved")), dict(stored_tensors(plain)))


def test_a_missing_scale_and_vllm_are_refused(release, toy):
    quantized, _ = release("qwen3_moe")
    assert "could not take the trained weights" in toy(model=str(quantized)).refusal("--use_vllm", "true")
    stored = load_file(quantized / "model.safetensors")
    save_file(
        {name: stored[name].clone() for name in stored if "1.self_attn.q_proj.weight_" not in name},
        quantized / "model.safetensors",
    )
    with pytest.raises(InputError, match="1.self_attn.q_proj.weight is torch.float8"):
        open_model(str(quantized))


def train_and_save(model, folder):
    config = grpo.GRPOConfig(output_dir=str(folder / "trainer"), max_steps=1, max_completion_length=4, bf16=True)
    trainer = grpo.GRPOTrainer(str(model), scatter, config, toy_rows())
    trainer.train()
    trainer.save_model(folder / "saved")


@pytest.mark.launches
@pytest.mark.parametrize(("model_type", "lora_rank"), [("qwen3_moe", 0), ("mistral3", 0), ("gpt_oss", 2)])
def test_a_run_gives_what_it_gives_from_the_plain_weights(release, toy, tmp_path, model_type, lora_rank):
    folders = release(model_type)
    runs = [
        toy(f"run-{path.name}", model=str(path), max_steps=2, save_steps=1, lora_rank=lora_rank, precision="bf16")
        for path in folders
    ]
    assert "so final/ will hold them in bf16" in runs[0].train(stage=3).out
    runs[0].train("--resume", runs[0].path / "checkpoint-1", stage=3)
    runs[1].train(stage=3)
    assert_identical(*(dict(stored_tensors(run.path / "final")) for run in runs))
    Ranks(partial(train_and_save, folders[0], tmp_path), tmp_path).wait()
    for folder in (runs[0].path / "final", tmp_path / "saved"):
        assert "quantization_config" not in (folder / "config.json").read_text()
        assert stored_shapes(folder) == stored_shapes(folders[1])
    assert open_model(str(runs[0].path / "checkpoint-2")).load()
