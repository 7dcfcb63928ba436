"""MLflow on a local database, and SwanLab offline. The other trackers are tested in test_reports.py."""

import io
import json
import os
import random
import signal
import sqlite3
import sys
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest
import yaml

from grpo.config.recipe import Config
from grpo.console import Console
from grpo.reporting.callback import RunInfo
from grpo.reporting.trackers import SWANLAB_PROBES, MLflow, SwanLab, Trackers, mlflow_name, swanlab_name
from tests.support.launch import TOY_CALLBACKS

ODD_NAMES = [
    f"train/{name}"
    for name in (
        "task=sql/reward", "task:sql/reward", "task_sql/reward", "task=a b/reward", "任务=写诗/reward",
        "task=c++/reward", "task=c##/reward", "task=a//b/reward", "task=a/../b/reward", "task=a\nb/reward",
        "rewards/a", "rewards/a.", "rewards/a ", "rewards/a/", "long/" * 120 + "a", "long/" * 120 + "b",
        "任务=翻译/reward", "seconds", "seconds/update", "reward_std", "reward_std/a",
    )
]  # fmt: skip
ODD_METRICS = {name: float(number) for number, name in enumerate(ODD_NAMES)}


def local_mlflow(folder):
    return {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}


def offline_swanlab(folder):
    return {
        "SWANLAB_MODE": "offline",
        "SWANLAB_ROOT": str(folder / "swanlab"),
        "SWANLAB_API_HOST": "http://127.0.0.1:9",
    }


def set_variables(variables):
    os.environ.update(variables)


