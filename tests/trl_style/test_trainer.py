import dataclasses
import json
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.files import read_log
from tests.support import faults
from tests.support.launch import Ranks, assert_identical, smoke
from tests.support.tiny import save_model, toy_rows
from tests.support.toy_rewards import scatter

SMALL = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6, "learning_rate": 1e-2}


def run_script(*arguments):
    sys.argv = ["script.py", *map(str, arguments)]
    runpy.run_path(str(Path(__file__).with_name("script.py")), run_name="__main__")


@pytest.mark.launches
def test_a_trl_script_runs_in_fp16_on_zero_3_with_a_model_that_overflows(tmp_path):
    model = save_model(tmp_path / "model", faults.overflowing_lm())
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    ds_config = {"fp16": {"enabled": "auto"}, "zero_optimization": zero, "scheduler": scheduler}
    (tmp_path / "ds_config.json").write_text(json.dumps(ds_config | {"train_batch_size": "auto"}))
    output = Ranks(partial(run_script, model, tmp_path), tmp_path, size=2).wait().out
    assert "fp16, ZeRO stage 3" in output and "prompts_per_step is 2" in output and "now in fp32" in output
    lines = list(read_log(tmp_path / "outputs" / "metrics.jsonl"))
    assert [(line["epoch"], line["learning_rate"]) for line in lines] == [(0.5, 0), (1, 5e-4), (1.5, 0), (2, 5e-4)]
    assert all(line["applied"] for line in lines)
    first, second, other_rank = (
        json.loads((tmp_path / f"epoch-{epoch}-rank-{rank}.json").read_text())
        for epoch, rank in [(0, 0), (1, 0), (1, 1)]
    )
    assert second == other_rank and first["logits"] != second["logits"]
    assert (second["step"], second["attention"], second["held"]) == (4, "sdpa", 0)
    for folder in ("saved", "outputs/checkpoint-4"):
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / folder)(torch.tensor(second["ids"])).logits
        torch.testing.assert_close(logits, torch.tensor(second["logits"]))


def use_the_trainer(name, folder, kind):
    model, options = name, {}
    if kind != "name":
        model = AutoModelForCausalLM.from_pretrained(name)
        options = {"processing_class": AutoTokenizer.from_pretrained(name)}
    if kind == "peft model":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    elif kind == "peft config":
        options["peft_config"] = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.05)
    args = grpo.GRPOConfig(str(folder / "run"), max_steps=2, bf16=False, beta=0.1, eval_strategy="epoch", **SMALL)
    args.lora_rank = 2 if kind == "lora_rank" else 0
    trainer = grpo.GRPOTrainer(model, scatter, args, toy_rows(), toy_rows(3), **options)
    ids = torch.tensor([[5, 6, 7]])
    before, start = trainer.evaluate(), trainer.model.eval()(ids).logits
    result = trainer.train()
    evaluations = list(read_log(folder / "run" / "eval.jsonl"))
    assert [before["eval_reward"], trainer.evaluate()["eval_rewards/scatter"]] == [
        line["reward"] for line in evaluations
    ]
    assert result.global_step == 2 and [line["kl"] > 0 for line in trainer.state.log_history] == [False, True]
    trained = AutoModelForCausalLM.from_pretrained(folder / "run" / "final")(ids).logits
    torch.testing.assert_close(trainer.model(ids).logits, trained, atol=1e-4, rtol=0)
    assert (trained - start).abs().max() > 0.01
    trainer.save_model(folder / "saved")
    if "peft" in kind:
        saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), folder / "saved")
        torch.testing.assert_close(saved(ids).logits, trained, atol=1e-4, rtol=0)


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["name", "object", "lora_rank", "peft model", smoke("peft config")])
def test_each_kind_of_model_is_trained_evaluated_and_saved(tiny_model, tmp_path, kind):
    Ranks(partial(use_the_trainer, tiny_model, tmp_path, kind), tmp_path).wait()


def train_twice(name, folder, resume):
    model = AutoModelForCausalLM.from_pretrained(name)
    args = grpo.GRPOConfig(str(folder), max_steps=2, save_steps=1, bf16=False, **SMALL)
    trainer = grpo.GRPOTrainer(model, scatter, args, toy_rows())
    if not resume:
        trainer.train()
    trainer.train(resume_from_checkpoint=resume)
    torch.save(model.state_dict(), folder.with_suffix(".pt"))


@pytest.mark.launches
def test_a_later_call_that_is_killed_resumes_exactly(tiny_model, tmp_path):
    Ranks(partial(train_twice, tiny_model, tmp_path / "unbroken", False), tmp_path).wait()
    kill = partial(faults.before_step, 4, faults.kill_at_once)
    Ranks(partial(train_twice, tiny_model, tmp_path / "broken", False), tmp_path, faults=[kill]).wait(-9)
    Ranks(partial(train_twice, tiny_model, tmp_path / "broken", True), tmp_path).wait()
    assert_identical(torch.load(tmp_path / "broken.pt"), torch.load(tmp_path / "unbroken.pt"))


def interrupt_and_save(name, folder):
    def failing(completion_ids, step):
        return scatter(completion_ids) if step < 2 else 1 / 0

    model = AutoModelForCausalLM.from_pretrained(name)
    args = grpo.GRPOConfig(str(folder), max_steps=2, bf16=True, **SMALL | {"learning_rate": 1e-5})
    with pytest.raises(grpo.GrpoError, match="at step 2"):
        grpo.GRPOTrainer(model, failing, args, toy_rows()).train()
    assert_identical(model.state_dict(), AutoModelForCausalLM.from_pretrained(folder / "checkpoint-1").state_dict())
    start = (folder / "start_model" / "model.safetensors").read_bytes()
    with pytest.raises(grpo.GrpoError, match="holds a run"):
        grpo.GRPOTrainer(model, scatter, args, toy_rows()).train()
    assert (folder / "start_model" / "model.safetensors").read_bytes() == start


@pytest.mark.launches
def test_after_a_failure_the_object_holds_the_saved_master_weights(tiny_model, tmp_path):
    Ranks(partial(interrupt_and_save, tiny_model, tmp_path / "run"), tmp_path).wait()


def trl_defaults(*classes):
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    return {f.name: f.default_factory() if f.default is dataclasses.MISSING else f.default for f in fields}


def test_every_key_of_trl_is_taken_at_its_default():
    grpo.GRPOConfig(**trl_defaults(trl.GRPOConfig))
    grpo.Config(**trl_defaults(trl.ModelConfig, trl.ScriptArguments) | {"model_name_or_path": "m", "dataset_name": "d"})


def test_the_defaults_are_trls():
    ours, theirs = grpo.GRPOConfig(), trl_defaults(trl.GRPOConfig)
    shared = {key for key in theirs.keys() & grpo.Config.model_fields.keys() if theirs[key] not in (None, -1, "none")}
    assert {key: getattr(ours, key) for key in shared} == {key: theirs[key] for key in shared}
    assert DEFAULTS.keys() - shared == {"output_dir", "gradient_checkpointing", "router_aux_loss_coef"}


def test_what_the_trainer_cannot_take_is_named(tiny_model):
    with pytest.raises(grpo.GrpoError, match="(?s)repetition_penalty.*Did you mean 'learning_rate'"):
        grpo.GRPOConfig(repetition_penalty=2, lerning_rate=1)
    with pytest.raises(grpo.GrpoError, match="does not take rollout_func"):
        grpo.GRPOTrainer(tiny_model, scatter, rollout_func=print, optimizers=(None, None))
