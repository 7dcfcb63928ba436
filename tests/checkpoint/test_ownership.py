"""The trainer removes or replaces only what it can show that it wrote."""

import json
import shutil

import pytest

from grpo.checkpoint.authorship import SIGNATURE_LINE
from grpo.checkpoint.run_folder import OUTPUTS, RunFolder
from grpo.console import Console
from grpo.errors import InputError
from tests.support.launch import ToyRun, grpo

MINE = '{"my": "own work"}\n'


def put_users_own(folder, name):
    """In place of what is there. A name without an extension is a folder."""
    path = folder / name
    shutil.rmtree(path, ignore_errors=True)
    file = path if path.suffix else path / "mine.txt"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(MINE)


def users_files(folder):
    return sum(path.is_file() and MINE.encode() in path.read_bytes() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model, toy_data):
    settings = {"save_steps": 1, "warm_start_steps": 1, "lora_rank": 2, "learning_rate": 0.1}
    run = ToyRun(tmp_path_factory.mktemp("finished"), tiny_model, toy_data, **settings)
    run.train()
    return run


@pytest.fixture
def run(finished, toy):
    run = toy(**{key: value for key, value in finished.settings.items() if key != "output_dir"})
    shutil.copytree(finished.path, run.path)
    return run


@pytest.mark.parametrize("name", [*OUTPUTS, "checkpoint-5"])
def test_a_new_run_refuses_a_folder_in_which_the_user_has_taken_one_of_its_names(tmp_path, name):
    put_users_own(tmp_path, name)
    with pytest.raises(InputError, match=f"{name} was not written by this trainer"):
        RunFolder(tmp_path, Console(None, silent=True)).refuse_if_used(restartable=True)


def test_resume_auto_leaves_a_users_reference_alone(toy):
    run = toy(warm_start_steps=1)
    put_users_own(run.path, "reference")
    assert "Move it, or choose another output_dir" in run.refusal("--resume", "auto")
    assert users_files(run.path / "reference") == 1


@pytest.mark.launches
def test_a_resume_replaces_its_own_outputs_without_a_word(run):
    assert "moved" not in run.train("--resume", "--max_steps", 4).out
    assert not list(run.path.glob("superseded*"))


@pytest.mark.launches
def test_a_resume_keeps_whatever_the_user_has_added_or_changed(run):
    for name in ("adapter", "ds_config.json", "report.html", "diagnosis.json"):
        put_users_own(run.path, name)
    for folder in ("final", "checkpoint-1"):
        (run.path / folder / "mine.txt").write_text(MINE)
    (run.path / "recipe.yaml").write_text(f"# {MINE}" + (run.path / "recipe.yaml").read_text())
    output = run.train("--resume", "--max_steps", 4, "--save_total_limit", 1).out
    assert users_files(run.path) == 7 and output.count("was moved to superseded-1/") == 6
    assert run.checkpoints() == ["1", "4"]


@pytest.mark.launches
def test_a_users_data_under_the_name_of_a_log_is_not_cut(run):
    put_users_own(run.path, "eval.jsonl")
    assert "eval.jsonl was not written by this trainer" in run.train("--resume", code=2).err
    assert users_files(run.path) == 1


@pytest.mark.launches
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_folder_without_signatures_as_the_first_release_left_it(run, finished, has_checkpoints):
    recipe = run.path / "recipe.yaml"
    recipe.write_text(recipe.read_text().partition(SIGNATURE_LINE)[0])
    for name in ("final", "adapter"):
        (run.path / name / "checksums.json").unlink()
    if not has_checkpoints:
        for path in [run.path / "final", run.path / "adapter", *run.path.glob("checkpoint-*")]:
            shutil.rmtree(path)
    run.train("--resume", "auto")
    assert run.log() == finished.log() and (run.path / "final" / "checksums.json").exists()


@pytest.mark.launches
def test_after_a_rewind_generate_takes_the_checkpoint_and_not_the_outdated_final(run):
    def generated(model):
        output = run.folder / f"{len(list(run.folder.glob('*.jsonl')))}.jsonl"
        grpo(run.folder, "generate", "--model", model, "--prompt", "sing", "--output", output)
        return json.loads(output.read_text())["completion_ids"]

    outdated = generated(run.path)
    fails = run.folder / "fails.py"
    fails.write_text("def late(completions, step): return [1 / (2 - step)] * len(completions)")
    run.train("--resume", run.path / "checkpoint-1", "--rewards", f"{fails}:late", code=2)
    assert generated(run.path) == generated(run.path / "checkpoint-1") != outdated
    assert (run.path / "superseded-1" / "final").is_dir()
