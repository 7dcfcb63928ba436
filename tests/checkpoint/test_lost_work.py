"""No stop loses a setting or a finished model, and no command replaces what it did not write."""

import json
import signal
from functools import partial

import datasets
import pytest

from grpo import cli
from grpo.checkpoint.format import open_checkpoint
from grpo.errors import GrpoError
from tests.support import faults
from tests.support.launch import TOY_CALLBACKS, TOY_REWARDS, assert_identical, grpo
from tests.support.tiny import toy_rows, write_rows


def terminate(_engines):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.launches
def test_the_settings_of_a_resume_survive_a_stop_before_its_first_save(toy):
    unbroken, broken = toy("unbroken", max_steps=2), toy("broken", max_steps=2)
    flags, ds = ["--resume", "--max_steps", 4, "--beta", 0], {"fp16": {"initial_scale_power": 3}}
    for run in (unbroken, broken):
        run.train()
    unbroken.train(*flags, stage=3, ds=ds)
    out = broken.train(*flags, stage=3, ds=ds, code=143, faults=[partial(faults.before_step, 3, terminate)]).out
    assert broken.checkpoints() == ["2"]
    printed = out.partition("Go on with: ")[2].splitlines()[0].split()
    assert "ZeRO stage 3" in grpo(broken.folder, "train", *printed).out
    assert_identical(broken.tensors(4), unbroken.tensors(4))
    assert "Done" in grpo(broken.folder, "train", *printed).out and len(broken.log()) == 2  # now an older checkpoint


@pytest.mark.launches
@pytest.mark.parametrize(("callback", "save_steps"), [("RaiseOnSave", 0), ("RaiseOnSave", 2), ("RaiseAtStep2", 0)])
def test_a_callback_that_raises_after_the_last_step_leaves_the_final_model(toy, callback, save_steps):
    run = toy(max_steps=2, save_steps=save_steps, callbacks=[f"{TOY_CALLBACKS}:{callback}"])
    assert "raised in" in run.train(code=2, ranks=2).err
    assert (run.path / "final" / "model.safetensors").exists() and run.checkpoints() == ["2"]


@pytest.mark.launches
@pytest.mark.parametrize("change", ["rewards", "split", "content", "source"])
def test_held_out_rewards_that_cannot_be_compared_are_forgotten_for_good(toy, tmp_path, change):
    rows = toy_rows(9)
    splits = {name: datasets.Dataset.from_list(rows[index::3]) for index, name in enumerate(["train", "a", "b"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "splits")
    source = {"data": str(tmp_path / "splits"), "dataset_test_split": "a"}
    if change == "content":
        source = {"eval_data": write_rows(tmp_path / "held.jsonl", rows[7:8])}
    if change == "source":
        (tmp_path / "own.py").write_text("def score(completion_ids): return [100 + len(ids) for ids in completion_ids]")
        source["rewards"] = [f"{tmp_path}/own.py:score"]
    run = toy(max_steps=1, eval_steps=1, save_steps=1, save_total_limit=1, **source)
    run.train()
    write_rows(tmp_path / "held.jsonl", rows[8:])
    (tmp_path / "own.py").write_text("def score(completion_ids): return list(map(len, completion_ids))")
    flags = {"rewards": ["--rewards", f"{TOY_REWARDS}:falls_after_step_2"], "split": ["--dataset_test_split", "b"]}
    for steps in (3, 4):
        run.train("--resume", "--max_steps", steps, *flags.get(change, []))
    state = open_checkpoint(run.path / "checkpoint-4").state
    assert list(state.held_out_values) == [2, 3, 4] and {*run.checkpoints()} == {str(state.best_step()), "4"}


def run_here(*argv):
    cli._run(*cli.parse(list(map(str, argv))))


def test_no_command_replaces_a_file_that_it_did_not_write(tmp_path, tiny_model):
    data, run = tmp_path / "rows.jsonl", tmp_path / "run"
    write_rows(data, toy_rows(2))
    run.mkdir()
    (run / "recipe.yaml").write_text("model: m")
    shared, before = ["--model", tiny_model, "--max_completion_length", 2], data.read_bytes()
    commands = {
        "eval": ["eval", *shared, "--data", data, "--rewards", f"{TOY_REWARDS}:scatter", "--resamples", 0],
        "report": ["report", run],
        "generate": ["generate", *shared, "--input", data],
    }
    for name, command in commands.items():
        for output in (data, run, data / "below"):
            with pytest.raises(GrpoError, match="exists already|holds something else|Cannot write"):
                run_here(*command, "--output", output)
        for _ in range(2):  # its own output, in a folder that it makes, is replaced or continued
            run_here(*command, "--output", tmp_path / "new" / name)
    assert data.read_bytes() == before and json.loads((tmp_path / "new" / "eval").read_text())["rows"] == 2
    with pytest.raises(GrpoError, match="exists already"):  # before the model is even looked for
        run_here("eval", "--model", tmp_path / "missing", "--output", data)


def test_a_failed_generate_leaves_no_output(tmp_path, tiny_model):
    output = tmp_path / "out.txt"
    with pytest.raises(GrpoError, match="--best needs a reward"):
        run_here("generate", "--model", tiny_model, "--prompt", "a", "--best", "--output", output)
    assert not output.exists()
    output.touch()  # as an older release left it
    run_here(
        "generate", "--model", tiny_model, "--prompt", "a", "--prepare", "lyrics", "--whole", "--output", output,
        "--max_completion_length", 2,
    )  # fmt: skip
    assert output.read_text()
