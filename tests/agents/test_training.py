"""Whole runs with an agent, on real ranks."""

import json
import re
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

import grpo as package
from tests.engine.test_layouts import assert_same_gradient
from tests.episodes.conftest import caller  # noqa: F401
from tests.episodes.test_training import first_gradient
from tests.support import faults, pretend_gpu, toy_agents, toy_episodes
from tests.support.launch import ROOT, Ranks, assert_identical, grpo, smoke
from tests.support.tiny import plain_advantages, plain_logprobs, toy_rows, write_rows
from tests.support.vllm_servers import StandIn

pytestmark = pytest.mark.launches

AGENTS = ROOT / "tests" / "support" / "toy_agents.py"


@pytest.fixture
def acting(toy, caller):  # noqa: F811
    defaults = {
        "model": caller, "agent": f"{AGENTS}:branching", "rewards": [], "callbacks": [f"{AGENTS}:RecordCalls"],
        "max_prompt_length": 400, "max_completion_length": 20, "prompts_per_step": 5, "micro_batch_tokens": 300,
    }  # fmt: skip
    return lambda name="toy", **settings: toy(name, **defaults | settings)


def gradient_of_each_call_alone(run):
    lm = AutoModelForCausalLM.from_pretrained(run.settings["model"])
    advantages = plain_advantages([[rollout["reward"] for rollout in group] for group in run.groups()])
    rollouts = [
        (advantage, [json.loads(line) for line in (run.folder / f"calls-{draw}-{index}.jsonl").open()])
        for draw, group in enumerate(advantages)
        for index, advantage in enumerate(group)
    ]
    lengths = [sum(len(answer) for _, answer in calls) for _, calls in rollouts]
    for (advantage, calls), length in zip(rollouts, lengths, strict=True):
        divisor = len(rollouts) * length if run.settings.get("loss_type") == "grpo" else sum(lengths)
        for context, answer in calls:
            (-advantage * plain_logprobs(lm, context, answer).sum() / divisor).backward()
    return {name: weight.grad for name, weight in lm.named_parameters()}


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        smoke("llama", {}, {}),
        ("llama", {"loss_type": "grpo", "sampler_cache_tokens": 500, "tool_workers": 3}, {"stage": 3, "ranks": 2}),
        ("alibi", {}, {}),
        ("hybrid", {}, {}),
    ],
)
def test_the_gradient_of_branches_is_that_of_each_call_alone(acting, tmp_path, family, settings, layout):
    run = acting(model=toy_episodes.save_caller(tmp_path / "model", family), **settings)
    gradient = first_gradient(run, faults=[partial(toy_agents.record_calls, run.folder)], **layout)
    [line] = run.log()
    assert len({rollout["forks"] for group in run.groups() for rollout in group}) >= 3
    assert line["tool_calls"] and 1 < line["branches"] < line["turns"] and line["sampler_gap"] < 1e-5
    assert_same_gradient(gradient, gradient_of_each_call_alone(run))


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "precision": "bf16"}])
def test_a_killed_run_resumes_bit_for_bit(acting, settings):
    settings, layout = settings | {"save_steps": 1, "eval_fraction": 0.3, "tool_workers": 5}, {"stage": 3, "ranks": 2}
    whole, killed = acting("whole", **settings), acting("killed", **settings)
    whole.train(**layout)
    killed.train(code=None, faults=[partial(faults.before_step, 3, faults.kill_at_once)], **layout)
    killed.train("--resume", **layout)
    assert_identical(killed.tensors(3, ["optimizer"]), whole.tensors(3, ["optimizer"]))
    assert all(killed.log(name) == whole.log(name) for name in ("metrics", "samples", "eval", "eval_samples"))
    assert whole.log("eval")[0]["branches"] > 1


def test_a_pretend_gpu_answers_as_the_cpu_does(acting):
    cpu, gpu = (acting(name, max_steps=1) for name in ("cpu", "gpu"))
    cpu.train()
    gpu.train(faults=[pretend_gpu.install])
    assert gpu.log("samples") == cpu.log("samples")


def test_an_agent_on_a_vllm_server_also_samples_ahead(acting, caller):  # noqa: F811
    run = acting(vllm_importance_sampling_correction=False, tool_workers=9)
    with StandIn(caller) as server:
        gradient = first_gradient(run, *server.flags, faults=[partial(toy_agents.record_calls, run.folder)])
        assert_same_gradient(gradient, gradient_of_each_call_alone(run))
        ahead = acting("ahead", max_staleness=2, prompts_per_step=2)
        ahead.train(*server.flags, ranks=2)
    assert max(ahead.column("max_policy_lag")) > 0 and not any(ahead.column("lost"))


