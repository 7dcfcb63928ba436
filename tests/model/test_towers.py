"""Multimodal models stay whole, and adapters and old checkpoints fit them whichever class they were made on."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.errors import InputError
from grpo.files import read_log
from grpo.model.adapters.files import read_settings, read_tensors, write_adapter
from grpo.model.loading import open_model
from grpo.model.pretrained import stored_shapes, stored_tensors
from tests.model.test_families import TOKEN_IDS
from tests.support import launch
from tests.support.families import make_family
from tests.support.launch import ROOT, Ranks, assert_identical
from tests.support.tiny import make_tokenizer, save_model, toy_rows
from tests.support.toy_rewards import scatter

TARGETS = {
    "ends": {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 5}},
    "whole names": {"target_modules": ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj"]},
    "pattern": {"target_modules": r"model\.layers\.\d+\.mlp\..*_proj", "exclude_modules": ["down_proj"]},
    "all": {"target_modules": "all-linear"},
}


def text_class(whole):
    """The text class, with the whole model's weights."""
    lm = AutoModelForCausalLM.from_config(whole.config.get_text_config()).eval()
    lm.model.load_state_dict(whole.get_decoder().state_dict())
    lm.lm_head.load_state_dict(whole.lm_head.state_dict())
    return lm


def save_adapter(folder, lm, base, **settings):
    """Returns the logits that peft gives with it."""
    adapted = get_peft_model(
        lm, LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    )
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(folder)
    return adapted(TOKEN_IDS).logits


