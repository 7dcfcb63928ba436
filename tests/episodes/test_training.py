"""Whole runs with episodes, on real ranks."""

import json
import re
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo as package
from tests.engine.test_layouts import assert_same_gradient
from tests.episodes.conftest import TOYS
from tests.support import faults, pretend_gpu, toy_episodes
from tests.support.launch import ROOT, Ranks, assert_identical, grpo, smoke
from tests.support.tiny import plain_advantages, plain_logprobs, write_rows
from tests.support.vllm_servers import StandIn

pytestmark = pytest.mark.launches


def plain_gradient(model, groups):
    lm = AutoModelForCausalLM.from_pretrained(model)
    tokens = sum(sum(rollout["loss_mask"]) for group in groups for rollout in group)
    advantages = plain_advantages([[rollout["reward"] for rollout in group] for group in groups])
    for group, group_advantages in zip(groups, advantages, strict=True):
        for rollout, advantage in zip(group, group_advantages, strict=True):
            logprobs = plain_logprobs(lm, rollout["prompt_ids"], rollout["completion_ids"])
            (-advantage * logprobs[torch.tensor(rollout["loss_mask"])].sum() / tokens).backward()
    return {name: weight.grad for name, weight in lm.named_parameters()}


def first_gradient(run, *flags, **layout):
    run.train("--max_steps", "1", "--max_grad_norm", "0", "--adam_beta1", "0", *flags, **layout)
    return {name.removesuffix(".exp_avg"): own for name, own in run.tensors(1).items() if name.endswith(".exp_avg")}


@pytest.mark.parametrize(("family", "cache_tokens"), [smoke("llama", 4096), ("llama", 300), ("alibi", 4096)])
def test_the_gradient_is_that_of_the_policys_tokens_on_zero_3(playing, tmp_path, family, cache_tokens):
    model = toy_episodes.save_caller(tmp_path / "model", family)
    run = playing(model=model, sampler_cache_tokens=cache_tokens)
    gradient = first_gradient(run, stage=3, ranks=2)
    rollouts, [line] = [rollout for group in run.groups() for rollout in group], run.log()
    assert {rollout["counts"]["turns"] for rollout in rollouts} == {1, 2, 3, 4}
    assert 0 < line["tool_failures"] < line["tool_calls"] and line["sampler_gap"] < 1e-5
    assert line["completion_tokens"] == sum(sum(rollout["loss_mask"]) for rollout in rollouts)
    assert all(own["reward"] == own["rewards"]["drawn_sum"] + own["rewards"]["Chatty"] for own in rollouts)
    assert_same_gradient(gradient, plain_gradient(model, run.groups()))


def test_a_killed_run_resumes_bit_for_bit(playing):
    settings, layout = {"save_steps": 1, "eval_fraction": 0.3, "prompts_per_step": 3}, {"stage": 3, "ranks": 2}
    whole, killed = playing("whole", **settings), playing("killed", **settings)
    whole.train(**layout)
    killed.train(code=None, faults=[partial(faults.before_step, 3, faults.kill_at_once)], **layout)
    assert killed.checkpoints() == ["1", "2"]
    killed.train("--resume", **layout)
    assert_identical(killed.tensors(3), whole.tensors(3))
    assert all(killed.log(name) == whole.log(name) for name in ("metrics", "samples", "eval", "eval_samples"))
    assert whole.log("eval")[0]["turns"] > 1
    report = (whole.path / "report.html").read_text()
    assert 'class="turn text reply"' in report and "Turns in an episode" in report and "<tool_call>" not in report


def test_a_pretend_gpu_plays_the_cpus_episodes(playing):
    cpu, gpu = (playing(name, max_steps=1) for name in ("cpu", "gpu"))
    cpu.train()
    output = gpu.train(faults=[pretend_gpu.install]).out
    assert "1 rank(s) on gpu" in output and "slower" not in output
    assert gpu.log("samples") == cpu.log("samples") and gpu.log()[0]["turns"] > 1.5
    assert gpu.column("grad_norm") == pytest.approx(cpu.column("grad_norm"), rel=1e-3)


def test_episodes_on_a_vllm_server_with_overlap(playing, caller):
    run = playing(vllm_importance_sampling_correction=False)
    with StandIn(caller) as server:
        assert_same_gradient(first_gradient(run, *server.flags), plain_gradient(caller, run.groups()))
        assert run.log()[0]["turns"] > 1.5 and run.log()[0]["sampler_gap"] < 1e-5
        ahead = playing("ahead", save_steps=1)
        ahead.train(*server.flags, "--overlap_rollouts")
        expected = ahead.log()
        ahead.train(*server.flags, "--resume", ahead.path / "checkpoint-1")
    assert (expected[1]["policy_lag"], ahead.log()[1]["policy_lag"]) == (1, 0), "a resume draws the step again"
    assert ahead.column("epoch") == [line["epoch"] for line in expected] and expected[1]["turns"] > 1


