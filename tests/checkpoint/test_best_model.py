"""The best step by any held-out metric: saved, kept, named and exported."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import grpo
from grpo.checkpoint.best_step import asked_ranking
from grpo.model.loading import open_model
from grpo.types import Ranking
from tests.support.launch import TOY_REWARDS, assert_identical
from tests.support.toy_rewards import distance_from_step_2
from tests.trl_style.test_honoured import in_ranks, make_trainer, weights_of

BY_DISTANCE = {
    "metrics": [f"{TOY_REWARDS}:distance_from_step_2"], "metric_for_best_model": "distance_from_step_2",
    "greater_is_better": False, "eval_fraction": 0.3, "eval_steps": 1, "max_steps": 4, "learning_rate": 1e-2,
}  # fmt: skip


def weights_in(folder):
    return open_model(str(folder)).load().lm.state_dict()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (None, Ranking()),
        ("eval_rewards/exact/mean", Ranking("rewards/exact")),
        ("eval_own_loss", Ranking("own_loss", greater_is_better=False)),
        ("eval_first", Ranking("eval_first")),
        ("eval_loss", None),
    ],
)
def test_a_metric_is_found_in_trls_spelling_too(metric, expected):
    assert asked_ranking(metric, None, ["reward", "rewards/exact", "own_loss", "eval_first", "first"]) == expected


def test_without_held_out_rows_there_is_no_best_step(toy, capsys):
    assert "load_best_model_at_end needs held-out rows" in toy().refusal("--load_best_model_at_end")
    toy().check("--metric_for_best_model", "reward")
    assert "metric_for_best_model has no effect" in capsys.readouterr().out


@pytest.mark.launches
@pytest.mark.parametrize(("settings", "layout"), [({}, {"stage": 3, "ranks": 2}), ({"lora_rank": 2}, {"stage": 2})])
def test_the_best_step_is_saved_kept_named_and_exported_and_the_run_goes_on_from_the_last(toy, settings, layout):
    settings = BY_DISTANCE | settings | {"lr_scheduler_type": "constant"}
    run, plain = toy(**settings, load_best_model_at_end=True, save_total_limit=1), toy("plain", **settings)
    output = run.train(**layout).out
    assert run.checkpoints() == ["2", "4"] and run.column("best_step", "eval") == [0, 1, 2, 2, 2]
    assert "The best step is 2, with a held-out distance_from_step_2 of 0" in output
    assert "2 <small>(distance_from_step_2 0)" in (run.path / "report.html").read_text()
    for name in ["final", *["adapter"] * ("lora_rank" in settings)]:
        torch.testing.assert_close(weights_in(run.path / name), weights_in(run.path / "checkpoint-2"))
    run.train("--resume", "--max_steps", 5, **layout), plain.train("--max_steps", 5, **layout)
    assert_identical(run.tensors(5, ["optimizer"]), plain.tensors(5, ["optimizer"]))
    torch.testing.assert_close(weights_in(plain.path / "final"), weights_in(run.path / "checkpoint-5"))


@pytest.mark.launches
def test_a_resume_ranks_the_earlier_evaluations_by_another_metric_and_step_0_can_win(toy, tiny_model):
    run = toy(**BY_DISTANCE, load_best_model_at_end=True)
    run.train()
    assert "The best step is 0" in run.train("--resume", "--greater_is_better", "true").out
    assert_identical(weights_in(run.path / "final"), weights_in(tiny_model))


@pytest.mark.launches
def test_an_unknown_metric_stops_the_run_unless_it_is_trls_default(toy):
    run = toy(eval_fraction=0.3, metric_for_best_model="greedy_rewards", max_steps=1)
    error = run.train(code=2).err
    assert "Did you mean 'greedy_reward'" in error and run.checkpoints() == ["0"]
    assert "The highest reward decides" in run.train("--resume", "--metric_for_best_model", "eval_loss").out


def train_and_load_the_best(name, folder):
    settings = BY_DISTANCE | {"metrics": [distance_from_step_2], "metric_for_best_model": "eval_distance_from_step_2"}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 8, "num_iterations": 2}
    trainer = make_trainer(name, folder, load_best_model_at_end=True, **settings)
    assert trainer.train().global_step == 8
    state, best = trainer.state, folder / "run" / "checkpoint-2"
    assert (state.best_global_step, state.best_metric, state.best_model_checkpoint) == (4, 0, str(best))
    assert_identical(weights_of(trainer.model), AutoModelForCausalLM.from_pretrained(best).state_dict())
    assert trainer.evaluate()["eval_reward"] == state.log_history[1]["eval_reward"]
    with pytest.raises(grpo.GrpoError, match="holds the best step's weights"):
        trainer.train()


@pytest.mark.launches
def test_grpo_trainer_leaves_the_best_weights_in_the_model(tiny_model, tmp_path):
    in_ranks(train_and_load_the_best, tiny_model, tmp_path)
