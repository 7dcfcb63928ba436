"""What must hold on every engine. The same tests run on the stand-in and on vLLM, which keeps the stand-in true."""

import gc
import os
import signal
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from grpo import GRPOConfig, GRPOTrainer
from grpo.checkpoint import sampler_weights as sampler_weights
from grpo.checkpoint.sampler_weights import WeightsFolder
from grpo.engine.engine import Engine
from grpo.files import read_log
from grpo.sampling.vllm.engine import ENGINE_OPTIONS
from grpo.sampling.vllm.worker import WorkerExtension
from tests.engine.test_layouts import assert_same_gradient, plain_gradient
from tests.support import faults
from tests.support.launch import RECORD_EVERY_STEP, TOY_REWARDS, Command, Ranks, free_port, start_program, wait_until
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows
from tests.support.toy_rewards import scatter
from tests.support.vllm_servers import CPU_ENVIRONMENT, WIDE_HEADS, engines

pytestmark = pytest.mark.launches

ALL, SERVERS = engines("stand-in", "server", "colocated"), engines("stand-in", "server")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(run, engine, *flags, more_faults=(), **options):
    return run.train(*engine.flags, *flags, faults=[*engine.faults, *more_faults], timeout=600, **options)


def adapter_gradient(run, full_gradient):
    """Of the first step, in which B is 0. So A does not move, and B's gradient is the layer's times A transposed."""
    stored = load_file(run.path / "checkpoint-1" / "adapter_model.safetensors")
    adapter = {
        key.removeprefix("base_model.model.").replace(".weight", ".default.weight"): stored[key] for key in stored
    }
    gradient = {name: torch.zeros_like(weight) for name, weight in adapter.items()}
    for name in filter(lambda name: ".lora_B." in name, adapter):
        gradient[name] = full_gradient[name.partition("lora_B")[0] + "weight"] @ adapter[name.replace("_B", "_A")].T
    return gradient


@ALL
@pytest.mark.parametrize("kind", ["tied", "untied", "lora"])
def test_the_engine_follows_the_trainer_and_the_gradient_is_plain_pytorchs(toy, tmp_path, engine, kind):
    model = save_model(tmp_path / "model", make_lm("qwen2", tie_word_embeddings=kind != "untied", **WIDE_HEADS))
    run = toy(
        model=model, learning_rate=1e-2, lr_scheduler_type="constant", lora_rank=4 if kind == "lora" else 0, top_k=20,
        top_p=0.9, temperature=0.7, max_grad_norm=0, adam_beta1=0, save_steps=1,
    )  # fmt: skip
    train(run, engine(model), *RECORD_EVERY_STEP, ranks=2, stage=3)
    assert max(run.column("sampler_gap")) < 1e-3 and min(run.column("kl")[1:]) > 1e-3
    assert run.column("importance_weight") == pytest.approx([1] * 3, abs=1e-3), "top-k and top-p leave it alone"
    assert run.column("importance_cut") == run.column("policy_lag") == [0] * 3
    moments = run.tensors(1, ["optimizer"])
    gradient = {name.removesuffix(".exp_avg"): own for name, own in moments.items() if name.endswith(".exp_avg")}
    expected = plain_gradient(model, run.groups(1), temperature=0.7)
    assert_same_gradient(gradient, adapter_gradient(run, expected) if kind == "lora" else expected)
    assert not (run.path / ".vllm-weights").exists()


@ALL
@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 0.99999}])
def test_settings_and_stops_mean_what_they_do_with_the_built_in_sampler(toy, engine, narrowing):
    """Only the likeliest token can be drawn, so the two must agree. The evaluation is greedy."""
    settings = {"max_steps": 1, "prompts_per_step": 5, "eval_fraction": 0.3, "learning_rate": 0, **narrowing}
    (free := toy("free", **settings)).train(*RECORD_EVERY_STEP)
    text = max(free.column("completion", "samples"), key=len)
    settings["stop_strings"] = ["a b c", "d e f", "g h i", text[3:5], free.column("completion", "eval_samples")[0][5:7]]
    builtin, served = toy("builtin", **settings), toy("served", **settings)
    builtin.train(*RECORD_EVERY_STEP)
    train(served, engine(), *RECORD_EVERY_STEP, "--vllm_enable_sleep_mode")
    assert served.groups(1) == builtin.groups(1) != free.groups(1)
    for name in ("samples", "eval_samples"):
        assert served.log(name) == builtin.log(name)


