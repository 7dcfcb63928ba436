"""The best step has one source: the held-out rewards in the state."""

import json
import random
import shutil

import pytest

from grpo.checkpoint.format import open_checkpoint, seal
from grpo.checkpoint.run_folder import RunFolder
from grpo.console import Console
from grpo.files import read_log
from tests.support.launch import ROOT, grpo, smoke
from tests.support.tiny import write_rows

FIXTURES = ROOT / "tests" / "fixtures"


def as_format_2_counted(rewards):
    best, best_step, since = None, 0, 0
    for step, reward in rewards.items():
        if reward is not None and (best is None or reward > best):
            best, best_step, since = reward, step, 0
        else:
            since += 1
    return {"best_eval_reward": best, "best_eval_step": best_step, "evals_since_best": since}


@pytest.mark.parametrize("has_log", [True, False])
def test_format_2_keeps_its_best_step_and_its_count(tmp_path, has_log):
    """The first `forgotten` evaluations were made under other rewards."""
    checkpoint = shutil.copytree(FIXTURES / "format-2/run/checkpoint-2", tmp_path / "checkpoint-2")
    content = json.loads((checkpoint / "state.json").read_text())
    for seed in range(40):
        rng = random.Random(seed)
        logged = {3 * index: rng.choice([None, 0.0, 0.5, rng.random()]) for index in range(rng.randrange(1, 7))}
        forgotten = rng.choice([0, rng.randrange(len(logged) + 1)])
        counted = as_format_2_counted(dict(list(logged.items())[forgotten:]))
        content["progress"] |= counted | {"evaluated_step": max(logged)}
        (checkpoint / "state.json").write_text(json.dumps(content))
        (checkpoint / "checksums.json").unlink()
        seal(checkpoint)
        if has_log:
            write_rows(tmp_path / "eval.jsonl", [{"step": step, "reward": own} for step, own in logged.items()])
        state = open_checkpoint(checkpoint).state
        best = state.best_step()
        assert [state.held_out_values.get(best), best or 0, state.evals_since_best] == list(counted.values()), seed


def test_an_old_checkpoint_opens_beside_a_users_own_eval_jsonl(tmp_path):
    checkpoint = shutil.copytree(FIXTURES / "format-1/run/checkpoint-2", tmp_path / "checkpoint-2")
    write_rows(tmp_path / "eval.jsonl", [{"prompt": "a"}, ["b"], {"step": "first", "reward": 1}])
    assert open_checkpoint(checkpoint).state.held_out_values == {}


def test_pruning_keeps_the_best_step_that_has_a_checkpoint(tmp_path):
    for step in (2, 4, 6, 8):
        shutil.copytree(FIXTURES / "format-3/run/checkpoint-2", tmp_path / f"checkpoint-{step}")
    state = open_checkpoint(tmp_path / "checkpoint-2").state
    state.held_out_values = {2: 0.1, 3: 0.9, 4: 0.5, 6: 0.5, 8: None}
    RunFolder(tmp_path, Console(None, silent=True)).prune(1, state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-4", "checkpoint-8"]


@pytest.mark.launches
@pytest.mark.parametrize("version", [smoke(3), 4])
def test_a_checkpoint_of_format_3_or_4_resumes_with_its_held_out_rewards(tmp_path, version):
    """The fixture was written once, by the release that introduced the format. It must never be regenerated."""
    first, fixture = FIXTURES / "format-1", shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy")
    moved = ["--model", first / "model", "--data", first / "rows.jsonl", "--rewards", f"{first}/reward.py:scatter"]
    moved += ["--metrics", moved[-1]] if version == 4 else []
    output = grpo(tmp_path, "train", "--resume", fixture / "run" / "checkpoint-2", *moved).out
    # Only the fixture of format 4 has its logs, and its checkpoint is a rolling one.
    assert ("metrics.jsonl has lost step 1-2." in output) == (version == 3)
    assert open_checkpoint(fixture / "run" / "checkpoint-2").is_rolling == (version == 4)
    expected = json.loads((fixture / "expected.json").read_text())
    *_, line = read_log(fixture / "run" / "metrics.jsonl")
    assert {key: line[key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-3)
    rewards = open_checkpoint(fixture / "run" / "checkpoint-3").state.held_out_values
    assert list(rewards.values()) == pytest.approx(expected["held_out_rewards"])
