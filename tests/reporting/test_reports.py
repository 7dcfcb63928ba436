import io
import json
import os
import sqlite3
import tracemalloc
from contextlib import closing
from functools import partial
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.files import read_log
from grpo.reporting import trackers
from grpo.reporting.report import render_report
from tests.support import faults
from tests.support.launch import TOY_CALLBACKS, grpo
from tests.support.tiny import save_model, write_rows

HOSTILE = "<script>alert(1)</script></answer>[bold red]x[/]\x1b[2J{{ 7 * 7 }}"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, **attributes):
        return sum(own == tag and attributes.items() <= given.items() for own, given in self.tags)


def write_hostile_text():
    PromptBuilder.decode = lambda self, token_ids: HOSTILE


@pytest.mark.launches
def test_the_report_overlays_runs_marks_cures_and_shows_text_as_text(toy, tmp_path):
    model = save_model(tmp_path / "model", faults.overflowing_lm())
    cured, going = toy("cured", model=model, precision="fp16", eval_fraction=0.3), toy("going")
    cured.train(faults=[write_hostile_text], ds={"fp16": {"initial_scale_power": 24}})
    page = Page(cured.path / "report.html")
    assert SHOWN in page.text and not page.count("script") and "before and after" in page.text
    assert page.count("line", **{"class": "upcast"}) == 1 and page.count("circle", **{"class": "replayed"}) >= 1
    assert [own.get("href") or own["src"] for _, own in page.tags if {"href", "src"} & own.keys()] == ["data:,"]

    going.train()
    with (going.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rewa')
    grpo(tmp_path, "report", cured.path, going.path, "--output", tmp_path / "both.html")
    both = Page(tmp_path / "both.html")
    assert both.count("figure") == page.count("figure") and both.count("g", **{"class": "c1"}) > 10
    assert "not a run folder" in grpo(tmp_path, "report", tmp_path, code=2).err


def test_the_reports_memory_does_not_grow_with_the_samples(tmp_path):
    (tmp_path / "recipe.yaml").write_text("")
    sample = {
        "row": "a",
        "prompt": "a",
        "completion": "a" * 5000,
        "reward": 0,
        "rewards": {},
        "group": 0,
        "advantage": 0,
    }

    def peak_bytes(steps):
        for name in ("samples.jsonl", "eval_samples.jsonl"):
            write_rows(tmp_path / name, [sample | {"step": step} for step in range(steps)])
        tracemalloc.start()
        render_report([tmp_path])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1)  # compiles the template
    assert peak_bytes(2000) < 2 * peak_bytes(2)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_markup_and_escapes_as_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TERM", "xterm")
    console = Console(screen := Terminal())
    with console.progress_bar("GRPO", 0, 4) as bar:
        bar.update()
        console.say(HOSTILE)
        console.table([HOSTILE], [[HOSTILE]])
    assert screen.getvalue().count(SHOWN) == 3 and "\x1b[2J" not in screen.getvalue() and "1/4" in screen.getvalue()


def offline_wandb(folder):
    os.environ.update(WANDB_MODE="offline", WANDB_API_KEY="k" * 40, WANDB_ERROR_REPORTING="false")
    os.environ.update(dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(folder)))


@pytest.mark.launches
def test_tensorboard_and_offline_wandb_get_the_logged_values(toy, tmp_path):
    run = toy(report_to=["tensorboard", "wandb"], eval_fraction=0.3)
    assert "Warning" not in run.train(ranks=2, faults=[partial(offline_wandb, tmp_path)]).out
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for tag, log in (("train/reward", "metrics"), ("eval/reward", "eval")):
        assert [event.step for event in events.Scalars(tag)] == run.column("step", log)
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(run.column("reward", log))
    [record] = run.path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(kl).encode() in record.read_bytes() for kl in run.column("kl")[1:])
    assert not any(b"k" * 40 in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def keep_trackio_in(folder):
    os.environ["TRACKIO_DIR"] = str(folder)


@pytest.mark.launches
def test_trackio_gets_the_logged_values_of_a_run_and_its_resume(toy, tmp_path):
    run, faults = toy(report_to=["trackio"], project="sums", run_name="first"), [partial(keep_trackio_in, tmp_path)]
    assert "Warning" not in run.train(faults=faults).out + run.train("--resume", "--max_steps", 4, faults=faults).out
    with closing(sqlite3.connect(tmp_path / "sums.db")) as database:
        rows = database.execute("SELECT run_name, step, metrics FROM metrics ORDER BY step").fetchall()
    logged = [(name, step, json.loads(metrics)["train/reward"]) for name, step, metrics in rows]
    assert logged == [("first", line["step"], line["reward"]) for line in run.log()]


def log_in_as_wandb_login_does(folder):
    """Only the start of the run is replaced, since that would call the service."""
    import wandb

    offline_wandb(folder)
    del os.environ["WANDB_API_KEY"], os.environ["WANDB_MODE"]
    os.environ.update(NETRC=str(folder / "netrc"), WANDB_BASE_URL="http://127.0.0.1:9")
    (folder / "netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {'k' * 40}\n")

    def record(metrics=None, **options):
        with (folder / "calls.jsonl").open("a") as file:
            print(json.dumps(options | (metrics or {})), file=file)

    wandb.init = lambda **_: Mock(log=record, finish=record)


def recorded_calls(folder):
    return list(read_log(folder / "calls.jsonl"))


@pytest.mark.launches
def test_a_key_that_wandb_login_has_stored_is_used(toy, tmp_path):
    output = toy(report_to=["wandb"], max_steps=1).train(faults=[partial(log_in_as_wandb_login_does, tmp_path)]).out
    assert "Warning" not in output and recorded_calls(tmp_path)[-1] == {"exit_code": 0}


@pytest.mark.launches
def test_wandb_gets_each_step_at_once_and_a_crash_as_a_failure(toy, tmp_path):
    run = toy(report_to=["wandb"], callbacks=[f"{TOY_CALLBACKS}:RaiseAtStep2"])
    run.train(code=2, faults=[partial(log_in_as_wandb_login_does, tmp_path)])
    *steps, end = recorded_calls(tmp_path)
    # W&B holds back a row that is logged with `step=`.
    assert [(line.get("global_step"), "step" in line) for line in steps] == [(1, False), (2, False)]
    assert end == {"exit_code": 1}


def open_a_wandb_run(folder):
    import wandb

    offline_wandb(folder)
    run = wandb.init(dir=folder)
    run.finish = lambda **_: print("The script's run was finished.")
    run.log = lambda metrics: print("The script's run got step", metrics["global_step"])


@pytest.mark.launches
def test_a_wandb_run_that_the_script_has_opened_is_used_and_left_open(toy, tmp_path):
    output = toy(report_to=["wandb"], max_steps=1).train(faults=[partial(open_a_wandb_run, tmp_path)]).out
    assert "run got step 1" in output and "was finished" not in output.partition("Report:")[0]


def break_trackers():
    os.environ["NETRC"] = os.devnull
    os.environ.pop("WANDB_API_KEY", None)
    os.environ.pop("WANDB_MODE", None)
    trackers.TensorBoard.log = lambda *_: 1 / 0


@pytest.mark.launches
def test_a_failing_tracker_warns_once_and_the_run_goes_on(toy):
    run = toy(report_to=["tensorboard", "wandb"])
    output = run.train(faults=[break_trackers]).out
    assert output.count("tensorboard failed") == output.count("set WANDB_API_KEY") == 1 and len(run.log()) == 3
