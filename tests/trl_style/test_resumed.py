"""A `GRPOTrainer` that is resumed, perhaps in another place, acts as an unbroken one."""

import shutil
from functools import partial

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback, TrainerCallback

import grpo
from tests.checkpoint.test_damage import flip_a_byte
from tests.support import faults
from tests.support.launch import assert_identical
from tests.support.tiny import make_lm
from tests.support.toy_rewards import distance_from_step_2
from tests.trl_style.test_honoured import IDS, LORA, in_ranks, make_trainer, weights_of

BY_DISTANCE = {
    "metrics": [distance_from_step_2], "metric_for_best_model": "distance_from_step_2", "greater_is_better": False,
    "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True, "max_steps": 9,
}  # fmt: skip


def move_and_resume(name, folder, with_peft):
    def trainer_in(place, seed=0, **settings):
        options = {"processing_class": AutoTokenizer.from_pretrained(name)}
        options["peft_config"] = LoraConfig(**LORA) if with_peft else None
        settings |= {"beta": 0.1, "lr_scheduler_type": "constant"}
        return make_trainer(make_lm("qwen2", seed=seed), folder / place, options=options, **settings)

    unbroken = trainer_in("unbroken", max_steps=3)
    unbroken.train()
    trainer_in("old", max_steps=1).train()
    (folder / "old").rename(folder / "moved")
    trainer_in("old", seed=1, max_steps=1).train()  # another model now lies at the recorded path
    trainer_in("other", max_steps=2).train(resume_from_checkpoint=folder / "moved/run/checkpoint-1")
    trainer_in("third", max_steps=2).train(resume_from_checkpoint=folder / "moved/run")
    trainer_in("moved", max_steps=2).train(resume_from_checkpoint="auto")
    shutil.rmtree(folder / "moved")
    resumed = trainer_in("other", max_steps=3)
    resumed.train(resume_from_checkpoint=True)
    assert_identical(weights_of(resumed.model), weights_of(unbroken.model))
    final = AutoModelForCausalLM.from_pretrained(folder / "other/run/final")
    torch.testing.assert_close(final(IDS).logits, unbroken.model(IDS).logits, atol=1e-4, rtol=0)
    flip_a_byte(folder / "third/run/start_model/model.safetensors")
    with pytest.raises(grpo.GrpoError, match="start_model"):
        trainer_in("third", max_steps=3).train(resume_from_checkpoint=True)


@pytest.mark.launches
@pytest.mark.parametrize("with_peft", [False, True])
def test_a_moved_run_resumes_from_its_own_starting_model(tiny_model, tmp_path, with_peft):
    in_ranks(move_and_resume, tiny_model, tmp_path, with_peft)


class RecordBest(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.best = (state.best_metric, state.best_global_step, state.best_model_checkpoint)


def stop_early(name, folder, resume):
    record = RecordBest()
    trainer = make_trainer(name, folder, options={"callbacks": [EarlyStoppingCallback(3), record]}, **BY_DISTANCE)
    assert trainer.train(resume_from_checkpoint=resume).global_step == 5
    best = folder / "run" / "checkpoint-2"
    assert record.best == (0, 2, str(best))
    assert_identical(weights_of(trainer.model), AutoModelForCausalLM.from_pretrained(best).state_dict())


@pytest.mark.launches
def test_early_stopping_counts_on_after_a_resume(tiny_model, tmp_path):
    kill = partial(faults.before_step, 4, faults.kill_at_once)
    in_ranks(stop_early, tiny_model, tmp_path, False, code=-9, faults=[kill])
    for _ in range(2):  # a run that has stopped early stays so
        in_ranks(stop_early, tiny_model, tmp_path, True)
