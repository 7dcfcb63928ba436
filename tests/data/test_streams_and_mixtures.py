"""Streams, mixtures, curricula and named held-out sets."""

import gc
import itertools
import json
import random
import tracemalloc
from collections import Counter
from dataclasses import asdict
from functools import partial

import datasets
import pytest
import torch

from grpo.data import stream
from grpo.errors import InputError, StreamError
from grpo.types import Cursor
from tests.data.test_dataset import load
from tests.episodes.conftest import TOYS
from tests.kill_at_random import kill_and_resume
from tests.support import faults
from tests.support.launch import ALONE, TOY_REWARDS, assert_identical
from tests.support.tiny import toy_rows, write_rows
from tests.support.toy_episodes import save_caller


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, count=None, make=lambda n: {"prompt": f"row {n}", "n": n}):
        self.count, self.make, self.read = count, make, 0

    def __iter__(self):
        for n in itertools.islice(itertools.count(), self.count):
            self.read += 1
            yield self.make(n)


def take(data, counts, cursor=Cursor()):  # noqa: B008
    """Return each step's rows, and the cursor after it as a checkpoint holds it."""
    steps = []
    for count in counts:
        examples, cursor = data.take(cursor, count, (0,), ALONE)
        cursor = Cursor(**json.loads(json.dumps(asdict(cursor))))
        steps.append(([example.row for example in examples.values()], cursor))
    return steps


