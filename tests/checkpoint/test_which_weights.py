"""A run folder means the model that it records, and its best step survives stops, copies and damage."""

import json
import os
import shutil
import signal
from functools import partial

import pytest

from grpo.checkpoint import format as checkpoint_format
from grpo.checkpoint.format import ORIGIN, Damaged, locate, open_checkpoint, rewrite_state, seal
from grpo.evaluation.evaluator import Evaluator
from grpo.files import read_log
from tests.checkpoint.test_best_model import BY_DISTANCE, weights_in
from tests.checkpoint.test_damage import flip_a_byte, truncate
from tests.support import faults
from tests.support.launch import ROOT, TOY_REWARDS, assert_identical
from tests.support.tiny import toy_rows, write_rows

BEST_AT_2 = BY_DISTANCE | {"load_best_model_at_end": True}
FORGOTTEN = "no longer count for the best"


def copy_of(finished, toy, name="toy"):
    run = toy(name, **{key: value for key, value in finished.settings.items() if key != "output_dir"})
    shutil.copytree(finished.path, run.path)
    return run


@pytest.fixture
def run(trained, toy):
    """A finished run of 4 steps. Its best is step 2, and it has the checkpoints 0, 1, 2 and 4."""
    return copy_of(trained(BEST_AT_2), toy)


def touch_last(*paths):
    for offset, path in enumerate(paths):
        os.utime(path, (2**32 + offset,) * 2)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.launches
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("settings", [BEST_AT_2, {"lora_rank": 2}, {"learning_rate": 1e-3}])
def test_final_is_stale_only_once_a_later_step_is_saved(trained, toy, settings, is_recorded):
    run = copy_of(trained(settings), toy)
    final = run.path / "final"
    if not is_recorded:  # as format 3 left it
        (final / ORIGIN).unlink()
        (final / "checksums.json").unlink()
        seal(final)
    touch_last(final, *run.path.glob("checkpoint-*"))
    assert locate(str(run.path)) == str(final)
    flags = ["--resume", "--max_steps", 9, "--save_steps", 1, "--load_best_model_at_end", "false"]
    run.train(*flags, code=-9, faults=[partial(faults.before_step, 6, faults.kill_at_once)])
    touch_last(*run.path.glob("checkpoint-*"), final)
    newest = run.path / "checkpoint-5"
    next(newest.glob("optimizer-*")).unlink()
    assert locate(str(run.path)) == str(newest)
    flip_a_byte(next(newest.glob("*model*.safetensors")))
    with pytest.raises(Damaged, match="Name another checkpoint"):
        locate(str(run.path))


@pytest.mark.launches
def test_final_records_its_step_and_is_moved_aside_by_a_resume_from_before_it(run):
    origin = json.loads((run.path / "final" / ORIGIN).read_text())
    assert origin == {"weights_of": "checkpoint-2", "written_after": "checkpoint-4"}
    shutil.rmtree(run.path / "checkpoint-4")
    run.train("--resume", code=-9, faults=[partial(faults.before_step, 3, faults.kill_at_once)])
    assert locate(str(run.path)) == str(run.path / "checkpoint-2")


@pytest.mark.launches
def test_the_best_step_survives_a_stop_in_its_evaluation(toy):
    run = toy(**BEST_AT_2 | {"max_steps": 2, "save_total_limit": 2})
    run.train(code=143, ranks=2, faults=[partial(faults.signal_at_call, Evaluator, "evaluate", 3, signal.SIGTERM)])
    assert open_checkpoint(run.path / "checkpoint-2").state.evaluated_step == 1
    run.train("--resume", ranks=2)
    assert open_checkpoint(run.path / "checkpoint-2").state.best_step() == 2
    run.train("--resume", "--max_steps", 4)
    assert run.column("step", "eval") == [0, 1, 2, 3, 4] and run.checkpoints() == ["2", "4"]
    assert_identical(weights_in(run.path / "final"), weights_in(run.path / "checkpoint-2"))


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_while_a_state_is_rewritten_leaves_the_checkpoint_whole(tmp_path, monkeypatch, writes):
    path = shutil.copytree(ROOT / "tests/fixtures/format-2/run/checkpoint-2", tmp_path / "checkpoint-2")
    saved, write_text, allowed = open_checkpoint(path), checkpoint_format.write_text, iter(range(writes))
    saved.state.held_out_values = {2: 0.5}

    def crashing(*arguments, **options):
        next(allowed)
        write_text(*arguments, **options)

    monkeypatch.setattr(checkpoint_format, "write_text", crashing)
    try:
        rewrite_state(path, saved.state, saved.record, is_rolling=False)
    except StopIteration:
        assert writes < 3
    state = open_checkpoint(path).state
    assert state.held_out_values == ({2: 0.5} if writes > 1 else {})
    assert (path / "pending.json").exists() == (writes == 0)


@pytest.mark.launches
def test_a_resume_into_another_folder_takes_the_best_step_along(run, toy):
    before, other = contents(run.path), toy("other", **BEST_AT_2 | {"max_steps": 6, "save_total_limit": 1})
    flags = ["--resume", run.path / "checkpoint-4", "--output_dir", other.path]
    other.train(*flags, code=-9, faults=[partial(faults.before_step, 5, faults.kill_at_once)])
    assert contents(run.path) == before
    best = weights_in(run.path / "checkpoint-2")
    shutil.move(run.path, run.folder / "gone")
    assert "Resuming " + str(other.path / "checkpoint-4") in other.train("--resume").out
    assert other.checkpoints() == ["2", "6"]
    assert_identical(weights_in(other.path / "final"), best)


