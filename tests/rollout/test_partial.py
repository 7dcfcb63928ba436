"""`max_staleness` with the built-in sampler."""

import json
import signal
from functools import partial

import pandas
import pytest

from grpo.engine.engine import Engine
from grpo.sampling.builtin.runners import SharingRunner
from grpo.sampling.builtin.scheduler import Scheduler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.types import Completion, Request
from tests.kill_at_random import kill_and_resume
from tests.support import faults, pretend_gpu
from tests.support.families import make_family
from tests.support.launch import TOY_REWARDS, assert_identical
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows

# With these stop tokens, a random model's completions have geometric lengths, and a few reach the limit.
UNEVEN = {"max_completion_length": 48, "stop_token_ids": list(range(40, 42)), "prompts_per_step": 4, "max_steps": 6}


@pytest.fixture
def uneven(toy, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", toy_rows(24))
    return lambda name="toy", **settings: toy(name, **{"data": data} | UNEVEN | settings)


def rollouts_of(run):
    return pandas.read_parquet(run.path / "rollouts").sort_values(["row", "sample"])


def backlog_of(run, step):
    return json.loads((run.path / f"checkpoint-{step}" / "backlog.json").read_text())


def count_decode_steps():
    decode = SharingRunner.decode
    SharingRunner.decode = lambda self, *arguments: (print("decode step"), decode(self, *arguments))[1]


@pytest.mark.launches
@pytest.mark.parametrize(("staleness", "layout"), [(1, {}), (2, {"ranks": 2, "stage": 3}), (4, {})])
def test_under_fixed_weights_the_same_completions_take_fewer_decode_steps(uneven, staleness, layout):
    plain, ahead = uneven("plain", learning_rate=1e-12), uneven(learning_rate=1e-12, max_staleness=staleness)
    steps = [run.train(faults=[count_decode_steps], **layout).out.count("decode step") for run in (plain, ahead)]
    assert steps[1] < 0.85 * steps[0]
    expected, got = rollouts_of(plain), rollouts_of(ahead)
    assert list(map(list, got.completion_ids)) == list(map(list, expected.completion_ids))
    assert got.length.max() == 48, "the longest completions are not the ones that get lost"
    assert (list(got.step) == list(expected.step)) == (staleness == 1)
    assert 0 < max(ahead.column("max_policy_lag")) <= staleness and max(ahead.column("sampler_gap")) < 1e-4


@pytest.mark.launches
def test_each_token_keeps_the_log_prob_of_the_weights_that_drew_it(uneven):
    run = uneven(max_staleness=2, save_steps=1, learning_rate=1e-2, num_generations=8)
    assert "built in, up to 2 steps ahead" in run.train().out
    first = [group["completions"] for group in backlog_of(run, 1).values()]
    trained = [(list(row.completion_ids), list(row.logprobs)) for row in rollouts_of(run).itertuples()]
    paused = [each for group in first for each in group if each["finish_reason"] == "length"]
    assert paused and run.column("max_policy_lag")[1] == 1, "the lag counts from a completion's first token"
    for completion in paused:
        count = len(completion["token_ids"])
        [logprobs] = [logprobs for ids, logprobs in trained if ids[:count] == completion["token_ids"]]
        assert logprobs[:count] == pytest.approx(completion["logprobs"], abs=1e-2)
    weights = run.column("importance_weight")
    assert weights[0] == pytest.approx(1, abs=1e-4) and max(abs(weight - 1) for weight in weights) > 1e-3


@pytest.mark.launches
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"max_staleness": 1}, {}),
        ({"max_staleness": 3, "lora_rank": 2, "precision": "bf16", "dataset_streaming": True}, {"ranks": 2}),
        (
            {"max_staleness": 2, "dynamic_sampling_rounds": 1, "num_generations": 2, "prompts_per_step": 5,
             "rewards": [f"{TOY_REWARDS}:is_long"], "eval_fraction": 0.1, "eval_steps": 2},
            {"ranks": 2, "stage": 3},
        ),
    ],
)  # fmt: skip
def test_a_resume_is_exact(uneven, settings, layout):
    unbroken, run = uneven("unbroken", **settings), uneven(**settings)
    unbroken.train(**layout)
    stopped_step = 2 if settings["max_staleness"] == 1 else 3
    stop = partial(faults.signal_at_call, Engine, "set_learning_rate", stopped_step, signal.SIGTERM)
    run.train(faults=[stop], code=None, **layout)
    [saved] = run.checkpoints()
    assert any(each["token_ids"] for group in backlog_of(run, saved).values() for each in group["completions"])
    run.train("--resume", **layout)
    assert run.log() == unbroken.log()
    stems = ["optimizer"] if "lora_rank" in settings else ["model", "optimizer"]
    assert_identical(run.tensors(6, stems), unbroken.tensors(6, stems))