def test_lost_rollouts_are_counted_and_shown_and_neither_scored_nor_trained(acting):
    run = acting(agent=f"{AGENTS}:unreliable", rewards=[f"{AGENTS}:text_length"], prompts_per_step=7, max_steps=1)
    output = run.train(ranks=2).out
    rows, [line] = pq.read_table(run.path / "rollouts").to_pylist(), run.log()
    lost, kept = ([row for row in rows if row["lost"] == flag] for flag in (1, 0))
    assert line["lost"] == len(lost) / 28 and len(lost) > 4 and len(kept) > 4
    assert all(row["reward"] is None and "the sandbox is gone, with KEY" in row["failures"] for row in lost)
    assert line["reward"] == pytest.approx(sum(len(row["completion"]) for row in kept) / len(kept))
    assert re.search(rf"(?s)failed in {len(lost)} of the 28 rollouts.*in unreliable", output)
    assert "returned None" not in output and "unscored" not in output
    assert re.search(r"lost 0\.\d.*Verdict.*The agent loses \d+% of its rollouts", output, re.S)


def test_lost_held_out_rollouts_are_shown_too(acting, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "a", "n": 0}])
    run = acting(agent=f"{AGENTS}:unreliable", rewards=[f"{AGENTS}:text_length"], eval_data=held_out)
    assert re.search(r"(?s)failed in 2 of the 2 rollouts of this evaluation.*in unreliable", run.train().out)


def test_if_all_rollouts_fail_the_run_saves_and_stops_with_the_traceback(acting):
    run = acting(agent=f"{AGENTS}:broken_from_step_2")
    assert re.search("(?s)failed in all 8 rollouts.*in broken_from_step_2.*sandbox is gone", run.train(code=2).err)
    assert run.checkpoints() == ["1"]
    assert "returned no number" in acting("none", agent=f"{AGENTS}:unreliable").train(code=2).err


def test_check_eval_generate_and_view_take_an_agent(acting, toy_data, tmp_path, capsys):
    from starlette.testclient import TestClient

    from grpo.view.server import make_app

    run = acting(max_steps=1, eval_fraction=0.3)
    run.check()
    assert re.search(r"(?s)first call on toy.jsonl line \d:\nadd<s>usay.*branching: 0\.\d", capsys.readouterr().out)
    assert "needs the column 'agent_resultz'" in run.refusal("--rewards", f"{tmp_path / write_reward(tmp_path)}:typo")
    assert "flat" in grpo(tmp_path, "check", *run.arguments("--sample", 2)).out
    run.train()

    evaluate = ["eval", "--model", run.path, "--output", tmp_path / "eval.json"]
    assert f"--agent {AGENTS}:branching" in grpo(tmp_path, *evaluate, code=2).err
    assert "rewards/branching" in grpo(tmp_path, *evaluate, "--agent", f"{AGENTS}:branching").out
    generate = ["generate", "--model", run.path, "--input", toy_data, "--output", tmp_path / "out.jsonl"]
    grpo(tmp_path, *generate, "--agent", f"{AGENTS}:branching")
    assert all(len(json.loads(line)["messages"]) > 4 for line in (tmp_path / "out.jsonl").open())

    browser = TestClient(make_app([run.path], tmp_path, "t"), "http://127.0.0.1")
    page = browser.get("/group?token=t&step=1&group=0").text
    assert "Branch 2: the model saw another history" in page and "log-prob" in page


def write_reward(folder):
    (folder / "typo.py").write_text("def typo(completions, agent_resultz): ...")
    return "typo.py"


def train_as_in_trl(model, folder):
    args = package.GRPOConfig(
        str(folder / "run"), agent=toy_agents.branching, max_steps=2, max_completion_length=8, num_generations=2,
        per_device_train_batch_size=4, learning_rate=0.01, bf16=False,
    )  # fmt: skip
    trainer = package.GRPOTrainer(model, args=args, train_dataset=toy_rows(), eval_dataset=toy_rows(2))
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.lm_head.weight, before) and trainer.evaluate()["eval_branches"] > 1


def test_grpo_trainer_takes_an_agent_as_a_setting(caller, tmp_path):  # noqa: F811
    Ranks(partial(train_as_in_trl, caller, tmp_path), tmp_path).wait()