def publish_only_the_first_weights():
    publish, folders = WeightsFolder.publish, []

    def stale(self, weights):
        if folders:
            list(weights)
        else:
            folders.append(publish(self, weights))
        return folders[0]

    WeightsFolder.publish = stale


@SERVERS
def test_a_stale_folder_stops_the_run(toy, engine):
    run = toy(learning_rate=1e-7)  # too small a step for any log-prob to show
    flags = ["--vllm_weight_transfer", "folder"]
    error = train(run, engine(), *flags, more_faults=[publish_only_the_first_weights], ranks=2, code=3).err
    assert "stale or foreign weights" in error and "Traceback" not in error
    assert run.checkpoints() == ["1"] and run.column("step") == [1]


def let_vllm_tie_the_output_layer():
    del ENGINE_OPTIONS["hf_overrides"]
    sampler_weights.with_all_tied_names = lambda model, shapes: shapes


def let_later_loads_do_nothing():
    load = WorkerExtension.grpo_load

    def stale(self, *args):
        status = load(self, *args)
        self.reload_weights = lambda weights_iterator: list(weights_iterator)
        return status

    WorkerExtension.grpo_load = stale


def fail_to_load_on_rank_1():
    def failing(self, weights, temperature):
        next(weights)
        raise KeyError("a tensor that vLLM does not know")

    if faults.on_rank(1):
        WorkerExtension.grpo_load = failing


@engines("colocated")
@pytest.mark.parametrize(
    ("fault", "learning_rate", "code", "steps", "message"),
    [
        (let_later_loads_do_nothing, 1e-7, 3, [1], "and kept other values"),
        # This case fails once vLLM reloads a tied output layer, and then that workaround can go.
        (let_vllm_tie_the_output_layer, 1e-2, 3, [], "vLLM does not compute the trainer's model of step 0"),
        (fail_to_load_on_rank_1, 1e-7, 2, [], "a tensor that vLLM does not know"),
    ],
)
def test_a_broken_load_stops_all_ranks(toy, engine, fault, learning_rate, code, steps, message):
    run = toy(learning_rate=learning_rate)
    assert message in train(run, engine(), more_faults=[fault], ranks=2, stage=3, code=code).err
    assert run.column("step") == steps and run.checkpoints() == [str(len(steps))]


@SERVERS
@pytest.mark.parametrize("flags", [[], ["--overlap_rollouts"], ["--max_staleness", 3]])
def test_a_server_that_is_killed_and_restarted_costs_no_step(toy, engine, flags):
    unbroken, run, server = toy("unbroken", max_steps=6), toy(max_steps=6), engine()
    train(unbroken, server, *flags, ranks=2)
    pause = partial(faults.signal_at_call, Engine, "begin_update", 2, signal.SIGSTOP, rank=0)
    ranks = run.start(*server.flags, *flags, ranks=2, faults=[pause])
    wait_until(lambda: ranks.is_paused(0))
    server.kill()
    ranks.go_on(0)
    wait_until(lambda: "Waiting up to 240 s for the vLLM server" in ranks.out)
    server.start()
    ranks.wait()
    assert run.column("epoch") == unbroken.column("epoch") and run.column("step") == [1, 2, 3, 4, 5, 6]
    assert flags or run.column("reward") == unbroken.column("reward"), (
        "what was sampled ahead is drawn with newer weights"
    )


@SERVERS
def test_a_trainer_that_is_killed_while_it_samples_ahead_draws_those_rows_again(toy, engine):
    settings = {"max_steps": 5, "save_steps": 1, "learning_rate": 1e-2, "eval_fraction": 0.3}
    unbroken, run, server = toy("unbroken", **settings), toy(**settings), engine()
    flags = ["--overlap_rollouts", *RECORD_EVERY_STEP]
    train(unbroken, server, *flags, ranks=2, stage=3)
    kill = partial(faults.signal_at_call, Engine, "begin_update", 3)
    train(run, server, *flags, more_faults=[kill], ranks=2, stage=3, code=-signal.SIGKILL)
    assert run.checkpoints() == ["1", "2"]
    train(run, server, *flags, "--resume", ranks=2, stage=3)
    assert (run.column("policy_lag"), unbroken.column("policy_lag")) == ([0, 1, 0, 1, 1], [0, 1, 1, 1, 1])
    prompts = [[[group[0][0] for group in own.groups(step)] for step in range(1, 6)] for own in (run, unbroken)]
    assert prompts[0] == prompts[1]


