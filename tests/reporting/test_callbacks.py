import json
import os
from dataclasses import replace
from functools import partial

import pytest
from transformers import AutoModelForCausalLM

import grpo
from grpo.checkpoint.format import seal
from grpo.reporting.callback import load_callback
from grpo.sampling.builtin.sampler import BuiltinSampler
from tests.support.launch import TOY_CALLBACKS, TOY_REWARDS, Ranks, assert_identical
from tests.support.toy_rewards import scatter


def named(*names):
    return [f"{TOY_CALLBACKS}:{name}" for name in names]


def narration(ranks):
    return [line.removeprefix("rank 0 ") for line in ranks.read("*.out").splitlines() if line.startswith("rank ")]


@pytest.mark.launches
def test_hooks_run_in_order_on_rank_0_and_all_ranks_obey_a_save_and_a_stop(toy):
    settings = {"max_steps": 5, "warm_start_steps": 1, "eval_fraction": 0.3}
    unbroken, run = toy("unbroken", **settings), toy("stopped", **settings)
    ranks = run.train("--callbacks", *named("Narrate", "save_at_1_and_stop_at_3"), stage=3, ranks=2)
    first, second, third = run.column("reward")
    assert narration(ranks) == [
        "start 0 5", "warm 1", "evaluate 0", f"step 1 {first}", "save checkpoint-1", f"step 2 {second}", "evaluate 2",
        f"step 3 {third}", "save checkpoint-3", "end final",
    ]  # fmt: skip
    final = dict(AutoModelForCausalLM.from_pretrained(run.path / "final").named_parameters())
    assert_identical(final, run.tensors(3, ["model"]))

    assert narration(run.train("--resume", stage=3, ranks=2))[0] == "start 3 5"
    unbroken.train(stage=3, ranks=2)
    assert_identical(run.tensors(5), unbroken.tensors(5))
    assert (run.log(), run.log("eval")) == (unbroken.log(), unbroken.log("eval"))


@pytest.mark.launches
def test_a_stop_inside_the_warm_start_leaves_a_final_model_and_resumes(toy):
    run = toy(warm_start_steps=3)
    run.train("--callbacks", *named("StopInWarmStart"), ranks=2)
    assert run.checkpoints() == ["warm-1"] and (run.path / "final").is_dir() and not run.log()
    run.train("--resume", "--callbacks", "null")
    assert run.column("step", "warm_start") == run.column("step") == [1, 2, 3]


@pytest.mark.launches
def test_a_callback_that_raises_saves_and_stops_all_ranks(toy):
    run = toy(callbacks=named("RaiseAtStep2", "Narrate"))
    ranks = run.train(code=2, stage=3, ranks=2)
    assert "RaiseAtStep2 raised in on_step_end" in ranks.err and "ConnectionError: the dashboard is away" in ranks.err
    assert "dispatch.py" not in ranks.err and narration(ranks)[-2:] == ["save checkpoint-2", "end None"]
    assert run.column("step") == [1, 2] and (run.path / "report.html").exists()


@pytest.mark.smoke
@pytest.mark.launches
def test_a_failing_on_save_does_not_hide_why_the_run_stops(toy):
    ranks = toy(callbacks=named("RaiseAtStep2", "RaiseOnSave")).train(code=2)
    assert "the dashboard is away" in ranks.err and "the upload failed" not in ranks.err
    assert "the upload failed" in ranks.out and "Go on with: --resume" in ranks.out


@pytest.mark.launches
def test_a_signal_ends_a_callback_that_hangs(toy):
    run = toy(callbacks=named("HangAtStep2"))
    run.train(code=143, ranks=2)
    assert run.checkpoints() == ["2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--callbacks", *named("Narate")], "Did you mean 'Narrate'"),
        (["--callbacks", *named("SaveAndStop")], "If it needs arguments"),
        (["--callbacks", f"{TOY_REWARDS}:scatter"], "must be a subclass of grpo.Callback"),
        (["--callbacks", "Narrate"], "file.py:Class"),
        (["--early_stopping_patience", 1], "needs held-out rows"),
    ],
)
def test_what_is_refused(toy, flags, message):
    assert message in toy().refusal(*flags)


