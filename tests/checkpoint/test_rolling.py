"""`save_minutes: auto` keeps one recent checkpoint."""

import os
import time
from functools import partial
from types import SimpleNamespace

import pytest

from grpo.checkpoint import save
from grpo.checkpoint.format import open_checkpoint
from grpo.checkpoint.save import Checkpointer
from tests.checkpoint.test_lost_work import terminate
from tests.support import faults
from tests.support.launch import ALONE, TOY_REWARDS, assert_identical
from tests.support.tiny import run_config


def always_overdue_on_rank_0():
    if os.environ["RANK"] == "0":
        save.ROLLING_SECONDS, save.ROLLING_SAVE_TIMES = 1e-9, 0


def killed_before(step):
    return {"code": -9, "faults": [always_overdue_on_rank_0, partial(faults.before_step, step, faults.kill_at_once)]}


@pytest.mark.parametrize(
    ("settings", "waited", "save_seconds", "is_due"),
    [
        ({}, 290, 1, False), ({}, 301, 1, True), ({}, 990, 20, False), ({}, 1001, 20, True),
        ({"save_steps": 0}, 10**6, 0, False), ({"save_strategy": "no"}, 10**6, 0, False),
        ({"save_minutes": 0}, 10**6, 0, False), ({"save_minutes": 1, "save_steps": 0}, 61, 20, True),
    ],
)  # fmt: skip
def test_when_a_save_is_overdue(settings, waited, save_seconds, is_due):
    config = run_config(**settings)
    clock = SimpleNamespace(config=config, world=ALONE, saved_at=time.monotonic() - waited, save_seconds=save_seconds)
    assert Checkpointer._is_overdue(clock) == is_due


@pytest.mark.launches
def test_one_rolling_checkpoint_saves_the_work_and_changes_nothing_else(toy):
    settings = {"warm_start_steps": 2, "max_steps": 7, "save_steps": 3, "save_total_limit": 2}
    unbroken, run = toy("unbroken", **settings), toy(**settings)
    unbroken.train(ranks=2)
    run.train(ranks=2, **killed_before(1))
    assert run.checkpoints() == ["warm-2"]
    run.train("--resume", ranks=2, **killed_before(6))
    assert run.checkpoints() == ["3", "5"]
    run.train("--resume", ranks=2, faults=[always_overdue_on_rank_0])
    assert run.checkpoints() == unbroken.checkpoints() == ["6", "7"]
    assert not open_checkpoint(run.path / "checkpoint-7").is_rolling
    assert_identical(run.tensors(7), unbroken.tensors(7))
    assert run.log() == unbroken.log()


@pytest.mark.launches
def test_a_rolling_checkpoint_stays_if_it_is_the_best_was_asked_for_or_holds_a_users_file(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:falls_after_step_2"], eval_fraction=0.3, eval_steps=1, max_steps=7)
    run.train(**killed_before(4))
    assert run.checkpoints() == ["2", "3"]
    (run.path / "checkpoint-3" / "notes.txt").write_text("mine")
    run.train("--resume", code=143, faults=[always_overdue_on_rank_0, partial(faults.before_step, 6, terminate)])
    run.train("--resume", faults=[always_overdue_on_rank_0])
    assert run.checkpoints() == ["2", "3", "5", "7"]
