import itertools
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModelForCausalLM

from grpo.data.split import shuffled
from grpo.engine.engine import Engine
from grpo.files import read_log
from grpo.learner import Learner
from grpo.types import TRAINING_STREAM
from tests.engine.test_layouts import assert_same_gradient, with_advantages
from tests.support import faults
from tests.support.launch import RECORD_EVERY_STEP, ROOT, TOY_REWARDS, grpo, wait_until
from tests.support.tiny import plain_logprobs, save_model, write_rows
from tests.support.toy_rewards import scatter
from tests.support.vllm_servers import StandIn

pytestmark = pytest.mark.launches


@pytest.fixture
def overlapping(stand_in):
    return [*stand_in.flags, "--overlap_rollouts"]


def marks_its_step(completion_ids, step):
    """A reward that needs the main thread, as math-verify's time limit does."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    Path(os.environ["TOY_FOLDER"], f"scored-{step}").touch()
    return scatter(completion_ids)


def let_each_update_wait_for_the_next_batch(folder):
    os.environ["TOY_FOLDER"], step, steps = str(folder), Learner.step, itertools.count(1)

    def waiting(self, *args):
        next_step = next(steps) + 1
        wait_until(lambda: next_step > 3 or (folder / f"scored-{next_step}").exists(), timeout=20)
        return step(self, *args)

    Learner.step = waiting


@pytest.mark.smoke
def test_the_next_step_is_sampled_and_scored_while_this_one_trains(toy, overlapping, tmp_path):
    run = toy(rewards=[f"{__file__}:marks_its_step"], reward_timeout=60)
    run.train(*overlapping, ranks=2, faults=[partial(let_each_update_wait_for_the_next_batch, tmp_path)])
    assert run.column("policy_lag") == [0, 1, 1] and not (tmp_path / "scored-4").exists()


def test_the_lag_is_corrected_by_the_importance_weight(toy, overlapping, wide_model):
    run = toy(max_steps=2, save_steps=1, beta=0, adam_beta1=0, max_grad_norm=0)
    flags = ["--vllm_importance_sampling_mode", "token_mask", "--vllm_importance_sampling_clip_max", 1.2]
    assert "sampler_gap" not in run.train(*overlapping, *flags, *RECORD_EVERY_STEP, ranks=2, stage=2).out
    sampling, trained = map(AutoModelForCausalLM.from_pretrained, [wide_model, run.path / "checkpoint-1"])
    rollouts, cut = [rollout for group in with_advantages(run.groups(2)) for rollout in group], 0
    tokens = sum(len(completion) for _, completion, _ in rollouts)
    for prompt, completion, advantage in rollouts:
        logprobs = plain_logprobs(trained, prompt, completion)
        weights = (logprobs - plain_logprobs(sampling, prompt, completion)).exp().detach()
        (-advantage * (weights * (weights <= 1.2) * logprobs).sum() / tokens).backward()
        cut += int((weights > 1.2).sum())
    moments = run.tensors(2, ["optimizer"])
    expected = {name: weight.grad for name, weight in trained.named_parameters()}
    assert_same_gradient({name: moments[f"{name}.exp_avg"] for name in expected}, expected)
    assert cut > 0 and run.column("importance_cut") == pytest.approx([0, cut / tokens])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_loses_and_repeats_no_prompt(toy, overlapping, number):
    settings = {"max_steps": 5, "save_steps": 1, "logging_steps": 1}
    run = toy(**settings)
    stop = partial(faults.signal_at_call, Engine, "begin_update", 3, number)
    run.train(*overlapping, ranks=2, faults=[stop], code=None)
    saved = len(run.checkpoints())  # the main thread takes the signal, so the update beside it may still finish
    assert saved == 2 or (saved == 3 and number == signal.SIGTERM)
    run.train("--resume", ranks=2)
    rows = pd.read_parquet(run.path / "rollouts").drop_duplicates(["step", "group"]).row
    assert run.column("policy_lag") == [int(step not in (0, saved)) for step in range(5)]
    assert len(set(rows[:7])) == 7 and len(rows) == 13


def test_a_reward_that_fails_on_the_next_batch_lets_this_step_finish(toy, overlapping):
    run = toy(rewards=[f"{TOY_REWARDS}:raises_on_rank_1"])
    assert "at step 2" in run.train(*overlapping, ranks=2, code=2).err
    assert run.column("step") == [1] and run.checkpoints() == ["1"]


def test_an_overflow_ends_the_overlap(toy, tmp_path):
    model = save_model(tmp_path / "model", faults.lm_that_overflows_on_one_token())
    rows = [{"prompt": f"say {n}"} for n in range(5)]
    rows[shuffled(5, 0, TRAINING_STREAM, 0)[2]]["prompt"] += "<|im_end|>"  # the third step's
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), precision="fp16", prompts_per_step=1)
    with StandIn(model, "fp16") as server:
        output = run.train(*server.flags, "--overlap_rollouts", "--max_steps", 5, ranks=2, stage=3).out
    assert output.count("goes on with the built-in sampler") == 1 and run.column("policy_lag") == [0, 1, 0, 0, 0]
    assert "goes on with the built-in sampler" in run.train("--resume", "--max_steps", 6).out, "without the server"


@pytest.mark.smoke
def test_a_checkpoint_of_format_2_resumes_with_its_pending_batch(tmp_path):
    """The fixture was written once, by the release that introduced the format. It must never be regenerated."""
    first, fixture = ROOT / "tests/fixtures/format-1", shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "2")
    moved = ["--model", first / "model", "--data", first / "rows.jsonl", "--rewards", f"{first}/reward.py:scatter"]
    with StandIn(str(first / "model")) as server:
        grpo(tmp_path, "train", "--resume", fixture / "run" / "checkpoint-2", *moved, *server.flags)
    [line] = read_log(fixture / "run" / "metrics.jsonl")
    expected = json.loads((fixture / "expected.json").read_text())
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-3) and line["policy_lag"] == 1


def test_that_batch_is_drawn_again_when_its_settings_change(tmp_path):
    first, fixture = ROOT / "tests/fixtures/format-1", shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "2")
    moved = ["--model", first / "model", "--data", first / "rows.jsonl", "--rewards", f"{first}/reward.py:scatter"]
    with StandIn(str(first / "model")) as server:
        flags = ["--resume", fixture / "run" / "checkpoint-2", *moved, *server.flags, "--temperature", 0.5]
        assert "drawn again, from the same place in the data, since temperature" in grpo(tmp_path, "train", *flags).out
    [line] = read_log(fixture / "run" / "metrics.jsonl")
    assert line["policy_lag"] == 0