@ALL
def test_an_fp16_overflow_hands_over_to_the_built_in_sampler(toy, tmp_path, engine):
    """The probe's text does not overflow, so it is vLLM that meets the first overflow."""
    model = save_model(tmp_path / "model", faults.lm_that_overflows_on_one_token(**WIDE_HEADS))
    rows = [{"prompt": [{"role": "user", "content": f"say {n}"}]} for n in range(4)]
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), precision="fp16", max_steps=2)
    output = train(run, engine(model, "fp16"), ranks=2, stage=3).out
    assert "vLLM's logits are not finite" in output and output.count("goes on with the built-in sampler") == 1
    assert run.column("applied") == [True, True] and run.column("widened_blocks") == [1, 1]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("stand-in", ["--overlap_rollouts"]),
        pytest.param("colocated", [], marks=pytest.mark.vllm),
        pytest.param("server", [], marks=pytest.mark.vllm),
        pytest.param("server", ["--overlap_rollouts"], marks=pytest.mark.vllm),
    ],
    indirect=["engine"],
)
def test_the_reward_rises(toy, engine, flags):
    run = toy(rewards=[f"{TOY_REWARDS}:letters"], max_steps=20, num_generations=8, beta=0, learning_rate=2e-3)
    train(run, engine(), *flags)
    rewards = run.column("reward")
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.3


@engines("colocated")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("soft-capping", {"head_dim": 32, "query_pre_attn_scalar": 32}),  # vLLM gives it no output layer
        ("scaled logits", {}),
        ("learned positions", {}),
        ("mixed windows", {"head_dim": 32}),
    ],
)
def test_other_families(toy, tmp_path, engine, family, settings):
    run = toy(model=save_model(tmp_path / "model", make_lm(family, **WIDE_HEADS | settings)), learning_rate=1e-2)
    assert "Failed to load" not in train(run, engine()).read("*")
    assert max(run.column("sampler_gap")) < 1e-3


@engines("colocated")
def test_a_real_model_trains_on_lyrics(tmp_path, engine):
    config = huggingface_hub.try_to_load_from_cache(SMALL_MODEL, "config.json")
    if not isinstance(config, str):
        pytest.skip("the quickstart's model is not in the cache; run the quickstart once")
    flags = ["--model", Path(config).parent, "--output_dir", tmp_path / "run", "--max_steps", 3, "--use_vllm"]
    flags += ["--warm_start_steps", 10, "--prompts_per_step", 2, "--max_eval_rows", 2]
    Ranks(Command(["train", *flags]), tmp_path, faults=engine().faults).wait(timeout=900)
    lines = list(read_log(tmp_path / "run" / "metrics.jsonl"))
    assert len(lines) == 3 and all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.1 for line in lines)


def train_in_two_calls(model, folder):
    args = GRPOConfig(str(folder), max_steps=1, max_completion_length=6, bf16=False, learning_rate=1e-2, use_vllm=True)
    trainer = GRPOTrainer(model, scatter, args, toy_rows())
    trainer.train()
    trainer.train()
    assert [line["sampler_gap"] < 1e-3 for line in trainer.state.log_history] == [True, True]
    held = Counter(type(thing).__name__ for thing in gc.get_objects())
    counts = held["LLM"], held["LanguageModel"], gc.get_freeze_count()
    assert counts == (1, 0, 0), counts


@engines("colocated")
def test_a_second_run_in_the_process_takes_the_engine_over(tmp_path, wide_model, engine):
    Ranks(partial(train_in_two_calls, wide_model, tmp_path / "run"), tmp_path, faults=engine().faults).wait(timeout=600)


@pytest.mark.vllm
def test_the_real_launcher_ends_without_a_traceback(toy, tmp_path):
    run, log = toy(max_steps=1), tmp_path / "log"
    launcher = ["--master_port", free_port(), "--num_gpus", 2, "bin/train.py", *run.arguments("--use_vllm")]
    assert start_program("deepspeed", *launcher, log=log, env=os.environ | CPU_ENVIRONMENT).wait(600) == 0, (
        log.read_text()
    )
    assert "2 rank(s)" in log.read_text() and "Traceback" not in log.read_text()
