"""What is sent away, or made to be shared, holds no secret, no address and no absolute path."""

import json
import os
import pickle
import random
import sys
from functools import partial
from unittest.mock import MagicMock

import pytest
from peft import LoraConfig

import grpo
from grpo.config.public import public_settings
from grpo.config.recipe import Config
from grpo.errors import InputError
from grpo.reporting.trackers import Trackio
from tests.reporting.test_reports import keep_trackio_in, offline_wandb
from tests.reporting.test_trackers import local_mlflow, mlflow_runs, offline_swanlab, swanlab_runs
from tests.rollout.test_judge import Endpoint, by_length
from tests.support.launch import Ranks
from tests.support.launch import grpo as run_grpo
from tests.support.stand_in_hub import StandInHub
from tests.trl_style.test_honoured import CHAT_ROWS, make_trainer
from tests.trl_style.test_trainer import SMALL

SECRET = "made-up-" + "secret-7c41"
TRACKERS = ["tensorboard", "wandb", "trackio", "mlflow", "swanlab"]
OWN_REWARD = """
def keyed(completion_ids, anthropic_key, headers):
    assert anthropic_key == headers["X-Auth"] and anthropic_key.startswith("made-up-")
    return [sum(ids) % 7 for ids in completion_ids]
"""


def own_reward(folder):
    (folder / "own.py").write_text(OWN_REWARD)
    return {"name": f"{folder}/own.py:keyed", "args": {"anthropic_key": SECRET, "headers": {"X-Auth": SECRET}}}


def files_in(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files, paths
    return {str(file): file.read_bytes() for file in files}


def assert_free_of(contents, *private):
    assert [(name, text) for name, content in contents.items() for text in private if text.encode() in content] == []


def plant_in_the_process(folder):
    names = ["OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "VLLM_API_KEY", "ANY_OTHER_TOKEN"]
    os.environ.update(dict.fromkeys(names, SECRET))
    sys.argv += ["--rewards", SECRET]
    sys.orig_argv += ["--rewards", SECRET]
    offline_wandb(folder / "wandb-home")
    keep_trackio_in(folder / "trackio")
    os.environ.update(local_mlflow(folder) | offline_swanlab(folder))
    sys.argv[0] = str(folder / SECRET / "train.py")


def train_and_upload(model, folder, rewards, settings, peft_config):
    with StandInHub() as hub:
        args = grpo.GRPOConfig(str(folder / "run"), **SMALL | settings)
        grpo.GRPOTrainer(model, rewards, args, CHAT_ROWS, CHAT_ROWS[:3], peft_config=peft_config).train()
    (folder / "hub.pickle").write_bytes(pickle.dumps((hub.repositories["me/run"], hub.received)))


@pytest.mark.launches
@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2)], ids=["full", "lora"])
def test_a_planted_secret_reaches_no_judge_tracker_hub_model_or_report(tiny_model, tmp_path, peft_config):
    run = tmp_path / "run"
    run.mkdir()
    for name in ("secrets.env", "train.jsonl", "job.log", "notes.json"):
        (run / name).write_text(SECRET)

    def grade_or_quote_the_address(case, number):
        return (400, {"message": f"No route {base_url}"}) if number % 5 == 4 else by_length(case)

    with Endpoint(grade_or_quote_the_address) as judge:
        base_url = f"http://127.0.0.1:{judge.server_port}/{SECRET}/v1"
        rewards = [own_reward(tmp_path), {"name": "judge", "args": {"base_url": base_url, "model": "m", "rubric": "r"}}]
        settings = {
            "max_steps": 2, "bf16": False, "report_to": TRACKERS, "push_to_hub": True, "hub_token": "hf_good",
            "vllm_server_base_url": f"http://127.0.0.1:9/{SECRET}", "vllm_engine_kwargs": {"hf_token": SECRET},
            "fill_columns": {"database": "postgres://me:in-every-row@host/sums"},
        }  # fmt: skip
        work = partial(train_and_upload, tiny_model, tmp_path, rewards, settings, peft_config)
        output = Ranks(work, tmp_path, faults=[partial(plant_in_the_process, tmp_path)]).wait().read("*")
    uploaded, requests = pickle.loads((tmp_path / "hub.pickle").read_bytes())
    assert any(name.endswith(".safetensors") for name in uploaded) and "README.md" in uploaded
    assert "judge failed" in (run / "report.html").read_text() and "is turned off" not in output

    shared = uploaded | {"hub": b"".join(requests)}
    shared |= files_in(run / "final", run / "report.html", run / "tensorboard", tmp_path / "trackio")
    shared |= files_in(*run.glob("wandb/offline-run-*/*.wandb"), *run.glob("wandb/offline-run-*/files"))
    shared |= files_in(*run.glob("swanlog/run-*/files"))
    shared |= {"mlflow": repr(mlflow_runs(tmp_path)).encode(), "swanlab": repr(swanlab_runs(run)).encode()}
    assert sum(b"own.py:keyed" in content for content in shared.values()) >= 7  # the task, the report, the trackers
    assert_free_of(shared, SECRET, "in-every-row", str(tmp_path.parent), f":{judge.server_port}")
    assert_free_of({"judge": "".join(judge.received).encode(), "output": output.encode()}, SECRET)

    planted = {"secrets.env", "train.jsonl", "job.log", "notes.json"}
    holders = [path for path in run.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    modes = {path.name: path.stat().st_mode & 0o777 for path in holders if path.name not in planted}
    assert modes == {"recipe.yaml": 0o600, "state.json": 0o600}


@pytest.mark.launches
def test_the_commands_keep_args_for_a_resume_and_for_nothing_else(toy, tmp_path):
    run = toy(rewards=[own_reward(tmp_path)], max_steps=1, eval_fraction=0.3, lora_rank=2, precision="bf16")
    output = run.train(ranks=2, stage=3).read("*")
    changed = json.dumps(own_reward(tmp_path)).replace(SECRET, f"{SECRET}-2")
    output += run_grpo(tmp_path, "train", "--resume", run.path, "--max_steps", 2).read("*")
    output += run_grpo(tmp_path, "train", "--resume", run.path, "--max_steps", 3, "--rewards", changed).read("*")
    assert run.column("step") == [1, 2, 3] and "rewards [" in output and SECRET not in output
    run_grpo(tmp_path, "report", run.path)
    assert_free_of(files_in(run.path / "final", run.path / "report.html"), SECRET, str(tmp_path.parent))
    holders = [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}

    (run.path / "final").rename(tmp_path / "published")
    refusal = run_grpo(tmp_path, "eval", "--model", tmp_path / "published", "--data", run.settings["data"], code=2)
    assert "own.py:keyed" in refusal.err and "in place of ..." in refusal.err


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2)], ids=["full", "lora"])
def test_a_saved_model_names_a_local_folder_only_to_its_owner(tiny_model, tmp_path, peft_config):
    trainer = make_trainer(tiny_model, tmp_path, options={"peft_config": peft_config})
    trainer.model.config.some_part = {"_name_or_path": tiny_model}  # as transformers 4 wrote it into a text_config
    trainer.save_model(tmp_path / "saved")
    holders = [path for path in (tmp_path / "saved").iterdir() if tiny_model.encode() in path.read_bytes()]
    modes = {path.name: path.stat().st_mode & 0o777 for path in holders}
    assert modes == ({"adapter_config.json": 0o600} if peft_config else {})


