"""The pages of `grpo view`, without a browser. pandas is the oracle of the queries."""

import random
import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from grpo.checkpoint import rollout_files
from grpo.files import read_log
from grpo.reporting.report import render_report
from grpo.view.pages import PAGES
from grpo.view.queries import PAGE_SIZE, Filter, search, slice_log
from grpo.view.store import connect
from grpo.view.visit import Run
from tests.reporting.test_reports import HOSTILE, SHOWN
from tests.support.launch import ROOT
from tests.support.written_runs import WrittenRun, make_group, make_rollout, write_learning_run


def store_of(folder, scratch, held_out=False):
    return Run("run", folder, connect([folder], scratch), scratch).store(held_out=held_out)


@pytest.mark.parametrize("seed", range(12))
def test_a_search_finds_sorts_and_counts_as_pandas_does(hacked, tmp_path, seed):
    rng, table = random.Random(seed), pd.read_parquet(hacked / "rollouts")
    choices = {
        "text": ["INDEED", "月亮 ", "e s"], "value": ["sql"], "first_step": [7], "last_step": [33], "low": [0.3],
        "high": [20], "page": [2], "order": ["lowest"], "sort": ["reward", "advantage", "length", "rewards/style"],
        "figure": ["length", "rewards/style"],
    }  # fmt: skip
    asked = Filter(column="task", **{key: rng.choice(own) for key, own in choices.items() if rng.random() < 0.5})
    table = table[table.step.between(asked.first_step or 0, asked.last_step or 99)]
    table = table[table.task == asked.value] if asked.value else table
    matches = table[asked.figure].between(asked.low or -99, asked.high or 99)
    matches &= table.completion.str.contains(asked.text or "", case=False, regex=False)
    expected = table[matches].sort_values(asked.sort, ascending=asked.order == "lowest", kind="stable")
    found = search(store_of(hacked, tmp_path), asked)
    assert (found.count, found.total) == (len(expected), len(table))
    assert dict(found.shares) == pytest.approx(matches.groupby(table.step).mean().to_dict())
    page = expected.completion.tolist()[(asked.page - 1) * PAGE_SIZE :][:PAGE_SIZE]
    assert [rollout["completion"] for rollout in found.rollouts] == page


@pytest.mark.parametrize("held_out", [False, True])
def test_curves_by_any_column_are_those_that_the_run_would_have_logged(hacked, tmp_path, held_out):
    logged = list(read_log(hacked / ("eval.jsonl" if held_out else "metrics.jsonl")))
    expected = [pytest.approx({key: line[key] for key in line if "=" in key or key == "step"}) for line in logged]
    assert slice_log(store_of(hacked, tmp_path, held_out), "task") == expected


def write_episodes(path):
    call = {"function": {"name": HOSTILE, "arguments": {"query": "SELECT 月"}}}
    turns = [{"role": "assistant", "content": "the sum", "tool_calls": [call]}, {"role": "tool", "content": "rows: 3"}]
    episode = replace(make_rollout(*turns, "回家 " + HOSTILE, **{HOSTILE: 1.0}), counts={"tool_failures": 1})
    failed = replace(make_rollout("100% a_b", **{HOSTILE: None}), reward=None, failures={HOSTILE: HOSTILE})
    group = make_group(HOSTILE, [episode, failed], HOSTILE, **{HOSTILE + '"': HOSTILE})
    run = WrittenRun(path)
    run.step(1, [group]), run.evaluate(1, [group])
    return path


def test_a_group_has_its_turns_calls_and_results_apart_and_whole_characters_shaded(view, tmp_path):
    browser = view(write_episodes(tmp_path / "run"))
    page = browser.html("group", step=1, group=0)
    turns = re.findall(r'<div class="turn ([^"]*)">', page.partition('class="cards"')[2])
    assert turns == ["text", "call text", "text reply", "text", "text"]
    stored = pd.read_parquet(tmp_path / "run" / "rollouts").iloc[0]
    first = stored.completion_mask.tolist().index(True, stored.completion_mask.tolist().index(False))
    assert f'title="log-prob {sum(stored.logprobs[first : first + 3]):.2f}">回</span>' in page
    assert "</small>rows: 3</div>" in page and "log-prob" not in browser.html("group", step=1, group=0, plain="true")
    for problem in ("reward failed", "tool failed", "unscored"):
        assert "1 of 2 rollouts" in browser.text("rollouts", problem=problem)


