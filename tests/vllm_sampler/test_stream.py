"""Weights that reach the servers over the network."""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import httpx2
import pytest

from grpo.checkpoint.sampler_weights import WeightsFolder
from grpo.config.recipe import Config
from grpo.sampling.vllm import colocated
from grpo.sampling.vllm.transfer import StreamTransfer
from tests.support import faults
from tests.support.launch import ALONE, wait_until
from tests.support.tiny import make_lm, save_model
from tests.support.vllm_servers import WIDE_HEADS, RealServer, StandIn, engines
from tests.vllm_sampler.test_engines import SERVERS, train
from tests.vllm_sampler.test_faults import IMPATIENT, refuse, retry_at_once

launches = pytest.mark.launches
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}


def write_no_weight_file():
    WeightsFolder.publish = None


@launches
@pytest.mark.parametrize(
    ("engine", "kind"),
    [("stand-in", "tied"), *(pytest.param("server", kind, marks=pytest.mark.vllm) for kind in ("tied", "experts"))],
    indirect=["engine"],
)
def test_a_stream_writes_no_file_and_keeps_the_gap_small_with_and_without_lora(toy, tmp_path, engine, kind):
    lm = make_lm("qwen3_moe", **WIDE_HEADS, **EXPERTS) if kind == "experts" else make_lm("qwen2", **WIDE_HEADS)
    assert kind == "experts" or lm.config.tie_word_embeddings
    server = engine(model := save_model(tmp_path / "model", lm))
    for rank in (0, 4):
        run = toy(f"rank-{rank}", model=model, learning_rate=1e-2, lora_rank=rank)
        train(run, server, more_faults=[write_no_weight_file], ranks=2, stage=3)
        print("The sampler gap is", run.column("sampler_gap"))
        assert max(run.column("sampler_gap")) < 1e-3 < min(run.column("kl")[1:])


@launches
@SERVERS
def test_a_trainer_that_dies_in_a_transfer_leaves_the_server_usable(toy, engine):
    run, server = toy(save_steps=1), engine()
    kill = partial(faults.signal_at_call, StreamTransfer, "_send_bucket", 5)
    train(run, server, more_faults=[kill], code=-signal.SIGKILL)
    train(run, server, "--resume", "auto", more_faults=[write_no_weight_file], ranks=2)
    assert len(run.log()) == 3 and max(run.column("sampler_gap")) < 1e-3


def at_bucket(server, count, action):
    buckets = []

    def on_request(path, _body, _headers):
        buckets.extend([path] * (path == "/update_weights"))
        if path == "/update_weights" and len(buckets) in count:
            action()

    server.on_request = on_request


def crash(server):
    server.worker.weight_transfer_engine.shutdown()
    server.forget()
    refuse(None)


@launches
@pytest.mark.parametrize("flags", [[], ["--max_staleness", 2]])
def test_a_server_that_dies_in_a_transfer_gets_the_weights_again(toy, stand_in, flags):
    run = toy()
    stand_in.on_request = lambda path, *_: path == "/resume" and at_bucket(stand_in, [2], partial(crash, stand_in))
    output = run.train(*stand_in.flags, *flags, ranks=2, stage=3, faults=[retry_at_once, write_no_weight_file]).out
    assert "broke off" in output and run.column("epoch") == pytest.approx([3 / 7, 6 / 7, 1])
    assert ("rollouts are drawn again" in output) == bool(flags) and max(run.column("sampler_gap")) < (
        1 if flags else 1e-3
    )


@launches
@pytest.mark.parametrize("action", ["crash", "hang"])
def test_a_server_that_fails_in_every_transfer_ends_in_a_clear_stop(toy, stand_in, action):
    run = toy()
    at_bucket(stand_in, range(6, 10**6), partial(crash, stand_in) if action == "crash" else partial(time.sleep, 4))
    error = run.train(*stand_in.flags, "--vllm_server_timeout", 2, ranks=2, code=2, timeout=60).err
    assert "could not be sent to vLLM" in error and "Traceback" not in error and run.checkpoints() == ["1"]


@launches
def test_a_long_sync_is_not_taken_for_a_stall_of_the_requests_that_it_pauses(toy, stand_in):
    syncs, answer = [], stand_in.answer

    def answer_slowly(path, body):
        """The second sync takes several timeouts, and the second step's requests are open through it."""
        syncs.extend([path] * (path == "/resume"))
        time.sleep(0.8 * (len(syncs) == 1 and "weight" in path))
        wait_until(lambda: body.get("priority", 0) < 3 or len(syncs) > 1)
        stand_in.worker.tokens += path == "/metrics" and stand_in.is_running.is_set()
        return answer(path, body)

    stand_in.answer = answer_slowly
    assert "Waiting" not in toy(max_steps=2).train(*stand_in.flags, *IMPATIENT, "--max_staleness", 2).out


@launches
def test_workers_that_cannot_reach_the_trainer_read_the_folder_unless_that_is_ruled_out(toy, stand_in):
    stand_in.worker.weight_transfer_engine.init_transfer_engine = lambda meeting: None
    run = toy()
    assert run.train(*stand_in.flags, ranks=2).out.count("They go through the run folder") == 1
    assert max(run.column("sampler_gap")) < 1e-3
    error = toy("strict").train(*stand_in.flags, *IMPATIENT, "--vllm_weight_transfer", "stream", code=2).err
    assert "cannot reach this machine" in error


@launches
@pytest.mark.parametrize("transfer", ["stream", "folder"])
def test_several_servers_share_the_requests_and_change_no_result(toy, stand_in, wide_model, transfer):
    one, three = toy("one"), toy("three", vllm_weight_transfer=transfer)
    one.train(*stand_in.flags, ranks=2)
    with ExitStack() as stack:
        servers = [stack.enter_context(StandIn(wide_model)) for _ in range(3)]
        three.train(*stand_in.flags[:-1], ",".join(server.url for server in servers), ranks=2)
    tokens = [server.worker.tokens for server in servers]
    assert three.log() == one.log() and min(tokens) > max(tokens) / 2


@launches
@pytest.mark.vllm
def test_the_api_key_guards_the_routes_that_run_code(wide_model, toy, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame")
    with RealServer(wide_model) as server:
        answer = httpx2.post(f"{server.url}/collective_rpc", json={"method": "grpo_report"}, trust_env=False)
        assert answer.status_code == 401
        toy(max_steps=1).train(*server.flags, faults=[set_key])


def set_key():
    os.environ["VLLM_API_KEY"] = "open-sesame"


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.36.0"])
def test_a_colocated_engines_limits_follow_the_job(monkeypatch, tmp_path, version):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    config = Config(
        model="m", data="d", precision="bf16", prompts_per_step=2, max_prompt_length=20, max_completion_length=9
    )
    options = colocated.engine_options(tmp_path, config, ALONE)
    assert options["max_num_seqs"] == 2 * 8 + 16 and options["max_num_batched_tokens"] == 32 * 29
    assert options.get("enable_extensible_kv_cache") is (False if version == "0.36.0" else None)


def require_two_sequences():
    make = colocated._engine

    def checked(options):
        llm = make(options)
        assert llm.llm_engine.vllm_config.scheduler_config.max_num_seqs == 2
        return llm

    colocated._engine = checked


@launches
@engines("colocated")
def test_engine_kwargs_reach_the_engine(toy, engine):
    run = toy(max_steps=1)
    train(run, engine(), "--vllm_engine_kwargs", "max_num_seqs=2", more_faults=[require_two_sequences])
    assert run.column("sampler_gap")[0] < 1e-3
