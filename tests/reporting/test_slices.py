"""Metrics for each value of a column, and rewards that leave other tasks' rows alone."""

import io
import random
from dataclasses import replace

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo.config.recipe import Config
from grpo.console import Console
from grpo.reporting.health import HealthWarnings
from grpo.reporting.report import render_report
from grpo.rollout.metrics import slice_metrics
from grpo.types import NumericsState, ScaleState, StepResult, TrainState
from tests.support.launch import TOY_REWARDS
from tests.support.tiny import toy_rows, write_rows
from tests.support.written_runs import make_group, make_rollout, write_learning_run


def test_each_value_gets_its_own_means_and_a_row_without_one_is_in_none():
    truncated = replace(make_rollout("the sum of", own=3.0), finish_reason="length")
    flat, varied = [make_rollout("a", own=1.0)] * 2, [make_rollout("a", own=1.0), truncated]
    values = [(flat, 1), (varied, 1.0), (flat, "x/y\n"), (varied, None), (varied, ""), (varied, float("nan"))]
    metrics = slice_metrics([make_group("q", rollouts, level=value) for rollouts, value in values], "level")
    names = ["reward", "rewards/own", "completion_length", "truncated", "flat_groups"]
    expected = {"level=1": [1.5, 1.5, (3 + len(truncated.loss_mask)) / 4, 0.25, 0.5], "level=x/y": [1, 1, 1, 0, 1]}
    assert metrics == {f"{key}/{name}": own[index] for key, own in expected.items() for index, name in enumerate(names)}


@pytest.mark.parametrize(
    ("column", "message"),
    [("n", "more than 50 different values"), ("Task", "Did you mean 'task'"), ("text", "more than 100 characters")],
)
def test_a_column_that_cannot_name_metrics_is_refused(toy, tmp_path, column, message):
    rows = [row | {"task": "a", "text": "a" * 101} for row in toy_rows(60)]
    assert message in toy(data=write_rows(tmp_path / "rows.jsonl", rows)).refusal("--group_metrics_by", column)


def test_a_mixture_is_split_by_source_unless_that_is_turned_off():
    mixture = [{"path": "a.jsonl"}, {"path": "b.jsonl"}]
    asked = [(mixture, None), (mixture, "false"), (mixture, "level"), ("a.jsonl", None)]
    columns = [Config(model="m", data=data, group_metrics_by=column).slice_column for data, column in asked]
    assert columns == ["data_source", None, "level", None]


def warnings_of(steps, **settings):
    """`steps` has for each group its task, and the rewards that score it."""
    console, state = Console(io.StringIO()), TrainState(NumericsState(ScaleState(1)))
    health = HealthWarnings(console, state, Config(model="m", data="d", precision="fp32", **settings), folder=None)
    for step, groups in enumerate(steps, 1):
        made = [
            make_group("q", [make_rollout("a", **dict.fromkeys("abc") | dict.fromkeys(names, 1.0))], task=task)
            for task, names in groups
        ]
        health.on_step_end(StepResult(step, made, {"policy_lag": 1, "update_kl": None}))
    health.on_end("final")
    return console.stream.getvalue()


@pytest.mark.parametrize("tasks", [["ac", "bc"], ["abc", "c"]])
@pytest.mark.parametrize("column", [None, "task"])
def test_none_for_another_tasks_rows_raises_no_alarm(tasks, column):
    rng = random.Random(0)
    assert not warnings_of(
        [[(own, own) for own in rng.choices(tasks, k=2)] for _ in range(99)], group_metrics_by=column
    )


def test_nor_does_a_curriculum_but_a_reward_that_stops_or_never_answers_does():
    first = [[("first", "ac")] * 4] * 20
    assert not warnings_of(first + [[("second", "bc")] * 4] * 20)
    assert "'a' left 100% of step 21 unscored" in warnings_of(first + [[("first", "c")] * 4])
    assert "'b' returned None for every completion" in warnings_of(first)


def test_the_report_compares_functions_where_the_totals_are_different_sums(tmp_path):
    def report(name, weights):
        write_learning_run(
            tmp_path / name, steps=2, rewards=["a", "b"], reward_weights=weights, group_metrics_by="task"
        )
        return render_report([tmp_path / "plain", tmp_path / name])

    report("plain", None)
    same, other = report("same", [1, 1]), report("other", [1, 0.5])
    assert "weigh their rewards differently" not in same and same.count("<figcaption>reward<") == 3
    assert "0.5 &times; style" in other and "<figcaption>reward<" not in other and "<figcaption>Held-out" not in other
    assert "Held-out reward, sampled<" in same and "Held-out reward (sampled)<" in same
    assert other.count("<figcaption>rewards/style<") == 4 and "other: task=sql" in other


@pytest.mark.launches
def test_a_mixtures_sources_are_apart_in_the_logs_the_tracker_and_the_report(toy, toy_data):
    data = [{"path": toy_data, "name": name, "weight": 1} for name in ("sums", "sql/v2")]
    rewards = [f"{TOY_REWARDS}:{name}" for name in ("scatter", "flat_on_even_rows")]
    run = toy(data=data, rewards=rewards, eval_fraction=0.3, report_to=["tensorboard"])
    output = run.train(ranks=2).out
    for log, table in (("metrics", "rollouts"), ("eval", "eval_rollouts")):
        rows = pd.read_parquet(run.path / table)
        rows = rows[~rows.greedy] if log == "eval" else rows
        for (step, source), own in rows.groupby(["step", "data_source"]):
            [line] = [line for line in run.log(log) if line["step"] == step]
            for key, column in {
                "reward": "reward",
                "rewards/scatter": "rewards/scatter",
                "completion_length": "length",
            }.items():
                assert line[f"data_source={source}/{key}"] == pytest.approx(own[column].mean())
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/data_source=sums/flat_groups")
    assert [event.value for event in events] == run.column("data_source=sums/flat_groups")
    assert "eval at step 0: reward (sampled) " in output
    assert "  data_source=sql/v2: reward" in output and "data_source=sql/v2" in (run.path / "report.html").read_text()