@pytest.mark.launches
def test_early_stopping_counts_across_a_resume(toy):
    """The held-out reward is best at step 2."""
    run = toy(rewards=[f"{TOY_REWARDS}:falls_after_step_2"], eval_fraction=0.3, eval_steps=1, max_steps=20)
    run.settings["early_stopping_patience"] = 3
    assert "Stopping early" not in run.train("--max_steps", 4, ranks=2).out
    output = run.train("--resume", ranks=2).out
    assert "Stopping early: 3 evaluation(s) have not beaten the held-out reward of step 2" in output
    assert run.checkpoints() == ["1", "2", "4", "5"] and "Done" in output
    assert "Stopping early" in run.train("--resume").out and run.column("step")[-1] == 5
    run.train("--resume", "--early_stopping_patience", 4)
    assert run.column("step")[-1] == 6


@pytest.mark.launches
def test_the_best_is_read_from_an_older_runs_log_and_forgotten_with_other_rewards(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:falls_after_step_2"], eval_fraction=0.3, eval_steps=1)
    run.train()
    path = run.path / "checkpoint-3" / "state.json"
    state = json.loads(path.read_text())
    del state["progress"]["held_out_rewards"]
    path.write_text(json.dumps(state | {"format_version": 1}))
    (path.parent / "checksums.json").unlink()
    seal(path.parent)
    assert "reward of step 2" in run.train("--resume", "--max_steps", 9, "--early_stopping_patience", 2).out
    assert run.column("step")[-1] == 4
    assert "reward of step 5" in run.train("--resume", "--max_steps", 9, "--rewards", f"{TOY_REWARDS}:constant").out


def test_a_callback_takes_args_as_any_other_spec():
    callback = load_callback({"name": named("SaveAndStop")[0], "args": {"save_at": 4, "stop_at": 9}})
    assert (callback.save_at, callback.stop_at) == (4, 9)
    with pytest.raises(grpo.GrpoError, match="an instance of one without `args`"):
        load_callback({"name": callback, "args": {"save_at": 5}})


@pytest.mark.launches
def test_a_steps_line_shows_each_reward(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:scatter", f"{TOY_REWARDS}:constant"], max_steps=1)
    output = run.train().out
    assert f"(scatter {run.column('rewards/scatter')[0]:.4g}, constant 0.35)" in output


def sample_at_another_temperature():
    generate = BuiltinSampler.generate
    BuiltinSampler.generate = lambda self, requests, params: generate(self, requests, replace(params, temperature=0.9))


@pytest.mark.launches
def test_sampler_gap_is_rounding_and_warns_once_of_a_sampler_that_differs(toy):
    sound, broken = (toy(name, num_iterations=2, learning_rate=1e-2, top_k=9) for name in ("sound", "broken"))
    assert "Warning" not in sound.train(stage=3, ranks=2).out
    assert max(sound.column("sampler_gap")) < 1e-5 and sound.column("policy_lag") == [0, 0, 0]
    assert broken.train(faults=[sample_at_another_temperature]).out.count("Warning: sampler_gap is") == 1
    assert min(broken.column("sampler_gap")) > 0.01


def train_twice_without_a_launcher(folder, model, data):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    port = os.environ["MASTER_PORT"]

    class StopOnce(grpo.Callback):
        def on_step_end(self, result):
            if result.step == 1:
                self.request_stop()

    settings = {"rewards": scatter, "max_steps": 3, "max_completion_length": 4, "callbacks": StopOnce()}
    config = grpo.Config(model=model, data=data, output_dir=folder, **settings)
    for resume, newest in ((False, "checkpoint-1"), (True, "checkpoint-3")):
        assert grpo.train(config, resume=resume) == folder / "final" and (folder / newest).is_dir()
        assert not os.environ.keys() & {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"}
        assert os.environ["MASTER_PORT"] == port


@pytest.mark.launches
def test_the_python_api_takes_a_callback_and_leaves_the_environment_as_it_was(tmp_path, tiny_model, toy_data):
    Ranks(partial(train_twice_without_a_launcher, tmp_path / "run", tiny_model, toy_data), tmp_path).wait(code=0)