@pytest.mark.launches
def test_a_run_that_is_killed_at_random_resumes_bit_for_bit(tmp_path):
    kill_and_resume(tmp_path, 3, **UNEVEN | {"max_steps": 4, "prompts_per_step": 2, "max_staleness": 2})


@pytest.mark.launches
@pytest.mark.parametrize(
    ("flags", "ranks"), [(["--max_completion_length", 5], 1), (["--max_staleness", 0], 1), ([], 2)]
)
def test_after_a_resume_with_other_settings_or_ranks_each_row_is_trained_once(uneven, flags, ranks):
    run = uneven(max_staleness=3, save_steps=2)
    run.train(faults=[partial(faults.before_step, 3, faults.kill_at_once)], code=None)
    assert ("are sampled again" in run.train("--resume", *flags, ranks=ranks).out) == bool(flags)
    rollouts = rollouts_of(run)
    assert rollouts.row.value_counts().tolist() == [4] * 24
    assert (rollouts[rollouts.step > 2].length.max() <= 5) == ("--max_completion_length" in flags)


@pytest.mark.launches
@pytest.mark.parametrize("family", ["alibi", "qwen3_5"])
def test_a_padded_model_and_a_hybrid_sample_what_they_would_on_policy(uneven, tmp_path, family):
    model = save_model(tmp_path / "model", make_lm(family) if family == "alibi" else make_family(family))
    runs = [uneven(f"run-{n}", model=model, max_staleness=n, learning_rate=1e-12, max_steps=3) for n in (0, 1)]
    for run in runs:
        run.train()
    expected, got = (list(map(list, rollouts_of(run).completion_ids)) for run in runs)
    assert got == expected


@pytest.mark.launches
def test_a_block_that_overflows_while_sampling_is_upcast(uneven, tmp_path):
    model = save_model(tmp_path / "model", faults.overflowing_lm())
    run = uneven(model=model, max_staleness=2, precision="fp16", max_steps=2, max_completion_length=16)
    run.train(ranks=2)
    assert run.column("widened_blocks")[0] > 0 and all(run.column("applied"))


@pytest.mark.launches
def test_a_gpus_graphs_sample_what_the_cpu_does(uneven):
    cpu, gpu = (uneven(name, max_staleness=1, learning_rate=1e-12, max_steps=3) for name in ("cpu", "gpu"))
    cpu.train()
    gpu.train(faults=[pretend_gpu.install])
    assert gpu.column("reward") == cpu.column("reward") and max(gpu.column("sampler_gap")) < 1e-4


def test_paused_completions_share_their_prompts_pages():
    sequences = [SequenceState(index, Request((5,) * 1600, 32, (index,))) for index in range(8)]
    fresh = Scheduler(sequences, 2**20, 1.0).slots
    for sequence in sequences:
        sequence.go_on_from(Completion((sequence.index,) * 9, (0.0,) * 9, "length", 0))
    scheduler = Scheduler(sequences, 2**20, 1.0)
    assert scheduler.slots == fresh and len(scheduler.admit()) == 8


def test_episodes_need_a_server(toy):
    tools = ["--tools", "tests/support/toy_episodes.py:add"]
    assert "an agent, max_staleness needs a server" in toy().refusal("--max_staleness", 2, *tools)
