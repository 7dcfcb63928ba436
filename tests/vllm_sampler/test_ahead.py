"""Runs whose server samples several steps ahead."""

import os
import signal
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from grpo import GRPOConfig, GRPOTrainer
from grpo.data.split import shuffled
from grpo.engine.engine import Engine
from grpo.types import TRAINING_STREAM
from tests.episodes.conftest import TOYS
from tests.support import faults
from tests.support.launch import TOY_REWARDS, Ranks, wait_until
from tests.support.tiny import save_model, toy_rows, write_rows
from tests.support.toy_episodes import Chatty, save_caller
from tests.support.toy_rewards import scatter
from tests.support.vllm_servers import StandIn
from tests.vllm_sampler.test_engines import SERVERS, train

launches = pytest.mark.launches


def groups_of(run):
    """Each trained group's step and row, in order."""
    table = pd.read_parquet(run.path / "rollouts").query("sample == 0")
    return list(zip(table.step, table.n, strict=True))


def slow_every_fifth_draw(server):
    server.seconds_for = lambda body: 0.6 * ("seed" in body and body["priority"] % 5 == 0)


@pytest.mark.smoke
@launches
def test_a_slow_group_is_overtaken_until_its_deadline_and_keeps_its_old_log_probs(toy, stand_in, tmp_path):
    run = toy(data=write_rows(tmp_path / "rows.jsonl", toy_rows(12)), prompts_per_step=2, max_steps=6, max_staleness=2)
    syncs, third_sync, answer = [], threading.Event(), stand_in.answer

    def answer_the_first_draw_after_three_syncs(path, body):
        text = answer(path, body)
        syncs.extend([path] * (path == "/resume"))
        if len(syncs) == 3:
            third_sync.set()
        assert body.get("priority") != 0 or third_sync.wait(60)
        return text

    stand_in.answer = answer_the_first_draw_after_three_syncs
    run.train(*stand_in.flags, "--learning_rate", 1e-2, ranks=2, stage=3)
    slow_row, trained = shuffled(12, 0, TRAINING_STREAM, 0)[0], groups_of(run)
    assert (3, slow_row) in trained and sorted(row for _, row in trained) == list(range(12))
    assert max(run.column("max_policy_lag")) == run.column("max_policy_lag")[2] == 2
    assert run.column("sampler_gap")[0] < 1e-4 < run.column("sampler_gap")[2] and run.column("epoch")[-1] == 1
    assert all(0 <= line[f"{side}_waiting"] <= 1 for line in run.log() for side in ("trainer", "sampler"))