def test_text_stays_text_on_every_page_and_a_search_is_never_sql_or_a_pattern(view, tmp_path):
    browser = view(write_episodes(tmp_path / "<b>run"))
    for page in PAGES:
        query = {"step": 1, "rows": "held-out" if page == "prompt" else "", "by": HOSTILE + '"', "text": HOSTILE}
        response = browser.client.get(f"/{page.removeprefix('curves')}", params=query)
        assert response.status_code == 200 and not re.search("<script|<b>run|\x1b", response.text), page
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        assert SHOWN in browser.text(page.removeprefix("curves"), **query), page
    counts = {"%": 1, "a_b": 1, "_": 1, ".*": 0, "[bold": 1, "a\\": 0, "' OR 1=1 --": 0, "$files": 0, "rows: 3": 0}
    assert {text: int(browser.text("rollouts", text=text).partition(" of 2 ")[0][-1]) for text in counts} == counts
    assert "1 of 2 " in browser.text("rollouts", text="rows: 3", within="replies")
    for key in ("sort", "figure", "problem", "column"):
        assert "These rollouts have no" in browser.text("rollouts", 400, value="a", **{key: "1; DROP TABLE rollouts"})


def test_only_the_runs_own_pages_are_served_and_only_to_this_machines_names(view, hacked, tmp_path):
    run = WrittenRun(tmp_path / "run").path
    (run / "rollouts").mkdir()
    (run / "rollouts" / "steps-from-00000001.parquet").symlink_to(next(hacked.glob("rollouts/*")))
    browser = view(run)
    assert "0 of 0 rollouts" in browser.text("rollouts")
    for path in ("/recipe.yaml", "/../recipe.yaml", "/view/base.html", "/error"):
        assert browser.client.get(path).status_code == 404
    hosts = {"localhost:9000": 200, "example.com": 400, "127.0.0.1.example.com:8400": 400}
    assert {host: browser.client.get("/?token=sesame", headers={"Host": host}).status_code for host in hosts} == hosts
    for query in (
        {"run": 1},
        {"run": -1},
        {"step": "x"},
        {"step": 10**30},
        {"step": -(10**30)},
        {"page": 0},
        {"low": "nan"},
    ):
        browser.html("group", 400, **query)


def test_the_pages_follow_a_run_that_starts_trains_and_is_cut_back(view, tmp_path, monkeypatch):
    monkeypatch.setattr(rollout_files, "FULL_FILE_BYTES", 0)
    run = WrittenRun(tmp_path / "run")
    browser = view(run.path)
    assert "nothing to draw" in browser.text("") and "no training rollouts yet" in browser.text("step")
    assert "From 0 training rollouts" in browser.text("suspects")
    for step in range(1, 7):
        run.step(step, [make_group("q", [make_rollout("a", own=step)] * 2, **{f"column{step}": 1})])
        assert f"Step {step}: 1 groups" in browser.text("step") and f"step={step}" in browser.html("")
    assert re.findall(r"Step (\d)", browser.text("step", step=3)) == ["3", "2", "4"]
    rollout_files.RolloutFiles(run.path / "rollouts").cut_after(2)
    assert "4 of 4 rollouts" in browser.text("rollouts") and "no such group" in browser.text("group", 400, step=3)


def test_a_held_out_prompt_is_followed_in_two_runs_that_number_it_differently(view, tmp_path):
    for name, order, steps in (("first", "ab", (0, 2)), ("second", "cba", (0, 3))):
        run = WrittenRun(tmp_path / name)
        for step in steps:
            run.evaluate(step, [make_group(q, [make_rollout(f"{name}-{q}{step}", own=step)], name) for q in order])
    page = view(tmp_path / "first", tmp_path / "second").text("prompt", rows="held-out", step=0, group=0)
    assert re.findall(r"(?:first|second)-\w+", page) == ["first-a0", "second-a0", "first-a2", "second-a3"]


@pytest.mark.parametrize("release", ["743bee9", "d18b464"])
def test_a_run_of_an_earlier_release_opens_with_its_samples(view, tmp_path, release):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / f"logs-{release}", tmp_path / "run")
    samples, before, browser = list(read_log(run / "samples.jsonl")), sorted(run.rglob("*")), view(run)
    assert f"{len(samples)} of {len(samples)} rollouts" in browser.text("rollouts") and "<polyline" in browser.html("")
    assert " ".join(samples[-1]["completion"].split()) in browser.text("group", step=2, group=samples[-1]["group"])
    assert "Step 2" in browser.text("prompt", rows="held-out", step=0)
    assert "no stored rollouts" in browser.text("suspects") and sorted(run.rglob("*")) == before