def test_no_form_of_a_setting_shares_its_args_or_its_place():
    rng = random.Random(0)
    places = [f"/home/{SECRET}/a", f"~/{SECRET}/a", f"/{SECRET}/b c/a/", f"https://host/{SECRET}", f"s3://{SECRET}/a"]

    def spec():
        own = rng.choice(["judge", "own.py:f", "package.module:f", f"/home/{SECRET}/own.py:f"])
        arguments = {rng.choice(["x", "name", "bearer_token"]): rng.choice([SECRET, [SECRET], {"deep": SECRET}])}
        built_in = {"name": "embedding_similarity", "args": {"model": rng.choice(places)}}
        return rng.choice([{"name": own, "args": arguments}, own, built_in, rng.choice(places)])

    for _ in range(200):
        stored = {key: [spec(), spec()] for key in ("rewards", "metrics", "tools", "callbacks")}
        stored |= {key: spec() for key in ("prepare", "loss_type")}
        stored["environment_factory"] = rng.choice([spec(), {"maths": spec()}])
        stored |= {key: rng.choice(places) for key in ("model", "output_dir", "eval_data")}
        stored["data"] = rng.choice([rng.choice(places), places, [{"data": rng.choice(places), "weight": 2}]])
        assert SECRET not in json.dumps(public_settings(stored))


def test_what_is_no_secret_is_shared_as_it_is():
    stored = {
        "model": "org/model", "learning_rate": 1e-5, "system_prompt": "/no_think",
        "rewards": ["final_number", {"name": "final_number", "args": {"column": "sum"}}, "package.module:f"],
    }  # fmt: skip
    assert public_settings(stored) == stored


@pytest.mark.parametrize(("hub_private_repo", "is_private"), [(None, True), (True, True), (False, False)])
def test_a_trackio_space_is_private_unless_told(monkeypatch, hub_private_repo, is_private):
    """Trackio is replaced, since it would go on to call the Space."""
    monkeypatch.setitem(sys.modules, "trackio", trackio := MagicMock())
    config = Config(model="m", data="d", trackio_space_id="me/board", hub_private_repo=hub_private_repo)
    with StandInHub():
        Trackio(config, {}, 0)
    assert trackio.init.call_args.kwargs["private"] is is_private


def test_what_should_be_private_goes_to_no_repository_that_is_public_already(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", trackio := MagicMock())
    trainer = make_trainer(tiny_model, tmp_path, hub_token="hf_good", hub_private_repo=True)
    with StandInHub() as hub:
        hub.is_private = {"me/board": False, "me/run": False}
        with pytest.raises(InputError, match="me/board is public"):
            Trackio(Config(model="m", data="d", trackio_space_id="me/board", hub_private_repo=True), {}, 0)
        with pytest.raises(grpo.GrpoError, match="me/run is public"):
            trainer.push_to_hub()
        assert not hub.repositories and not trackio.init.called
        hub.is_private.clear()
        trainer.push_to_hub()
        assert hub.is_private == {"me/run": True} and "model.safetensors" in hub.repositories["me/run"]
