import json
import random
from dataclasses import asdict
from functools import partial

import pytest

from grpo.checkpoint.format import _parse_cursor
from grpo.commands import check
from grpo.rollout.backlog import Backlog
from grpo.types import Cursor
from tests.support.launch import ALONE
from tests.support.tiny import toy_rows, write_rows


@pytest.fixture(params=["table", "stream", "mixture"])
def make_data(request, toy, tmp_path, monkeypatch):
    """Each call reads the data anew, as a resume does."""
    other = write_rows(tmp_path / "other.jsonl", toy_rows(4))
    run = toy(dataset_streaming=request.param != "table")
    if request.param == "mixture":
        run.settings["data"] = [{"path": run.settings["data"], "name": "a"}, {"path": other, "name": "b"}]
    plans, make_plan = [], check.make_plan
    monkeypatch.setattr(check, "make_plan", lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1])
    return lambda: run.check() or plans[-1].data


def take(data, cursor, count):
    return data.take(cursor, count, (0,), ALONE)


@pytest.mark.parametrize("seed", range(3))
def test_every_row_is_trained_once_in_time_whatever_finishes_first_and_wherever_it_resumes(make_data, seed):
    rng, steps, data = random.Random(seed), 25, make_data()
    size, staleness = rng.randint(1, 4), rng.randint(2, 5)
    expected, ends, cursor = [], [], Cursor()
    for _ in range(steps):
        examples, cursor = take(data, cursor, size)
        expected, ends = expected + [example.location for example in examples.values()], [*ends, cursor]

    trained, cursor, backlog, overtaken = [], Cursor(), None, 0
    for version in range(steps - 3):
        if backlog is None or rng.random() < 0.15:
            data, cursor = make_data(), _parse_cursor(json.loads(json.dumps(asdict(cursor))))
            backlog, running, finished = Backlog(cursor, partial(take, data, count=1)), [], set()
        sizes = [size] * min(staleness, steps - version)
        running += [entry.key for entry in backlog.fill(sizes, deadline=version + staleness)]
        while (entries := backlog.pop(finished, version)) is None:
            finished.add(running.pop(rng.choice([-1, rng.randrange(len(running))])))  # it fails if none is left
        assert all(entry.key in finished and entry.deadline >= version for entry in entries.values())
        trained, cursor = trained + [entry.example.location for entry in entries.values()], backlog.cursor
        overtaken += bool(cursor.postponed)
        assert (cursor.epoch, cursor.offset, cursor.draws) == tuple(asdict(ends[version]).values())[:3]

    data = make_data()  # a run without staleness takes the rest
    for _ in range(3):
        examples, cursor = take(data, cursor, size)
        trained += [example.location for example in examples.values()]
    assert sorted(trained) == sorted(expected) and trained != expected and overtaken and not cursor.postponed
