"""Each family does the whole job, on the fast paths. The table in docs/models.md is written from this test."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

import grpo
from grpo.fast_paths.choose import FALLBACKS
from grpo.model.pretrained import stored_shapes, stored_tensors
from tests.support.families import MATRIX, auto_class, make_family
from tests.support.launch import TOY_CALLBACKS, Ranks, assert_identical, smoke
from tests.support.tiny import PACKS_LFM2, plain_logprobs, save_model, toy_rows
from tests.support.toy_rewards import scatter

ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
BETA_1, PROMPT, TOKEN_IDS = 0.9, "say ab3", torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12, 13]])
SETTINGS = {
    "max_steps": 2, "save_steps": 1, "prompts_per_step": 4, "learning_rate": 1e-2, "max_grad_norm": 0, "beta": 0.1,
    "weight_decay": 0.1, "loss_type": "dapo", "scale_rewards": "none", "micro_batch_tokens": 64,
    "callbacks": [f"{TOY_CALLBACKS}:RecordEveryStep", f"{TOY_CALLBACKS}:RecordSamplerLogprobs"],
}  # fmt: skip


def do_every_job(full, lora, folder):
    """All of a family's runs, in one launch of two ranks on ZeRO-3."""
    for run in (full, lora):
        grpo.train(grpo.Config(**run.settings), ds=ZERO_3)
        again = run.settings | {"output_dir": str(run.folder / "resumed")}
        grpo.train(grpo.Config(**again), ds=ZERO_3, resume=run.path / "checkpoint-1")
    models = [full.path / "final", full.path / "checkpoint-2", lora.path / "final", lora.path / "adapter"]
    records = [grpo.generate(model, PROMPT, max_completion_length=12, temperature=0) for model in models]

    config = grpo.GRPOConfig(
        output_dir=str(folder / "trainer"), max_steps=1, per_device_train_batch_size=4, num_generations=4,
        max_completion_length=6, learning_rate=1e-2, bf16=False,
    )  # fmt: skip
    trainer = grpo.GRPOTrainer(full.settings["model"], scatter, config, toy_rows())
    trainer.train()
    trainer.save_model(folder / "saved")
    if os.environ["RANK"] == "0":
        (folder / "generated.json").write_text(json.dumps([record["completion_ids"] for [record] in records]))


def assert_gradient_is_plain_pytorchs(run, lm):
    """After one step, AdamW's first moment is the gradient times 1 - beta1. The KL has no gradient there."""
    loss, tokens = 0, 0
    for group in run.groups(1):
        mean = sum(reward for _, _, reward in group) / len(group)
        for prompt, completion, reward in group:
            loss, tokens = (
                loss - (reward - mean) * plain_logprobs(lm, prompt, completion).sum(),
                tokens + len(completion),
            )
    (loss / tokens).backward()
    expected = {name: weight.grad for name, weight in lm.named_parameters() if weight.grad is not None}
    moments = run.tensors(1, ["optimizer"])
    gradient = {name.removesuffix(".exp_avg"): moments[name] / (1 - BETA_1) for name in moments if name.endswith("avg")}
    assert not [name for name in gradient.keys() - expected.keys() if gradient.pop(name).any()], "text never reaches it"
    largest = max(float(values.abs().max()) for values in expected.values() if values.numel())
    torch.testing.assert_close(gradient, expected, atol=1e-4 * largest, rtol=1e-3)


def assert_sampler_is_the_stock_model(run, lm):
    for prompt, completion, logprobs in json.loads((run.path / "logprobs-1.json").read_text()):
        torch.testing.assert_close(torch.tensor(logprobs), plain_logprobs(lm, prompt, completion), atol=1e-4, rtol=0)


def assert_resumed_exactly(run):
    for path in (run.path / "checkpoint-2").glob("*.safetensors"):
        assert_identical(load_file(path), load_file(run.folder / "resumed" / "checkpoint-2" / path.name))
    assert run.column("kl")[0] == 0 < run.column("kl")[1]


def load_whole(folder, start, model_type):
    """Load an exported model. It has the starting model's class, tensors and towers, and other weights for text."""
    assert stored_shapes(folder) == stored_shapes(start)
    lm, report = auto_class(model_type).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and lm.config.architectures == [type(make_family(model_type)).__name__]
    before, after = dict(stored_tensors(start)), dict(stored_tensors(folder))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and not [name for name in changed if "vis" in name or "multi_modal" in name]
    return lm, changed


def greedy(lm, prompt_ids):
    ids = list(prompt_ids)
    for _ in range(12):
        ids.append(int(lm(torch.tensor([ids])).logits[0, -1].argmax()))
        if ids[-1] in (0, 2):
            break
    return ids[len(prompt_ids) :]


@pytest.mark.launches
@pytest.mark.parametrize("model_type", [smoke(name) if name == "qwen3_5_moe" else name for name in MATRIX])
def test_a_family_does_the_whole_job(toy, tmp_path, capsys, model_type):
    if model_type == "lfm2" and not PACKS_LFM2:
        pytest.skip("it takes the padded path in this version of transformers")
    start = Path(save_model(tmp_path / "model", make_family(model_type)))
    full = toy("full", model=str(start), **SETTINGS)
    lora = toy("lora", model=str(start), lora_rank=2, gradient_checkpointing=True, **SETTINGS)
    full.check()
    assert "Estimated peak memory" in capsys.readouterr().out

    output = Ranks(partial(do_every_job, full, lora, tmp_path), tmp_path, size=2).wait(timeout=300).read("*")
    assert not [fallback for fallback in FALLBACKS.values() if fallback in output]
    assert_gradient_is_plain_pytorchs(full, make_family(model_type))
    with torch.no_grad():
        for run in (full, lora):
            assert_sampler_is_the_stock_model(run, make_family(model_type))
            assert_resumed_exactly(run)
        trained, _ = load_whole(full.path / "final", start, model_type)
        merged, changed = load_whole(lora.path / "final", start, model_type)
        experts = [name for name in stored_shapes(start) if ".experts." in name or "put_linear" in name]
        experts = [name for name in experts if "bias" not in name and "shared" not in name]
        assert bool(experts) == ("experts" in MATRIX[model_type].traits)
        assert len(changed.intersection(experts)) >= len(experts) * 3 / 4, "LoRA reaches the experts"
        adapted = PeftModel.from_pretrained(make_family(model_type), lora.path / "adapter")
        torch.testing.assert_close(adapted(TOKEN_IDS).logits, merged(TOKEN_IDS).logits, atol=1e-4, rtol=1e-4)
        expected = [
            greedy(lm, AutoTokenizer.from_pretrained(start).encode(PROMPT))
            for lm in (trained, merged)
            for _ in range(2)
        ]
        assert json.loads((tmp_path / "generated.json").read_text()) == expected
        saved, final = (load_whole(tmp_path / name, start, model_type)[0] for name in ("saved", "trainer/final"))
        assert_identical(saved.state_dict(), final.state_dict())