@launches
@pytest.mark.parametrize(("number", "staleness_after"), [(signal.SIGKILL, 4), (signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_after_a_stop_no_prompt_is_skipped_or_trained_twice(toy, stand_in, number, staleness_after):
    run = toy(max_steps=9, save_steps=1, max_staleness=4, dataset_streaming=staleness_after == 4, lora_rank=2)
    slow_every_fifth_draw(stand_in)
    stop = partial(faults.signal_at_call, Engine, "begin_update", 2, number)
    run.train(*stand_in.flags, ranks=2, faults=[stop], code=None)
    assert run.checkpoints() == ["1"] and '"postponed": {\n' in (run.path / "checkpoint-1" / "state.json").read_text()
    run.train("--resume", "--max_staleness", staleness_after, ranks=1 + (staleness_after == 4))
    assert Counter(row for _, row in groups_of(run)) == dict.fromkeys(range(7), 3)


@launches
def test_flat_groups_are_replaced_and_evaluations_run_between_the_steps(toy, stand_in, tmp_path):
    rows, rewards = write_rows(tmp_path / "rows.jsonl", toy_rows(60)), [f"{TOY_REWARDS}:flat_on_even_rows"]
    run = toy(data=rows, rewards=rewards, dynamic_sampling_rounds=2, max_steps=4, eval_fraction=0.05, eval_steps=2)
    slow_every_fifth_draw(stand_in)
    run.train(*stand_in.flags, "--max_staleness", 3, "--max_concurrent_rollouts", 20, ranks=2)
    assert sum(run.column("replaced_groups")) > 2 and len({row for _, row in groups_of(run)}) == 12
    assert run.column("step", "eval") == [0, 2, 4] and max(run.column("max_policy_lag")) <= 3


@launches
def test_no_more_rollouts_than_asked_are_under_way(toy, stand_in):
    open_requests, most, complete = [], [], stand_in.complete

    def counting(body):
        open_requests.append(None)
        most.append(len(open_requests) * ("seed" in body))
        try:
            return complete(body)
        finally:
            open_requests.pop()

    stand_in.complete, stand_in.seconds_for = counting, lambda body: 0.1 * ("seed" in body)
    toy(max_steps=1, prompts_per_step=6).train(*stand_in.flags, "--max_staleness", 2, "--max_concurrent_rollouts", 8)
    assert max(most) == 8


@launches
def test_a_reward_that_fails_during_an_update_lets_that_step_finish(toy, stand_in):
    run = toy(rewards=[f"{TOY_REWARDS}:raises_on_rank_1"], max_steps=4, max_concurrent_rollouts=8)
    stand_in.seconds_for = lambda body: 0.2 * ("seed" in body)
    assert "the judge is away" in run.train(*stand_in.flags, "--max_staleness", 2, ranks=2, code=2).err
    assert run.column("step") == [1] and run.checkpoints() == ["1"]


@launches
def test_after_an_overflow_the_built_in_sampler_takes_every_row_that_was_ahead(toy, tmp_path):
    model, rows = save_model(tmp_path / "model", faults.lm_that_overflows_on_one_token()), toy_rows(6)
    rows[shuffled(6, 0, TRAINING_STREAM, 0)[4]]["prompt"] += "<|im_end|>"
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), precision="fp16", prompts_per_step=1)
    with StandIn(model, "fp16") as server:
        output = run.train(*server.flags, "--max_staleness", 2, "--max_steps", 6, ranks=2, stage=3).out
    assert output.count("goes on with the built-in sampler") == 1
    assert sorted(row for _, row in groups_of(run)) == list(range(6))


class WaitsForTheOthers(Chatty):
    """The first row's user replies only once another episode has got to its end."""

    def reset(self, n, **row):
        self.is_slow = n == 0
        return super().reset(3, **row)

    def user_turn(self, messages):
        wait_until(lambda: not self.is_slow or Path(os.environ["TOY_FOLDER"], "ended").exists(), timeout=20)
        return super().user_turn(messages)

    def get_reward(self):
        if self.replies > 2:
            Path(os.environ["TOY_FOLDER"], "ended").touch()
        return 0


def set_folder(folder):
    os.environ["TOY_FOLDER"] = str(folder)


@launches
@pytest.mark.parametrize("staleness", [0, 2])
def test_an_episode_that_waits_holds_up_no_other(toy, tmp_path, staleness):
    model = save_caller(tmp_path / "caller")
    run = toy(
        model=model, environment_factory=f"{__file__}:WaitsForTheOthers", max_turns=4, max_completion_length=120,
        prompts_per_step=7, max_steps=1, max_staleness=staleness,
    )  # fmt: skip
    with StandIn(model) as server:
        run.train(*server.flags, faults=[partial(set_folder, tmp_path)])
    assert run.column("turns")[0] > 3


@launches
@SERVERS
def test_tool_episodes_go_on_through_syncs_with_environments_of_their_own(toy, engine, tmp_path):
    model = save_caller(tmp_path / "caller", hidden_size=128)
    run = toy(
        model=model, tools=[f"{TOYS}:add"], environment_factory=f"{TOYS}:Chatty", rewards=[f"{TOYS}:drawn_sum"],
        max_turns=4, max_completion_length=120, micro_batch_tokens=200, max_steps=4, learning_rate=1e-6,
        eval_fraction=0.15, eval_steps=1,
    )  # fmt: skip
    train(run, engine(model), "--max_staleness", 3, ranks=2, stage=3)
    table = pd.read_parquet(run.path / "rollouts")
    assert max(run.column("sampler_gap")) < 1e-3 and (table.tool_calls > table.tool_failures).any()
    replies = table.messages.map(lambda messages: sum(message["role"] == "user" for message in messages))
    assert (replies <= table.n % 4).all() and ((10 * table["rewards/Chatty"]).round() - replies).isin([0, 1]).all()


def train_as_in_trl(model, url, folder):
    args = GRPOConfig(
        str(folder), max_steps=4, max_completion_length=6, bf16=False, use_vllm=True, vllm_mode="server",
        vllm_server_base_url=url, max_staleness=2, logging_steps=1,
    )  # fmt: skip
    trainer = GRPOTrainer(model, scatter, args, toy_rows())
    trainer.train()
    assert 0 < max(line.get("max_policy_lag", 0) for line in trainer.state.log_history) <= 2


@launches
def test_grpo_trainer_samples_ahead_and_is_warned_of_trls_correction(wide_model, stand_in, tmp_path):
    stand_in.card["max_model_len"] = 10**4
    ranks = Ranks(partial(train_as_in_trl, wide_model, stand_in.url, tmp_path / "run"), tmp_path).wait()
    assert "need a correction for each token" in ranks.out


def test_settings_that_would_have_no_effect_are_refused_or_named(toy, capsys):
    run, server = toy(), ["--use_vllm", "--vllm_mode", "server"]
    assert "max_staleness needs a server" in run.refusal("--max_staleness", 2, "--use_vllm")
    assert "overlap_rollouts needs a server" in run.refusal("--overlap_rollouts", "--use_vllm")
    assert "name each server once" in run.refusal(*server, "--vllm_server_base_url", "http://a:1,http://a:1/")
    assert "Use the setting precision" in run.refusal("--use_vllm", "--vllm_engine_kwargs", "dtype=half")
    run.check(*server, "--vllm_engine_kwargs", "long_prefill_token_threshold=4", "--max_staleness", 3)
    run.check("--max_concurrent_rollouts", 4)
    output = capsys.readouterr().out
    assert "vllm_engine_kwargs has no effect" in output and "max_concurrent_rollouts has no effect" in output
    assert "up to 3 steps ahead" in output and "need a correction" not in output