def test_the_warm_start_learns_the_assistants_turns_after_the_observation(playing, caller, tmp_path):
    function = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    demonstration = [
        {"role": "assistant", "content": "x", "weight": 0},
        {"role": "user", "content": "no"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "three"},
    ]
    run = playing(data=write_rows(tmp_path / "rows.jsonl", [{"n": 1, "demonstration": demonstration}]))
    run.train("--warm_start_steps", "1", "--max_steps", "1")
    encode, lm = AutoTokenizer.from_pretrained(caller).encode, AutoModelForCausalLM.from_pretrained(caller)
    parts = ["x</s><s>uno</s><s>a", toy_episodes.call("add", a=1, b=2) + "</s>", "<s>t3</s><s>a", "three</s>"]
    mask = torch.tensor([index % 2 == 1 for index, part in enumerate(parts) for _ in encode(part)])
    expected = -plain_logprobs(lm, encode("add<s>u(1)</s><s>a"), encode("".join(parts)))[mask].mean().item()
    assert run.column("loss", "warm_start") == pytest.approx([expected], rel=1e-5)


def test_an_environment_that_fails_saves_and_stops_all_ranks(playing):
    run = playing(environment_factory=f"{TOYS}:BreaksAtTheThirdReset", rewards=[])
    error = run.train(ranks=2, code=2).read("*.err")
    assert re.search(r"(?s)BreaksAtTheThirdReset.reset on toy.jsonl line \d failed.*the container is gone", error)
    assert run.checkpoints() == ["1"]


def test_generate_and_eval_play_episodes_only_with_files_that_the_user_names(playing, toy_data, tmp_path):
    run = playing(max_steps=1)
    run.train()
    named = ["--tools", f"{TOYS}:add", "--environment_factory", f"{TOYS}:Chatty"]
    generate = ["generate", "--model", run.path, "--input", toy_data, "--temperature", "1"]
    assert " ".join(named) in grpo(tmp_path, *generate, code=2).err
    assert "\nuser: no" in grpo(tmp_path, *generate, *named, "--full").out
    best = ["--best", "--num_generations", "3", "--rewards", f"{TOYS}:drawn_sum", "--output", tmp_path / "out.jsonl"]
    grpo(tmp_path, *generate, *named, *best, ranks=2)
    for record in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()):
        drawn = sum(map(int.__mul__, record["completion_ids"], record["completion_mask"]))
        assert int(record["score"]) == drawn % 11 + record["n"] % 4 and len(record["messages"]) < 12
    named += ["--rewards", *run.settings["rewards"]]
    table = grpo(tmp_path, "eval", "--model", run.path, "--data", toy_data, *named, "--resamples", "5", ranks=2).out
    assert "rewards/Chatty" in table and "| turns" in table


class Counter:
    """As written for TRL: it owns the data and the reward."""

    def reset(self, **kwargs):
        self.total = 0
        return "count"

    async def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: The other.
        """
        self.total += a
        return self.total

    async def get_reward(self):
        return self.total


def train_as_in_trl(model, folder):
    config = package.GRPOConfig(
        prompts_per_step=10,
        output_dir=folder,
        max_steps=2,
        max_tool_calling_iterations=1,
        max_completion_length=64,
        bf16=False,
    )
    trainer = package.GRPOTrainer(model, args=config, environment_factory=Counter)
    trainer.train()
    assert all(1 < line["turns"] <= 2 and line["rewards/Counter"] > 0 for line in trainer.state.log_history)
    assert trainer.evaluate([{"n": n} for n in range(12)])["eval_rewards/Counter"] > 0


def test_trls_trainer_takes_an_environment_that_owns_the_data(caller, tmp_path):
    assert "step 2/2" in Ranks(partial(train_as_in_trl, caller, str(tmp_path / "run")), tmp_path).wait().out


def test_the_examples_of_the_manual(playing, tmp_path):
    page = (ROOT / "docs" / "episodes.md").read_text()
    calculator, game = re.findall(r"```python\n(.*?)```", page, re.S)
    (source := tmp_path / "calculator.py").write_text(calculator + game)
    (rows := tmp_path / "sums.jsonl").write_bytes(subprocess.check_output([sys.executable, source]))
    first = json.loads(rows.read_text().partition("\n")[0])
    assert runpy.run_path(str(source))["right_sum"]([first["demonstration"]] * 2, [first["answer"], -1]) == [1, 0]
    sums = playing(data=str(rows), tools=[f"{source}:add"], rewards=[f"{source}:right_sum"], environment_factory=None)
    [template] = re.findall(r"```jinja\n(.*?)```", page, re.S)
    template = template.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    sums.train("--warm_start_steps", "1", "--max_steps", "1", "--chat_template", template)
    assert sums.log()[0]["tool_calls"] > 0
    secrets = write_rows(tmp_path / "secrets.jsonl", [{"secret": n} for n in range(5)])
    guesses = playing("game", data=secrets, tools=[], rewards=[], environment_factory=f"{source}:GuessingGame")
    guesses.train("--max_steps", "1")
    assert guesses.log()[0]["turns"] > 3 and "rewards/GuessingGame" in guesses.log()[0]
