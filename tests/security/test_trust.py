"""A stranger's run folder runs no code and reaches no server, and one's own resumes with one command."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

from grpo import cli
from grpo.checkpoint.authorship import CHECKSUM_LINE, SIGNATURE_LINE, _checksum
from grpo.commands.check import check
from grpo.config.arguments import Arguments
from grpo.config.recipe import Config
from grpo.config.resolve import StoredSettings, resolve
from grpo.config.tags import Tag
from grpo.data.default_recipe import with_default_recipe
from grpo.errors import InputError
from tests.support.launch import ALONE, Ranks, ToyRun, assert_identical, grpo
from tests.trl_style.test_honoured import make_trainer

THEIR_CODE = """
import pathlib
pathlib.Path(__file__).with_name("imported").touch()
def reward(completion_ids): return [sum(ids) % 7 for ids in completion_ids]
"""


def be_user(folder):
    os.environ["XDG_CONFIG_HOME"] = str(folder)


def check_resuming(*flags):
    check(cli.training_arguments(cli.parse(["train", "--resume", *map(str, flags)])[1]), ALONE, ranks=1)


@pytest.fixture(scope="module")
def their_run(tmp_path_factory, tiny_model, toy_data):
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "theirs.py").write_text(THEIR_CODE)
    run = ToyRun(folder, tiny_model, toy_data, rewards=[f"{folder}/theirs.py:reward"], max_steps=2, save_steps=1)
    run.train(faults=[partial(be_user, folder / "their-home")])
    return run


@pytest.fixture
def downloaded(their_run, tmp_path):
    """A copy of another user's run, whose files belong to this user."""
    (their_run.folder / "imported").unlink(missing_ok=True)
    return shutil.copytree(their_run.path, tmp_path / "downloaded")


@pytest.mark.launches
@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize("part", ["", "checkpoint-1", "checkpoint-2"])
def test_a_strangers_run_is_refused_before_its_code_is_imported(their_run, downloaded, tmp_path, command, part):
    before = {path: path.read_bytes() for path in downloaded.rglob("*") if path.is_file()}
    error = grpo(tmp_path, command, "--resume", downloaded / part, code=2).err
    assert "theirs.py:reward" in error and "--trust_run" in error and "--rewards" in error
    assert not (their_run.folder / "imported").exists()
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.launches
@pytest.mark.parametrize("is_named", [True, False])
def test_naming_or_trusting_the_code_once_makes_the_run_ones_own(their_run, downloaded, tmp_path, is_named):
    flags = ["--rewards", *their_run.settings["rewards"]] if is_named else ["--trust_run"]
    grpo(tmp_path, "train", "--resume", downloaded, "--max_steps", 3, *flags)
    grpo(tmp_path, "train", "--resume", downloaded, "--max_steps", 4)
    assert (downloaded / "checkpoint-4").is_dir()
    assert yaml.safe_load((downloaded / "recipe.yaml").read_text())["trust_run"] is False


@pytest.mark.launches
def test_a_signature_of_ones_own_run_vouches_for_no_other_settings(trained, their_run, downloaded):
    own_signature = (trained().path / "recipe.yaml").read_text().partition(SIGNATURE_LINE)[2].partition("\n")[0]
    settings = (downloaded / "recipe.yaml").read_text().partition(SIGNATURE_LINE)[0]
    for trust_run in ("trust_run: false", "trust_run: true"):
        forged = f"{settings.replace('trust_run: false', trust_run)}{SIGNATURE_LINE}{own_signature}\n"
        checksums = f"{_checksum(forged)} {_checksum((downloaded / 'ds_config.json').read_text())}"
        (downloaded / "recipe.yaml").write_text(f"{forged}{CHECKSUM_LINE}{checksums}\n")
        with pytest.raises(InputError, match="(?s)not signed with your key.*in full in .*recipe.yaml"):
            check_resuming(downloaded)
    assert not (their_run.folder / "imported").exists()


@pytest.mark.launches
def test_ones_own_run_resumes_exactly_after_a_move_and_from_a_lone_checkpoint(toy, tmp_path):
    settings = {"lora_rank": 2, "precision": "bf16", "save_steps": 1, "system_prompt": "月 1e-5", "max_steps": 2}
    run = toy(**settings)
    run.train(ranks=2, stage=3)
    lone = shutil.copytree(run.path / "checkpoint-1", tmp_path / "lone" / "checkpoint-1")
    expected = run.tensors(2, ["optimizer"])
    shutil.rmtree(run.path / "checkpoint-2")
    moved = run.path.rename(tmp_path / "moved")
    for folder in (moved, lone.parent):
        grpo(tmp_path, "train", "--resume", folder, ranks=2)
        run.path = folder
        assert_identical(run.tensors(2, ["optimizer"]), expected)