def numbers(steps):
    return [row["n"] for rows, _ in steps for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_any_data_goes_on_from_any_cursor_as_if_it_had_not_stopped(seed, monkeypatch):
    monkeypatch.setattr(stream, "SHUFFLED_ROWS", 5)
    rng = random.Random(seed)

    def with_gaps(n):
        return {"prompt": "" if n % 5 == 3 else f"row {n}", "n": n}

    kinds = [lambda: Rows(rng.randint(1, 14), with_gaps), lambda: Rows(None, with_gaps), lambda: toy_rows(5)]
    parts = [{"path": rng.choice(kinds)(), "weight": rng.uniform(0.1, 3)} for _ in range(3)]
    make = partial(load, parts if seed % 2 else kinds[seed % 4 // 2](), max_steps=1, shuffle_dataset=seed < 6)
    counts = [rng.randint(1, 6) for _ in range(12)]
    whole = take(make(), counts)
    assert all(rows for rows, _ in whole)
    for stop in range(1, 12):
        assert take(make(), counts[stop:], whole[stop - 1][1]) == whole[stop:]


def test_a_stream_is_read_once_as_it_is_needed_and_is_shuffled_in_blocks():
    data = load(rows := Rows(), max_steps=1)
    assert rows.read == 200 and data.source.size is None
    taken = numbers(take(data, [8] * 125))
    assert sorted(taken) == list(range(1000)) != taken and rows.read == 200 + 2000
    assert numbers(take(load(rows := Rows(), max_steps=1, shuffle_dataset=False), [3, 3])) == list(range(6))
    assert rows.read == 200 + 7


@pytest.mark.slow
def test_a_streams_memory_does_not_grow_with_the_rows_that_it_has_read():
    data, cursor, held = load(Rows(), max_steps=1), Cursor(), []
    tracemalloc.start()
    for _ in range(4):
        cursor = take(data, [100] * 20, cursor)[-1][1]
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[3] - held[1] < 4 * 4000, "under 4 bytes for each of 4,000 rows"


def test_a_finite_stream_has_epochs_and_without_max_steps_is_read_whole(capsys):
    def rows():
        yield from toy_rows(7)

    dataset = datasets.IterableDataset.from_generator(rows)
    steps = take(load(dataset, max_steps=9), [3] * 4)
    assert [(len(rows), cursor.epoch) for rows, cursor in steps] == [(3, 0), (3, 0), (1, 1), (3, 1)]
    assert load(dataset).source.size == 7 and "whole stream is read first" in capsys.readouterr().out


def test_a_streams_held_out_rows_are_never_trained_on():
    data = load(Rows(None, lambda n: {"prompt": f"row {n % 300}", "n": n}), max_steps=1, eval_fraction=0.5)
    held, trained = {example.row["n"] % 300 for example in data.held_out}, numbers(take(data, [600]))
    assert len(held) == 100 and not held & {n % 300 for n in trained} and len(trained) == 600


def test_a_stream_that_fails_or_changes_says_so():
    with pytest.raises(StreamError, match="(?s)stream failed.*ZeroDivisionError"):
        take(load(Rows(None, lambda n: {"prompt": f"{1 / (n - 500)}"[:5]}), max_steps=1), [1])
    with pytest.raises(StreamError, match="row 501 has no 'prompt'"):
        take(
            load(Rows(None, lambda n: {"prompt" if n < 500 else "text": "a"}), max_steps=1, shuffle_dataset=False),
            [501],
        )
    [(_, cursor)] = take(load(Rows(), max_steps=1), [3])
    with pytest.raises(StreamError, match="not the one that the run read"):
        take(load(Rows(None, lambda n: {"prompt": "other"}), max_steps=1), [1], cursor)
    with pytest.raises(InputError, match="an iterator cannot"):
        load(iter(toy_rows()), max_steps=1, dataset_streaming=True)


def test_ignore_data_skip_restarts_a_stream_that_differs_only_after_its_first_rows():
    def later(n):
        return {"prompt": f"row {n}" + "!" * (n > 250), "n": n}

    settings = {"max_steps": 9, "shuffle_dataset": False}
    [(_, cursor)] = take(load(Rows(), **settings), [300])
    assert numbers(take(load(Rows(None, later), ignore_data_skip=True, **settings), [2], cursor)) == [0, 1]
    assert numbers(take(load(Rows(), ignore_data_skip=True, **settings), [2], cursor)) == [300, 301]


def test_every_step_of_a_mixture_has_the_weights_shares():
    parts = [{"path": toy_rows(5), "name": "few", "weight": 3}, {"path": toy_rows(40), "name": "many", "weight": 1}]
    steps = take(load(parts), [8] * 5)
    assert all(Counter(row["data_source"] for row in rows) == {"few": 6, "many": 2} for rows, _ in steps)
    assert Counter(row["n"] for rows, _ in steps for row in rows if row["data_source"] == "few") == dict.fromkeys(
        range(5), 6
    )


def test_without_weights_an_epoch_of_a_mixture_takes_each_row_once(tmp_path):
    own = [{"prompt": "a", "n": 9, "data_source": "mine", "extra": 1}]
    data = load([{"path": write_rows(tmp_path / "sums.jsonl", toy_rows(6))}, {"path": own}])
    for rows, cursor in take(data, [100] * 3):
        assert sorted((row["data_source"], row["n"], row["extra"]) for row in rows) == [
            ("mine", 9, 1),
            *(("sums", n, None) for n in range(6)),
        ]
        assert cursor.is_between_epochs


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"name": "a", "weight": 1}, "Two sources"),
        ({}, "some have none"),
        ({"weight": 0}, "Source 2.*greater than 0"),
        ({"wieght": 1}, "Did you mean 'weight'"),
        ({"path": [{"prompt": ""}], "name": "b", "weight": 1}, "No row of b can be used"),
    ],
)
def test_a_faulty_mixture_is_refused(second, message):
    with pytest.raises(InputError, match=message):
        load([{"path": toy_rows(), "name": "a", "weight": 1}, {"path": toy_rows()} | second])


@pytest.mark.parametrize("key", ["prompts_per_step", "warm_start_rows_per_step"])
def test_a_step_that_a_stream_would_never_fill_is_refused_before_a_row_is_read(key):
    settings = {"max_steps": 1, "warm_start_steps": 1, key: 10**12}
    for data in (rows := Rows(), [{"path": toy_rows()}, {"path": rows}]):
        with pytest.raises(InputError, match=f"{key} is 1000000000000"):
            load(data, **settings)
    assert rows.read == 0 and load(toy_rows(), **settings).source.size == 7


def test_rows_with_a_column_path_are_no_mixture():
    assert load([{"prompt": "a", "path": "x.py"}]).example(0).row == {"prompt": "a", "path": "x.py"}