def mlflow_runs(folder):
    """Return all that MLflow's client has stored of each run, oldest first."""
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        sql = """SELECT run_uuid, runs.name, experiments.name, status, user_id, source_name
            FROM runs JOIN experiments USING (experiment_id) ORDER BY start_time"""
        keys = ("id", "name", "experiment", "status", "user", "source")
        runs = [dict(zip(keys, row, strict=True)) for row in database.execute(sql)]
        for run in runs:
            for table in ("params", "tags"):
                run[table] = dict(database.execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", [run["id"]]))
            run["metrics"] = {}
            sql = "SELECT key, step, value FROM metrics WHERE run_uuid = ? ORDER BY step"
            for key, step, value in database.execute(sql, [run["id"]]):
                run["metrics"].setdefault(key, {})[step] = value
    return runs


def swanlab_runs(folder):
    """Return all that `swanlab sync` would send of each run, oldest first."""
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    runs = []
    for path in sorted(folder.glob("swanlog/run-*/*.swanlab"), key=os.path.getmtime):
        run = {"metrics": {}, "others": []}
        run["files"] = {file.name: yaml.safe_load(file.read_text()) for file in (path.parent / "files").iterdir()}
        with closing(DataStoreReader()) as reader:
            reader.open(path)
            records = [Record.FromString(content) for content in reader]
        for record in records:
            if record.HasField("scalar"):
                run["metrics"].setdefault(record.scalar.key, {})[record.scalar.step] = record.scalar.value.number
            elif record.HasField("start"):
                run["start"] = record.start
            elif record.HasField("finish"):
                run["finish"] = record.finish
            elif not record.HasField("column") and not record.HasField("save"):  # a save points to one of the files
                run["others"].append(record)
        runs.append(run)
    return runs


def swanlab_state(run):
    states = run["finish"].DESCRIPTOR.fields_by_name["state"].enum_type
    return states.values_by_number[run["finish"].state].name.removeprefix("RUN_STATE_")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Keeps both trackers in `tmp_path`, and gives the settings of a run there."""
    monkeypatch.chdir(tmp_path)
    others = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "SWANLAB_"))}
    with patch.dict(os.environ, others | local_mlflow(tmp_path) | offline_swanlab(tmp_path), clear=True):
        yield Config(model="m", data="d", output_dir=str(tmp_path), run_name="first")
        if sys.modules.get("mlflow"):
            sys.modules["mlflow"].tracking.fluent._active_experiment_id = None


def warnings_of(config, tracker):
    trackers = Trackers(Console(screen := io.StringIO()), {})
    trackers.on_start(RunInfo(config.model_copy(update={"report_to": [tracker]}), 0, 1))
    return screen.getvalue()


@pytest.mark.launches
def test_mlflow_and_swanlab_get_the_logged_values_of_a_crashed_run_and_its_resume(toy, tmp_path):
    variables = local_mlflow(tmp_path) | offline_swanlab(tmp_path)
    variables |= {"MLFLOW_EXPERIMENT_NAME": "sums", "MLFLOW_TAGS": '{"team": "a"}', "SWANLAB_PROJECT": "sums"}
    faults = [partial(set_variables, variables)]
    run = toy(report_to=["mlflow", "swanlab"], run_name="first", eval_fraction=0.3, save_steps=1)
    output = run.train("--callbacks", f"{TOY_CALLBACKS}:RaiseAtStep2", code=2, faults=faults).out
    output += run.train("--resume", "--callbacks", "[]", faults=faults).out
    assert "is turned off" not in output

    in_mlflow, in_swanlab = mlflow_runs(tmp_path), swanlab_runs(run.path)
    assert [own["status"] for own in in_mlflow] == ["FAILED", "FINISHED"]
    assert [swanlab_state(own) for own in in_swanlab] == ["CRASHED", "FINISHED"]
    for crashed, resumed in (in_mlflow, in_swanlab):
        assert list(crashed["metrics"]["train/reward"]) == [1, 2] and 1 not in resumed["metrics"]["train/reward"]
        for name, log in (("train/reward", "metrics"), ("train/reward_std", "metrics"), ("eval/reward", "eval")):
            expected = {line["step"]: line[name.partition("/")[2]] for line in run.log(log)}
            assert crashed["metrics"].get(name, {}) | resumed["metrics"][name] == pytest.approx(expected)
    for own in in_mlflow:
        assert (own["name"], own["experiment"], own["params"]["max_steps"]) == ("first", "sums", "3")
        assert own["tags"] == {"mlflow.runName": "first", "team": "a"} and own["user"] == "unknown"
    for own in in_swanlab:
        assert (own["start"].name, own["start"].group, own["start"].project) == ("first", "first", "sums")
        assert own["files"].pop("config.yaml")["max_steps"]["value"] == 3
        metadata = own["files"].pop("swanlab-metadata.json")
        assert [key for key, value in metadata.items() if value] == ["_version"]
        assert not own["files"] and not own["others"]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["database", "files"])
def test_mlflow_keeps_odd_names_apart(config, tmp_path, store):
    if store == "files":
        os.environ.update(MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    tracker = MLflow(config, {"system_prompt": "a" * 7000}, 0)
    tracker.log(ODD_METRICS, 1)
    tracker.close(has_failed=False)
    stored = tracker.client.get_run(tracker.run_id).data.metrics
    assert sorted(stored.values()) == list(ODD_METRICS.values())
    assert {"train/task:sql/reward", "train/任务:写诗/reward", "train/reward_std"} <= stored.keys()


@pytest.mark.slow
def test_mlflow_accepts_any_name(config):
    from mlflow.utils.validation import _validate_metric

    rng = random.Random(0)
    names = {"train/" + "".join(rng.choices("a诗=:_ ./\n(", k=rng.choice([0, 1, 2, 3, 5, 300]))) for _ in range(5000)}
    for name in names:
        _validate_metric(mlflow_name(name), 0.0, 0, 0)
    assert len(set(map(mlflow_name, names))) == len(set(map(swanlab_name, names))) == len(names)


@pytest.mark.slow
def test_an_mlflow_run_of_the_script_is_left_open_and_can_be_nested_in_or_continued(config, tmp_path):
    import mlflow

    mlflow.set_experiment("the script's")
    with mlflow.start_run() as scripts:
        for is_nested in ("false", "true"):
            os.environ["MLFLOW_NESTED_RUN"] = is_nested
            tracker = MLflow(config, {"max_steps": 1}, 0)
            tracker.log({"train/reward": 0.5}, 1)
            tracker.close(has_failed=True)
            assert mlflow.active_run() is scripts and mlflow_runs(tmp_path)[0]["status"] == "RUNNING"
    os.environ["MLFLOW_RUN_ID"] = tracker.run_id
    tracker = MLflow(config, {"max_steps": 2}, 1)
    tracker.log({"train/reward": 0.75}, 2)
    tracker.close(has_failed=False)
    parent, child = mlflow_runs(tmp_path)
    assert parent["metrics"] == {"train/reward": {1: 0.5}} and child["metrics"] == {"train/reward": {1: 0.5, 2: 0.75}}
    assert child["tags"]["mlflow.parentRunId"] == parent["id"] and child["experiment"] == "the script's"
    assert child["status"] == "FINISHED" and not mlflow.active_run()


def test_mlflows_telemetry_is_off_before_it_is_imported(config, monkeypatch):
    del os.environ["MLFLOW_DISABLE_TELEMETRY"]
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "install the `mlflow` extra" in warnings_of(config, "mlflow")
    assert json.loads(os.environ["MLFLOW_DISABLE_TELEMETRY"])


@pytest.mark.slow
def test_a_warning_shows_no_password_of_the_tracking_uri(config):
    os.environ["MLFLOW_TRACKING_URI"] = "mistyped://me:made-up-password@127.0.0.1:9/runs"
    warning = warnings_of(config, "mlflow")
    assert "mistyped://***@" in warning and "made-up-password" not in warning


def test_swanlab_keeps_odd_names_apart_and_leaves_the_error_handlers_alone(config, tmp_path):
    handlers = signal.getsignal(signal.SIGINT), sys.excepthook
    tracker = SwanLab(config, {}, 0)
    meanwhile = signal.getsignal(signal.SIGINT), sys.excepthook
    tracker.log(ODD_METRICS, 1)
    tracker.close(has_failed=False)
    [run] = swanlab_runs(tmp_path)
    assert sorted(values[1] for values in run["metrics"].values()) == list(ODD_METRICS.values())
    assert "train/任务=写诗/reward" in run["metrics"] and run["start"].project == "grpo" and meanwhile == handlers


def test_a_swanlab_run_of_the_script_is_used_and_left_open(config, tmp_path):
    import swanlab

    with swanlab.init(name="the script's", settings=swanlab.Settings(probe=dict.fromkeys(SWANLAB_PROBES, False))):
        tracker = SwanLab(config, {}, 0)
        tracker.log({"train/reward": 0.5}, 1)
        tracker.close(has_failed=True)
        assert swanlab.has_run()
    [run] = swanlab_runs(tmp_path)
    assert run["metrics"] == {"train/reward": {1: 0.5}} and swanlab_state(run) == "FINISHED"


def test_swanlabs_variables_choose_the_folder_and_the_run_to_continue(config, tmp_path):
    variables = {"SWANLAB_LOG_DIR": str(tmp_path / "other/swanlog"), "SWANLAB_RUN_ID": "abc", "SWANLAB_PROJECT": "sums"}
    os.environ.update(variables)
    SwanLab(config, {}, 5).close(has_failed=False)
    [run] = swanlab_runs(tmp_path / "other")
    assert run["start"].id == "abc" and "RESUME_MODE_ALLOW" in str(run["start"])
    assert variables.items() <= os.environ.items()


def test_swanlab_never_asks_for_a_key(config, monkeypatch):
    """The online mode ends before any request, since there is no key."""
    os.environ["SWANLAB_MODE"] = "cloud"
    monkeypatch.setattr("swanlab.sdk.internal.pkg.helper.is_interactive", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("SwanLab asked a question."))
    assert "no API key" in warnings_of(config, "swanlab")