@pytest.mark.launches
def test_only_a_change_of_what_is_measured_forgets_the_scores(run, capsys):
    changes = {
        "max_completion_length": 9, "temperature": 0.5, "top_k": 3, "system_prompt": "Sing.", "stop_strings": "a",
        "num_generations_eval": 2,
    }  # fmt: skip
    for key, value in changes.items():
        run.check("--resume", f"--{key}", value, "--ignore_data_skip")
        assert f"Since {key} changed, the held-out scores up to step 4 {FORGOTTEN}" in capsys.readouterr().out
    run.check("--resume", "--max_steps", 9, "--learning_rate", 0.1, "--max_prompt_length", "auto", "--beta", 0)
    assert FORGOTTEN not in capsys.readouterr().out


@pytest.mark.launches
def test_settings_that_are_only_stored_in_another_form_or_place_forget_nothing(toy, tmp_path, tiny_model, capsys):
    shutil.copy(f"{tiny_model}/chat_template.jinja", tmp_path / "own.jinja")
    held_out = write_rows(tmp_path / "held.jsonl", toy_rows(11)[9:])
    run = toy(max_steps=1, eval_data=held_out, chat_template=str(tmp_path / "own.jinja"), max_prompt_length="auto")
    run.settings |= {"chat_template_kwargs": {"sizes": [1, 2.5]}, "stop_strings": ["</a>"], "system_prompt": "none"}
    run.train()
    run.check("--resume")
    assert "Changed" not in capsys.readouterr().out
    run.check("--resume", "--eval_data", shutil.move(held_out, tmp_path / "moved.jsonl"))
    assert FORGOTTEN not in capsys.readouterr().out


@pytest.mark.launches
@pytest.mark.parametrize("ranked_by", ["own", "reward"])
def test_scores_of_an_edited_metric_function_never_compete(toy, tmp_path, ranked_by):
    metric = tmp_path / "metric.py"
    metric.write_text("def own(completions): return [100] * len(completions)")
    run = toy(metrics=[f"{metric}:own"], metric_for_best_model=ranked_by, eval_fraction=0.3, eval_steps=1, max_steps=1)
    run.train()
    metric.write_text("def own(completions, step): return [step] * len(completions)")
    assert (FORGOTTEN in run.train("--resume", "--max_steps", 2).out) == (ranked_by == "own")
    added = ["--metrics", f"{metric}:own", f"{TOY_REWARDS}:constant"]
    run.train("--resume", "--max_steps", 3, "--metric_for_best_model", "own", *added)
    assert open_checkpoint(run.path / "checkpoint-3").state.held_out_values == {2: 2, 3: 3}


@pytest.mark.launches
def test_a_damaged_best_checkpoint_matters_only_by_its_weights_and_is_refused_before_training(run):
    best = weights_in(run.path / "checkpoint-2")
    truncate(next(run.path.glob("checkpoint-2/optimizer-*")))
    run.train("--resume", "--max_steps", 5)
    assert_identical(weights_in(run.path / "final"), best)
    flip_a_byte(next(run.path.glob("checkpoint-2/model-*")))
    message = run.refusal("--resume", "--max_steps", 6)
    assert "checkpoint-2 is damaged: model-00001" in message and "move the folder away" in message
    shutil.move(run.path / "checkpoint-2", run.folder)
    assert "weights of checkpoint-1" in run.train("--resume", "--max_steps", 5).out


@pytest.mark.launches
def test_a_damaged_parquet_page_is_named_and_the_way_on_works(run):
    [path] = (run.path / "rollouts").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:40] + bytes(200) + content[240:])
    error = run.train("--resume", "--max_steps", 5, code=2).err
    assert f"{path} is damaged" in error and "disk space" not in error
    path.unlink()
    assert "rollouts has lost step 1-4." in run.train("--resume", "--max_steps", 5).out


@pytest.mark.launches
def test_a_gap_in_a_log_is_named_and_refused_only_if_the_best_step_depends_on_it(run, capsys):
    run.check("--resume")
    assert "has lost" not in capsys.readouterr().out
    lines = list(read_log(run.path / "metrics.jsonl"))
    write_rows(run.path / "metrics.jsonl", [lines[1]])
    (run.path / "eval.jsonl").unlink()
    message = run.refusal("--resume", "--metric_for_best_model", "greedy_reward")
    assert "eval.jsonl lacks step 0-4" in message and "metric_for_best_model to distance_from_step_2" in message
    output = run.train("--resume", "--max_steps", 5, "--greater_is_better", "true").out
    assert "metrics.jsonl has lost step 1, 3-4." in output and "eval.jsonl has lost step 0-4." in output
    assert open_checkpoint(run.path / "checkpoint-5").state.held_out_values == {0: 2, 1: 1, 2: 0, 3: 1, 4: 2, 5: 3}
    run.check("--resume", "--max_steps", 5)
    assert "has lost" not in capsys.readouterr().out


@pytest.mark.launches
def test_a_warm_start_that_has_ended_cannot_be_lengthened(run):
    assert "Set warm_start_steps to 0" in run.refusal("--resume", "--warm_start_steps", 2)