@pytest.mark.parametrize("model_type", ["qwen3_5", "mistral3", "gemma4"])
@pytest.mark.parametrize("targets", TARGETS)
def test_an_adapter_from_the_text_class_fits_the_whole_model(tmp_path, model_type, targets):
    base = save_model(tmp_path / "model", whole := make_family(model_type))
    expected = save_adapter(tmp_path / "adapter", text_class(whole), base, **TARGETS[targets])
    lm = open_model(str(tmp_path / "adapter")).load().lm
    assert type(lm) is type(whole) and (expected - whole(TOKEN_IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(lm(TOKEN_IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_an_adapter_with_whole_names_is_written_so_that_it_loads_again(tmp_path, model_type):
    base, targets = save_model(tmp_path / "model", make_family(model_type)), ["self_attn.q_proj", "mlp.up_proj"]
    names = [f"model.language_model.layers.{layer}.{end}" for layer in (0, 1) for end in targets]
    expected = save_adapter(folder := tmp_path / "adapter", make_family(model_type), base, target_modules=names)
    lm = make_family(model_type)
    write_adapter(folder, lm, read_settings(lm, folder), read_tensors(lm, folder))
    loaded = [open_model(str(folder)).load().lm, PeftModel.from_pretrained(lm, folder)]
    for model in [*loaded, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)]:
        torch.testing.assert_close(model(TOKEN_IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model_type", "targets"), [("gemma4", ["q_proj", "v_proj"]), ("nemotron_h", "all-linear")])
def test_a_peft_config_spares_the_layers_that_peft_forbids(model_type, targets):
    def trainer(targets):
        options = {"train_dataset": toy_rows(), "processing_class": make_tokenizer()}
        return grpo.GRPOTrainer(
            make_family(model_type), scatter, peft_config=LoraConfig(target_modules=targets), **options
        )

    adapted = [name for name, _ in trainer(targets).model.named_parameters() if "lora_A" in name]
    assert adapted and not any("vision" in name or "out_proj" in name for name in adapted)
    with pytest.raises(InputError, match="peft cannot add this adapter.*lora_rank"):
        trainer(["nothing"])


@pytest.mark.parametrize(("change", "fault"), [("drop", "it lacks .*up_proj.lora_B"), ("add", "no place for .*other")])
def test_an_adapter_whose_tensors_do_not_fit_is_refused(tmp_path, change, fault):
    base = save_model(tmp_path / "model", lm := make_family("qwen3_5"))
    save_adapter(tmp_path / "adapter", lm, base, target_modules=["up_proj"])
    tensors = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    key = max(tensors)
    tensors = tensors | {key.replace("up_proj", "other"): tensors[key].clone()} if change == "add" else tensors
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != key or change == "add"}, path)
    with pytest.raises(InputError, match=fault):
        open_model(str(tmp_path / "adapter")).load()
    with pytest.raises(InputError, match=fault):
        grpo.GRPOTrainer(str(tmp_path / "adapter"), scatter, train_dataset=toy_rows())


@pytest.mark.launches
@pytest.mark.parametrize("start", ["none", "text class", "with the tower"])
def test_a_trained_adapter_loads_in_peft_and_final_has_it_merged(toy, tmp_path, start):
    model_type = "mistral3" if start == "with the tower" else "qwen3_5"
    base = Path(save_model(tmp_path / "model", whole := make_family(model_type)))
    run = toy(
        model=str(base if start == "none" else tmp_path / "adapter"),
        lora_rank=2,
        max_steps=2,
        save_steps=1,
        learning_rate=0.01,
    )
    if start == "text class":
        save_adapter(tmp_path / "adapter", text_class(whole), base, **TARGETS["pattern"])
    elif start == "with the tower":
        save_adapter(tmp_path / "adapter", whole, base, target_modules=["q_proj"])
    run.train()
    log = run.log()
    run.train("--resume", run.path / "checkpoint-1")
    assert run.log() == log

    final = type(whole).from_pretrained(run.path / "final")
    merged = PeftModel.from_pretrained(make_family(model_type), run.path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), final.state_dict())
    if model_type == "qwen3_5":
        on_text_class = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.path / "adapter")
        torch.testing.assert_close(on_text_class(TOKEN_IDS).logits, final(TOKEN_IDS).logits, atol=1e-4, rtol=1e-4)


def train_objects(folder):
    """In bf16, which would round a tower that the trainer gave back."""
    for name, lm in {"whole": make_family("qwen3_5"), "text": text_class(make_family("qwen3_5"))}.items():
        before = {key: tensor.clone() for key, tensor in lm.state_dict().items()}
        config = grpo.GRPOConfig(
            output_dir=str(folder / name), max_steps=1, per_device_train_batch_size=4, num_generations=4,
            max_completion_length=4, learning_rate=1e-2, weight_decay=0.1, bf16=True,
        )  # fmt: skip
        grpo.GRPOTrainer(lm, scatter, config, toy_rows(), processing_class=make_tokenizer()).train()
        changed = [key for key, tensor in lm.state_dict().items() if not tensor.equal(before[key])]
        assert changed and not [key for key in changed if "visual" in key]
        assert json.loads((folder / name / "final/config.json").read_text())["architectures"] == [type(lm).__name__]


@pytest.mark.launches
def test_a_users_object_of_either_class_trains_and_its_tower_stays_as_it_was(tmp_path):
    Ranks(partial(train_objects, tmp_path), tmp_path).wait()


@pytest.mark.launches
@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_of_format_2_from_the_text_class_resumes(tmp_path, name):
    """Both runs had a warm start, and the adapter has no factors for the experts. Never regenerate the fixture."""
    first, fixture = (
        ROOT / "tests/fixtures/format-1",
        shutil.copytree(ROOT / "tests/fixtures/format-2-text-class", tmp_path / "fixture"),
    )
    moved = ["--model", fixture / "model", "--data", first / "rows.jsonl", "--rewards", f"{first}/reward.py:scatter"]
    launch.grpo(tmp_path, "train", "--resume", fixture / name / "checkpoint-1", *moved)
    lines = [line for line in read_log(fixture / name / "metrics.jsonl") if line["step"] > 1]
    assert len(lines) == 2
    if AutoTokenizer.from_pretrained(fixture / "model").encode("say ab1 ") != [22, 4, 28, 4, 5, 31]:
        pytest.skip("this version of transformers tokenizes the fixture's prompts differently, so the figures differ")
    for key, values in json.loads((fixture / "expected.json").read_text())[name].items():
        assert [line[key] for line in lines] == pytest.approx(values, rel=1e-3)
    shapes = stored_shapes(fixture / "model")
    assert stored_shapes(fixture / name / "final") == shapes
    tower = [key for key in shapes if "visual" in key]
    assert_identical(*(dict(stored_tensors(fixture / path, tower)) for path in ("model", f"{name}/final")))