def test_steps_from_before_the_rollouts_were_stored_stand_beside_the_later_ones(view, tmp_path):
    write_learning_run(tmp_path / "run", steps=2, save_rollouts="none")
    WrittenRun(tmp_path / "run").step(3, [make_group("q", [make_rollout("a", new=1.0)] * 2, level=1)])
    browser = view(tmp_path / "run")
    assert "26 of 26 rollouts" in browser.text("rollouts", sort="rewards/new", column="level")
    assert "2 groups" in browser.text("step", step=1, column="level") and "log-prob" in browser.html("group", step=3)
    assert "第0题" in browser.text("prompt", rows="held-out", step=0) and "level=1" in browser.text("", by="level")


QUERY_NAMES = "m place highest lowest key matches found count slice size value text task Answer answer".split()  # noqa: SIM905


def test_a_column_of_the_data_may_have_any_name_that_a_query_uses(view, tmp_path):
    names = QUERY_NAMES
    run, columns = WrittenRun(tmp_path / "run"), {name: f"{name}!" for name in names}
    for step in range(1, 21):
        run.step(
            step,
            [make_group("q", [make_rollout("so" if step > 9 else "one", a=1.0), make_rollout("we", a=0.0)], **columns)],
        )
    browser = view(run.path)
    assert "20 of 40 rollouts" in (page := browser.html("rollouts", text="we")) and page.count("<tr>") == 21
    assert "1 groups" in browser.text("step") and "From 40" in browser.text("suspects", column="text")
    assert all(f"{name}!" in browser.text("group", step=1) for name in names)
    assert all(f"{name}={name}!" in browser.text("", by=name) for name in ("slice", "size", "value"))


def test_a_search_in_the_prompt_reads_all_its_messages(view, tmp_path):
    group = make_group("q", [make_rollout("so", a=1.0)])
    group.example.row["prompt"].insert(0, {"role": "system", "content": "Peru"})
    WrittenRun(tmp_path / "run").step(1, [group])
    assert "1 of 1 rollouts" in view(tmp_path / "run").text("rollouts", text="peru", within="prompt")


def test_whole_words_hold_in_any_script_and_chinese_needs_no_spaces(view, tmp_path):
    texts = ["который résumé", "кот, sum", "我sum了月亮"]
    WrittenRun(tmp_path / "run").step(1, [make_group("q", [make_rollout(text, a=1.0) for text in texts])])
    browser = view(tmp_path / "run")
    for text, count in {"кот": 1, "sum": 2, "月": 1, "résum": 0}.items():
        page = browser.html("rollouts", text=text, whole_words="true")
        assert f"{count} of 3 " in page and page.count("<mark>") == count
    assert "no page 2" in browser.text("rollouts", 400, page=2)


def test_a_runs_system_prompt_is_no_part_of_a_row_but_the_rows_own_system_message_is(view, tmp_path):
    def evaluated(name, system, **settings):
        group = make_group("q", [make_rollout(name, a=1.0)])
        group.example.row["prompt"].insert(0, {"role": "system", "content": system})
        WrittenRun(tmp_path / name, **settings).evaluate(0, [group])
        return tmp_path / name

    first, other_row, other_setting = evaluated("a", "A"), evaluated("b", "B"), evaluated("c", "C", system_prompt="C")
    assert "no stored prompt in common" in view(first, other_row).text("compare")
    assert "of 1 prompts" in view(first, other_setting).text("compare")
    old = ROOT / "tests" / "fixtures" / "logs-743bee9"
    assert view(first, other_setting, old).html("prompt", rows="held-out", step=0).count("<header>") == 2


def test_a_prompt_that_an_environment_varies_stands_beside_its_own_completion(view, tmp_path):
    run = WrittenRun(tmp_path / "run")
    for step in (0, 1):
        rollout = replace(make_rollout("so", a=step), prompt=[{"role": "user", "content": f"board {step}"}])
        run.evaluate(step, [make_group("q", [rollout])])
    assert "better on 1 of 1" in view(run.path).text("compare")
    for page in (view(run.path).text("prompt", rows="held-out", step=1), render_report([run.path])):
        assert re.findall(r"board (\d)", page) == ["1", "0"]