@pytest.mark.launches
def test_a_user_who_can_store_no_key_is_told_how_to_resume(toy, tmp_path):
    (tmp_path / "file").touch()
    run, faults = toy(max_steps=1), [partial(be_user, tmp_path / "file" / "home")]
    assert "is not signed as yours" in " ".join(run.train(faults=faults).out.split())
    grpo(tmp_path, "train", "--resume", run.path, "--max_steps", 2, code=2, faults=faults)
    run.train("--resume", "--max_steps", 2, faults=faults)
    assert run.column("step") == [1, 2]


@pytest.mark.launches
def test_files_that_their_owner_has_not_shared_are_not_called_damaged(downloaded, monkeypatch):
    """root may read any file, so the refusal is injected."""
    stock_open = Path.open

    def open_unless_private(path, *arguments, **options):
        if path.name == "state.json":
            raise PermissionError(13, "Permission denied")
        return stock_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_private)
    with pytest.raises(InputError, match="You may not read .*state.json.*chmod"):
        check_resuming(downloaded)


def resume_from_a_script(model, folder):
    make_trainer(model, folder, max_steps=3).train(resume_from_checkpoint=True)


def train_from_a_script(model, folder):
    make_trainer(model, folder).train()


@pytest.mark.launches
def test_a_script_names_its_own_code_and_so_resumes_on_any_machine(tiny_model, tmp_path):
    Ranks(partial(train_from_a_script, tiny_model, tmp_path), tmp_path).wait()
    elsewhere = [partial(be_user, tmp_path / "other-home")]
    Ranks(partial(resume_from_a_script, tiny_model, tmp_path), tmp_path, faults=elsewhere).wait()
    assert (tmp_path / "run" / "checkpoint-3").is_dir()


JUDGE = {"name": "judge", "args": {"base_url": "http://127.0.0.1:9/v1", "key_variable": "HF_TOKEN"}}
HARMFUL = [
    ("rewards", ["final_number", "theirs.py:f"]), ("rewards", [JUDGE]), ("rewards", [{"name": {"name": "os:system"}}]),
    ("metrics", ["package.module:f"]), ("prepare", {"name": "os:system", "args": {"command": "true"}}),
    ("tools", ["theirs.py:f"]), ("environment_factory", "theirs.py:E"), ("environment_factory", {"a": "theirs.py:E"}),
    ("callbacks", ["theirs.py:C"]), ("sampler", "theirs.py:B"), ("agent", "theirs.py:run"),
    ("loss_type", "theirs.py:loss"), ("vllm_server_base_url", "http://192.0.2.1:8000"),
    ("vllm_engine_kwargs", {"worker_cls": "theirs.Worker"}), ("trackio_space_id", "them/board"),
    ("chat_template", "/home/me/token"), ("report_to", ["tensorboard", "wandb"]), ("hub_private_repo", False),
]  # fmt: skip


def resolve_theirs(settings, **flags):
    recipe = Config(model="m", data="d", rewards=["final_number"]).stored() | settings
    return resolve(Arguments.read(flags), ["fp32"], StoredSettings(recipe, {}, Path("recipe.yaml"), is_the_users=False))


@pytest.mark.parametrize(("key", "value"), HARMFUL)
def test_each_setting_that_runs_code_or_reaches_a_server_needs_trust(key, value):
    with pytest.raises(InputError, match=f"with --{key}"):
        resolve_theirs({key: value, "trust_run": True})
    assert resolve_theirs({key: value}, trust_run=True).config.stored()[key] == value


def test_the_cases_cover_every_such_setting_and_built_in_names_need_no_trust():
    assert {key for key, _ in HARMFUL} >= set(Config.keys_with(Tag.CODE | Tag.PRIVATE))
    assert resolve_theirs({"prepare": "lyrics", "loss_type": "grpo"}).config.prepare == "lyrics"


def test_a_recipe_in_the_working_folder_is_read_only_if_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quickstart.yaml").write_text(json.dumps({"model": "m", "data": "d", "prepare": "theirs.py:f"}))
    assert "theirs" not in str(resolve(with_default_recipe(Arguments.read()), ["fp32"]).config.prepare)
    assert "theirs" in resolve(Arguments.read(recipe="quickstart.yaml"), ["fp32"]).config.prepare
