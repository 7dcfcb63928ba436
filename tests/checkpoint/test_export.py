"""`final/` is the trained policy, stored as the starting model was."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.checkpoint import export, shards
from grpo.checkpoint.save import Checkpointer
from grpo.engine.engine import Engine
from grpo.model.pretrained import stored_shapes, stored_tensors
from tests.support import faults
from tests.support.launch import assert_identical, smoke
from tests.support.tiny import COMMON, make_lm, save_model

pytestmark = pytest.mark.launches

TOKEN_IDS = torch.tensor([[5, 6, 7, 8, 9, 10, 11]])
TEXT = COMMON | {"head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
RECURRENT = {
    "head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
    "v_head_dim": 8, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
TEXT_MODELS = {
    "llama": COMMON,
    "qwen2": COMMON | {"tie_word_embeddings": True},
    "qwen3": TEXT,
    "gpt2": COMMON,
    "gpt_neox": COMMON,
    "phi3": COMMON,
    "granite": COMMON | {"logits_scaling": 2.0},
    "gemma2": TEXT,
    "mixtral": TEXT | {"num_local_experts": 4},
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": COMMON | EXPERTS | LATENT,
    "qwen3_next": COMMON | EXPERTS | RECURRENT | {"num_experts": 4, "shared_expert_intermediate_size": 16},
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL_MODELS = {
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": COMMON | RECURRENT,
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def make_family(family):
    torch.manual_seed(0)
    if family in TEXT_MODELS:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TEXT_MODELS[family]))
    config = AutoConfig.for_model(family, **MULTIMODAL_MODELS[family])
    return transformers.AutoModelForImageTextToText.from_config(config)


def record_policy_logits(path):
    engines, save_final = faults.instances_of(Engine), Checkpointer.save_final

    def recording(self, state):
        with engines[0].gathered() as model, torch.no_grad():
            model.use_packs(False)
            torch.save(model.lm(TOKEN_IDS).logits, f"{path}-{self.world.rank}")
        return save_final(self, state)

    Checkpointer.save_final = recording


def train_and_compare(run, *, faults=(), **layout):
    run.settings |= {"max_steps": 2, "learning_rate": 1e-2, "weight_decay": 0.1, "max_completion_length": 4}
    run.train(faults=[partial(record_policy_logits, run.folder / "logits"), *faults], **layout)
    start, final = Path(run.settings["model"]), run.path / "final"
    policy_logits = torch.load(run.folder / "logits-0")

    assert stored_shapes(final) == stored_shapes(start)
    stored_config, final_config = (json.loads((path / "config.json").read_text()) for path in (start, final))
    assert final_config == stored_config
    own_class = getattr(transformers, stored_config["architectures"][0])
    lm, report = own_class.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(lm(TOKEN_IDS).logits, policy_logits, atol=1e-4, rtol=1e-4)

    base = AutoModelForCausalLM.from_pretrained(start)
    assert (base(TOKEN_IDS).logits - policy_logits).abs().max() > 5e-3, "training has not moved the model"
    if run.settings.get("lora_rank"):
        adapted = PeftModel.from_pretrained(base, run.path / "adapter")
        torch.testing.assert_close(adapted(TOKEN_IDS).logits, policy_logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [
        smoke(family, rank) if (family, rank) == ("mixtral", 2) else (family, rank)
        for family in TEXT_MODELS | MULTIMODAL_MODELS
        for rank in (0, 2)
    ],
)
def test_transformers_loads_final_whole_and_gets_the_policys_logits(toy, tmp_path, family, lora_rank):
    model = Path(save_model(tmp_path / "model", make_family(family)))
    (model / "preprocessor_config.json").write_text('{"size": 28}')
    run = toy(model=str(model), lora_rank=lora_rank)
    train_and_compare(run)

    final = run.path / "final"
    assert [path.name for path in final.glob("model*")] == ["model.safetensors"]
    assert (final / "preprocessor_config.json").read_text() == '{"size": 28}'
    for_images = [name for name in stored_shapes(model) if "vis" in name or "multi_modal" in name]
    assert bool(for_images) == (family in MULTIMODAL_MODELS)
    assert_identical(dict(stored_tensors(final, for_images)), dict(stored_tensors(model, for_images)))


@pytest.mark.parametrize(("family", "lora_rank"), [("qwen3_moe", 2), ("deepseek_v3", 0), ("gemma3", 2)])
def test_the_same_after_a_warm_start_on_two_sharded_ranks(toy, tmp_path, family, lora_rank):
    model = save_model(tmp_path / "model", make_family(family))
    run = toy(model=model, lora_rank=lora_rank, warm_start_steps=1, warm_start_learning_rate=1e-2, save_steps=1)
    train_and_compare(run, stage=3, ranks=2)
    log = run.log()
    assert log[0]["kl"] == 0 < log[1]["kl"]
    run.train("--resume", run.path / "checkpoint-1", stage=3, ranks=2)
    assert run.log() == log


def test_a_model_in_pickled_files_and_a_final_in_several_shards(toy, tmp_path):
    lm = make_lm("qwen2")
    model = Path(save_model(tmp_path / "model", lm))
    (model / "model.safetensors").unlink()
    torch.save(lm.state_dict(), model / "pytorch_model.bin")  # with the tied weight under both its names
    run = toy(model=str(model))
    train_and_compare(run, faults=[faults.small_shards_and_slow_saves])
    assert (run.path / "final" / "model-00001-of-00003.safetensors").is_file()


def test_files_without_the_base_models_prefix(toy, tmp_path):
    model = Path(save_model(tmp_path / "model", make_family("gpt2")))
    weights = {name.removeprefix("transformer."): w for name, w in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    train_and_compare(toy(model=str(model)))


def lose_a_tensor_of_final():
    def write_shards(folder, stem, tensors, world):
        shards.write_shards(folder, stem, list(tensors)[1:] if "final" in folder.name else tensors, world)

    export.write_shards = write_shards


def test_an_export_that_differs_from_the_starting_model_is_not_published(toy):
    run = toy(max_steps=1)
    result = run.train(code=2, faults=[lose_a_tensor_of_final])
    assert "1 tensors differ" in result.err and "Done" not in result.out
    assert run.checkpoints() == ["1"] and not (run.path / "final").exists()


def remove_folder(path, _engines):
    shutil.rmtree(path)


def test_a_starting_model_that_is_gone_is_named_where_final_needs_it(toy, tmp_path):
    model = save_model(tmp_path / "model", make_family("qwen3_5"))
    moved = shutil.copytree(model, tmp_path / "moved")
    run = toy(model=model, max_steps=1)
    assert (
        "which is gone" in run.train(code=2, faults=[partial(faults.before_step, 1, partial(remove_folder, model))]).err
    )
    run.train("--resume", "--model", moved)
    assert stored_shapes(run.path / "final") == stored_shapes(moved)


def test_a_local_models_own_code_and_sentencepiece_file_are_copied(toy, tmp_path):
    model, names = save_model(tmp_path / "model"), ["modeling_own.py", "configuration_own.py", "tokenizer.model"]
    for name in [*names, "notes.py"]:
        (tmp_path / "model" / name).write_text(name)
    run = toy(model=model, max_steps=1)
    run.train()
    assert [(run.path / "final" / name).read_text() for name in names] == names
    assert not (run.path / "final" / "notes.py").exists()
