"""The Parquet files of rollouts."""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets
import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from grpo.checkpoint import rollout_files
from grpo.checkpoint.rollout_files import RolloutFiles
from grpo.errors import InputError
from tests.episodes.conftest import TOYS
from tests.support import faults
from tests.support.launch import TOY_REWARDS, grpo
from tests.support.tiny import toy_rows, write_rows
from tests.support.toy_episodes import save_caller
from tests.support.written_runs import WrittenRun, make_group, make_rollout


def rows_of(folder):
    return [row for path in sorted(folder.iterdir()) for row in pq.read_table(path).to_pylist()]


def pair(**columns):
    return [make_group("q", [make_rollout("a b", own=1.0), make_rollout("月", own=None)], **columns)]


def test_pandas_duckdb_and_datasets_open_files_whose_columns_came_and_changed_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout_files, "FULL_FILE_BYTES", 0)
    steps = [{"n": 1, "answer": None}, {"n": 2.5, "answer": 7}, {"n": 3, "answer": "x", "late": True}, {}]
    for step, columns in enumerate(steps, 1):
        WrittenRun(tmp_path).step(step, pair(**columns))  # each is a resume
    folder = tmp_path / "rollouts"
    opened = datasets.load_dataset("parquet", data_dir=str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    assert opened["n"][::2] == [1, 2.5, 3, None] and opened["answer"][::2] == [None, "7", "x", None]
    assert pd.read_parquet(folder)["late"].count() == 2 and len(list(folder.iterdir())) == 4
    assert duckdb.sql(f"SELECT sum(n), count(\"rewards/own\") FROM '{folder}/*.parquet'").fetchall() == [(13, 4)]


def test_a_row_has_the_datas_plain_columns_under_names_that_clash_with_nothing(tmp_path):
    columns = {"Reward": 5, "tests": [1, {"a": "月"}], "huge": 10**30, "score": np.float32(0.5), "broken": "a\ud800"}
    WrittenRun(tmp_path).step(1, pair(image=object(), nothing=float("nan"), **columns))
    row = rows_of(tmp_path / "rollouts")[0]
    assert (row["input_Reward"], row["reward"], row["score"], row["broken"], row["nothing"]) == (5, 1, 0.5, "a?", None)
    assert (json.loads(row["tests"]), row["huge"]) == ([1, {"a": "月"}], str(10**30)) and "image" not in row


def test_a_prompt_and_a_large_column_are_stored_once_for_a_group(tmp_path):
    rng = random.Random(0)
    large = [rng.randbytes(1_500_000).hex() for _ in range(3)]
    groups = [make_group("q", [make_rollout("a", own=1)] * 16, document=text) for text in large[:2]]
    groups[0].example.row["prompt"].insert(0, {"role": "system", "content": large[2]})
    WrittenRun(tmp_path).step(1, groups)
    [path] = (tmp_path / "rollouts").iterdir()
    assert path.stat().st_size < 1.2 * 3 * 1_500_000 and rows_of(path.parent)[-1]["document"] == large[1]


@pytest.mark.parametrize("seed", range(4))
def test_cutting_back_and_going_on_gives_the_unbroken_runs_files(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(rollout_files, "FULL_FILE_BYTES", 2200)
    steps = {step: pair(text=rng.randbytes(rng.randint(1, 300)).hex()) for step in range(1, 13)}
    whole, broken, kept = WrittenRun(tmp_path / "whole"), WrittenRun(tmp_path / "broken"), rng.randrange(12)
    for step, groups in steps.items():
        whole.step(step, groups), broken.step(step, groups)
    RolloutFiles(broken.path / "rollouts").cut_after(kept)
    assert [row["step"] for row in rows_of(broken.path / "rollouts")[::2]] == list(range(1, kept + 1))
    for step in range(kept + 1, 13):
        WrittenRun(broken.path).step(step, steps[step])
    first, second = ({path.name: path.read_bytes() for path in run.path.glob("rollouts/*")} for run in (whole, broken))
    assert first == second and 1 < len(first) < 12


def test_a_write_that_fails_leaves_the_earlier_steps_and_nothing_else(tmp_path, monkeypatch):
    (run := WrittenRun(tmp_path)).step(1, pair())

    def fill_the_disk(table, file, **_):
        file.write(b"PAR1")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pq, "write_table", fill_the_disk)
    with pytest.raises(Exception, match="Cannot write .*rollouts.*No space"):
        run.step(2, pair())
    assert [row["step"] for row in rows_of(tmp_path / "rollouts")] == [1, 1]


def test_a_users_files_are_never_removed(tmp_path):
    WrittenRun(tmp_path).step(1, pair())
    folder = tmp_path / "rollouts"
    for name in ("mine.parquet", "steps-from-00000009.parquet"):
        pd.DataFrame({"step": [9]}).to_parquet(folder / name)
    with pytest.raises(InputError, match="00000009.parquet is damaged, or was not written by this trainer"):
        RolloutFiles(folder).cut_after(0)
    (folder / "steps-from-00000009.parquet").unlink()
    RolloutFiles(folder).cut_after(0)
    assert [path.name for path in folder.iterdir()] == ["mine.parquet"]


def test_text_leaves_out_the_tokens_and_a_failure_is_kept(tmp_path):
    failed = replace(make_rollout("a", judge=None), reward=None, failures={"judge": "timed out"}, extras={"why": "x"})
    WrittenRun(tmp_path, save_rollouts="text").step(1, [make_group("q", [failed])])
    [row] = rows_of(tmp_path / "rollouts")
    assert not {"completion_ids", "completion_mask", "logprobs"} & row.keys() and row["length"] == 1
    assert (json.loads(row["failures"]), row["reward"], row["extras/why"]) == ({"judge": "timed out"}, None, "x")


@pytest.mark.launches
@pytest.mark.smoke
def test_every_episode_of_two_ranks_is_stored_as_it_was_trained_on(toy, tmp_path, toy_data):
    run = toy(
        model=save_caller(tmp_path / "caller"), tools=[f"{TOYS}:add"], environment_factory=f"{TOYS}:Chatty",
        max_turns=4, callbacks=[f"{TOYS}:RecordEpisodes"], max_completion_length=120, max_steps=2, logging_steps=9,
        eval_data={"a": toy_data, "b": toy_data}, max_eval_rows=2, num_generations_eval=2,
    )  # fmt: skip
    run.train(ranks=2, stage=3)
    rows, trained = rows_of(run.path / "rollouts"), [rollout for group in run.groups() for rollout in group]
    assert [(row["step"], row["group"], row["sample"]) for row in rows] == list(np.ndindex(3, 3, 4))[12:]
    for row, rollout in zip(rows[12:], trained, strict=True):
        assert (row["completion_ids"], row["completion_mask"]) == (rollout["completion_ids"], rollout["loss_mask"])
        assert row["logprobs"] == pytest.approx(rollout["sampler_logprobs"]) and row["prompt"].endswith(f"({row['n']})")
        assert (row["advantage"], row["rewards/Chatty"]) == (rollout["advantage"], rollout["rewards"]["Chatty"])
        calls = [json.loads(message["tool_calls"] or "null") for message in row["messages"]]
        assert calls == [message.get("tool_calls") for message in rollout["messages"]]
    assert any(row["tool_calls"] for row in rows[12:])
    held_out = pd.read_parquet(run.path / "eval_rollouts").groupby(["step", "eval_set", "greedy"]).reward.mean()
    for line in run.log("eval"):
        expected = [line[key] for key in ("a_reward", "a_greedy_reward", "b_reward", "b_greedy_reward")]
        assert held_out[line["step"]].tolist() == pytest.approx(expected)


@pytest.mark.launches
def test_a_resume_cuts_the_rollouts_back_also_in_a_new_folder(toy, tmp_path):
    run = toy(max_steps=4, save_steps=2, eval_fraction=0.3, eval_steps=1, lora_rank=2)
    run.train()
    expected = [rows_of(run.path / name) for name in ("rollouts", "eval_rollouts")]
    run.train("--resume", run.path / "checkpoint-2", "--output_dir", tmp_path / "new")
    stop = partial(faults.before_step, 3, stop_at_once)
    run.train("--resume", run.path / "checkpoint-2", faults=[stop], code=None)
    assert {row["step"] for row in rows_of(run.path / "rollouts")} == {1, 2}
    run.train("--resume")
    for folder in (run.path, tmp_path / "new"):
        assert [rows_of(folder / name) for name in ("rollouts", "eval_rollouts")] == expected
    (unsaved := toy("unsaved")).train("--save_rollouts", "none")
    assert not list(unsaved.path.glob("*rollout*")) and unsaved.log("samples")


def stop_at_once(engines):
    raise SystemExit(9)


@pytest.mark.launches
def test_grpo_eval_splits_its_figures_and_writes_its_completions(tiny_model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [row | {"task": "ab"[row["n"] % 2]} for row in toy_rows()])
    command = ["eval", "--model", tiny_model, "--data", data, "--rewards", f"{TOY_REWARDS}:scatter", "--pass_at_k", 2]
    command += ["--max_completion_length", 5, "--output", tmp_path / "figures.json", "--group_metrics_by", "task"]
    grpo(tmp_path, *command, "--rollouts", tmp_path / "all.parquet")
    figures, table = (
        json.loads((tmp_path / "figures.json").read_text())["systems"],
        pd.read_parquet(tmp_path / "all.parquet"),
    )
    assert len(table) == 7 * 3 and set(table.system) == {tiny_model} and table.logprobs.map(len).equals(table.length)
    for task, mean in table[table.greedy].groupby("task").reward.mean().items():
        own = figures[tiny_model][f"task={task}/greedy_reward"]
        assert own["low"] < own["value"] == pytest.approx(mean) and own["value"] < own["high"]
    assert not any("unscored" in name for name in figures[tiny_model])
    assert "exists already" in grpo(tmp_path, *command, "--rollouts", data, code=2).err
    assert "Did you mean 'task'" in grpo(tmp_path, *command[:-1], "tasks", code=2).err


def test_a_large_shared_column_does_not_keep_a_file_open(tmp_path):
    run = WrittenRun(tmp_path)
    for step in range(1, 9):
        run.step(step, [make_group("q", [make_rollout("so", a=1.0)] * 64, schema="x" * 45_000)])
    assert len(list(tmp_path.glob("rollouts/*"))) == 3


def test_a_folder_with_nothing_but_stored_rollouts_is_not_written_to(tmp_path):
    (run := WrittenRun(tmp_path)).step(1, [make_group("q", [make_rollout("so", a=1.0)])])
    for path in filter(Path.is_file, tmp_path.iterdir()):
        path.unlink()
    with pytest.raises(InputError, match="rollouts"):
        run.folder.refuse_if_used(restartable=True)