def test_each_named_held_out_set_is_read_unless_a_split_is_named():
    sets = {"train": toy_rows(3), "test": toy_rows(2)}
    both = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in sets.items()})
    for eval_data in (sets, both):
        assert load(toy_rows(), eval_data=eval_data).sets == {"train": range(3), "test": range(3, 5)}
    assert len((data := load(toy_rows(), eval_data=both, dataset_test_split="test")).held_out) == 2 and not data.sets


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["stream", "mixture"])
def test_a_stream_and_a_mixture_that_are_killed_at_random_resume_bit_for_bit(tmp_path, kind):
    settings = {"dataset_streaming": True}
    if kind == "mixture":
        few, many = (write_rows(tmp_path / f"{count}.jsonl", toy_rows(count)) for count in (5, 9))
        settings = {"data": [{"path": few, "weight": 2}, {"path": many, "weight": 1}]}
    kill_and_resume(tmp_path, 3, **settings)


@pytest.mark.launches
def test_a_mixture_of_streams_is_the_same_on_any_number_of_ranks_and_its_sets_are_evaluated(toy, tmp_path, toy_data):
    other = write_rows(tmp_path / "other.jsonl", toy_rows(2))
    flags = ["--data", json.dumps({"path": toy_data, "weight": 2}), json.dumps({"path": other, "weight": 1})]
    settings = {"dataset_streaming": True, "eval_data": {"all": toy_data, "two": other}, "learning_rate": 0}
    one, two = toy("one", **settings), toy("two", **settings)
    assert "toy 66.7%" in one.train(*flags).out
    two.train(*flags, ranks=2)
    rows = [[(line["row"], line["completion"]) for line in run.log("samples")] for run in (one, two)]
    assert rows[0] == rows[1] and {row.partition(":")[0] for row, _ in rows[0]} == {"toy", "other"}
    line = two.log("eval")[-1]
    assert 9 * line["reward"] == pytest.approx(7 * line["all_reward"] + 2 * line["two_reward"])


@pytest.mark.launches
def test_rows_without_tools_or_an_environment_stand_beside_rows_with_them(toy, tmp_path, toy_data):
    columns = {"talk": {"environment": "chatty"}, "sums": {}, "plain": {"tools": []}}
    run = toy(
        model=save_caller(tmp_path / "model"), tools=[f"{TOYS}:add"], environment_factory={"chatty": f"{TOYS}:Chatty"},
        data=[{"path": toy_data, "name": name, "fill_columns": own} for name, own in columns.items()],
        callbacks=[f"{TOYS}:RecordEpisodes"], max_steps=1, max_completion_length=60, num_generations=16,
    )  # fmt: skip
    run.train(ranks=2)
    talk, sums, plain = run.groups()
    assert all(rollout["rewards"]["Chatty"] is not None for rollout in talk)
    assert all(rollout["rewards"]["Chatty"] is None for rollout in sums + plain)
    calls = [sum(rollout["counts"]["tool_calls"] for rollout in group) for group in (sums, plain)]
    assert calls[0] > 0 == calls[1]


@pytest.mark.launches
def test_a_run_goes_on_with_other_data_only_when_it_is_told_to(toy, tmp_path):
    run = toy(max_steps=2, shuffle_dataset=False, logging_steps=1)
    run.train()
    harder = write_rows(tmp_path / "harder.jsonl", toy_rows(20))
    assert "--ignore_data_skip --start_step 2" in run.refusal("--resume", "--data", harder)
    run.settings["data"] = harder
    kill = partial(faults.before_step, 3, faults.kill_at_once)
    run.train("--resume", "--ignore_data_skip", "--start_step", 2, faults=[kill], code=-9)
    run.train("--resume")
    rows = [line["row"] for line in run.log("samples")[::8]]
    assert rows == ["toy.jsonl line 1", "toy.jsonl line 4", "harder.jsonl line 1", "harder.jsonl line 4"]
    assert json.loads((run.path / "checkpoint-4" / "state.json").read_text())["progress"]["updates"] == 4
    write_rows(tmp_path / "harder.jsonl", toy_rows(21))
    assert "has changed" in run.refusal("--resume")


@pytest.mark.launches
def test_a_run_folder_can_be_the_starting_model(toy, trained):
    run = toy(model=str(trained().path), max_steps=1, learning_rate=0, rewards=[f"{TOY_REWARDS}:letters"])
    run.train()
    assert_identical(run.tensors(1, ["model"]), trained().tensors(3, ["model"]))
