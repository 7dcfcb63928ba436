"""LoRA, dynamic sampling, compilation and memory."""

import shutil
from functools import partial

import pandas
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.memory import estimate, target
from grpo.training import models
from tests.support import faults
from tests.support.launch import TOY_REWARDS, assert_identical, grpo, smoke
from tests.support.tiny import make_lm, plain_advantages, save_model, write_rows

pytestmark = pytest.mark.launches


def adapter(run, name):
    return load_file(run.path / name / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("stage", "precision", "warm_start_steps"),
    [smoke(1, "fp32", 0), (1, "bf16", 2), (2, "fp16", 0), (3, "fp16", 2), (3, "fp32", 0)],
)
def test_lora_trains_resumes_exactly_and_exports(toy, tiny_model, stage, precision, warm_start_steps):
    settings = {"precision": precision, "warm_start_steps": warm_start_steps, "gradient_checkpointing": stage == 3}
    run = toy(lora_rank=2, lora_alpha=4, save_steps=1, learning_rate=1e-2, warm_start_learning_rate=1e-2, **settings)
    run.train(stage=stage, ranks=2)
    log, weights = run.log(), adapter(run, "checkpoint-3")
    assert log[0]["kl"] == 0 < log[1]["kl"] and all(line["applied"] for line in log)
    assert all(".lora_" in name for name in weights | run.tensors(3, ["optimizer"]))
    assert not list((run.path / "checkpoint-3").glob("model*"))
    run.train("--resume", run.path / "checkpoint-1", stage=stage, ranks=2)
    assert run.log() == log
    assert_identical(adapter(run, "checkpoint-3"), weights)

    base, token_ids = AutoModelForCausalLM.from_pretrained(tiny_model), torch.tensor([[5, 6, 7]])
    before = base(token_ids).logits
    adapted = PeftModel.from_pretrained(base, run.path / "adapter")(token_ids).logits
    merged = AutoModelForCausalLM.from_pretrained(run.path / "final", dtype=torch.float32)(token_ids).logits
    assert (merged - adapted).norm() < (1e-4 if precision == "fp32" else 0.1) * (adapted - before).norm()


@pytest.mark.parametrize("family", ["llama", "learned positions"])
def test_lora_in_an_upcast_block_and_generating_from_an_adapter(toy, tmp_path, family):
    model = save_model(tmp_path / "model", faults.overflowing_lm(family))
    run = toy(model=model, lora_rank=2, precision="fp16")
    assert "overflowed fp16" in run.train(stage=3, ranks=2).out
    assert run.column("applied") == [True] * 3 and not run.log("set_aside")
    command = ["generate", "--prompt", "sing", "--model"]
    assert len({grpo(tmp_path, *command, run.path / name).out for name in ("final", "adapter", "checkpoint-3")}) == 1
    assert "cannot change its adapters" in run.refusal("--resume", "--lora_rank", 4)


def test_dynamic_sampling_replaces_flat_groups_and_resumes_exactly(toy):
    settings = {"rewards": [f"{TOY_REWARDS}:flat_on_even_rows"], "prompts_per_step": 2, "max_steps": 6, "save_steps": 1}
    plain, run = toy("plain", **settings), toy("dynamic", dynamic_sampling_rounds=2, **settings)
    plain.train(), run.train(ranks=2)
    log, tensors = run.log(), {name: own.clone() for name, own in run.tensors(6).items()}
    assert sum(run.column("flat_groups")) < sum(plain.column("flat_groups"))
    assert 0 < max(run.column("replaced_groups")) <= 4 and not any(plain.column("replaced_groups"))
    run.train("--resume", run.path / "checkpoint-2", ranks=2)
    assert run.log() == log
    assert_identical(run.tensors(6), tensors)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_torch_compile_draws_the_same_samples(toy, tmp_path):
    lm = make_lm(num_hidden_layers=1)
    lm.lm_head.weight.data[:3] = 0  # few rows stop early, so few shapes are compiled
    settings = {"model": save_model(tmp_path / "model", lm), "max_steps": 1, "max_completion_length": 4}
    eager, compiled = toy("eager", **settings), toy("compiled", torch_compile=True, **settings)
    eager.train(), compiled.start().wait(timeout=400)
    assert compiled.log("samples") == eager.log("samples")


def free_memory(size):
    target.free_bytes = lambda device: size


def little_spare_memory():
    estimate.CPU_LIBRARY_BYTES = 0
    free_memory(14e6)


def test_the_automatic_budget_follows_free_memory_and_is_kept_on_resume(toy):
    run = toy(micro_batch_tokens="auto", max_steps=1)
    assert "micro-batches of 2048 tokens" in grpo(run.folder, "check", *run.arguments()).out
    assert "micro-batches of 512 tokens" in run.train(faults=[little_spare_memory]).out
    assert "micro-batches of 512 tokens" in run.train("--resume", "--max_steps", 2).out


def killed_at_loading():
    faults.signal_at_call(models, "load_weights", 1)


def test_training_warns_before_it_loads_a_model_that_will_not_fit(toy):
    assert "will not fit" in toy("short").train(code=-9, faults=[partial(free_memory, 1e6), killed_at_loading]).read(
        "*"
    )
    assert "will not fit" not in toy("ample").train(code=-9, faults=[killed_at_loading]).read("*")


@pytest.mark.smoke
def test_check_trains_nothing_and_advises_when_memory_is_short(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:letters"], max_prompt_length=7)
    output = grpo(run.folder, "check", *run.arguments(), "--ranks", 2, faults=[partial(free_memory, 1e6)]).out
    for expected in [
        "2 rank(s)",
        "Rows not used: 2 over max_prompt_length",
        "100%: ",
        "letters: 0.5",
        "will not fit",
        "No settings make it fit",
    ]:
        assert expected in output
    assert not run.path.exists()


@pytest.mark.launches
@pytest.mark.parametrize("told_apart_by", ["source", "functions"])
def test_a_task_with_large_rewards_does_not_drown_out_another(toy, tmp_path, told_apart_by):
    rows = [{"prompt": f"say {n}", "n": n} for n in range(6)]
    if told_apart_by == "source":
        data = [{"path": str(write_rows(tmp_path / f"{half}.jsonl", rows[half::2]))} for half in (0, 1)]
        rewards = [f"{TOY_REWARDS}:large_on_odd_rows"]
    else:
        data = write_rows(tmp_path / "rows.jsonl", rows)
        rewards = [f"{TOY_REWARDS}:scatter", f"{TOY_REWARDS}:only_on_odd_rows"]
    run = toy(data=data, rewards=rewards, prompts_per_step=6, max_steps=1)
    run.train(ranks=2)
    groups = [group for _, group in pandas.read_parquet(run.path / "rollouts").groupby("group")]
    for is_large in (False, True):
        task = [group for group in groups if (group.reward.max() > 1) == is_large]
        expected = plain_advantages([list(group.reward) for group in task])
        assert len(task) == 3
        assert [list(group.advantage) for group in task] == [pytest.approx(own, abs=1e-4) for own in expected]
