"""Servers that are slow, gone, wrong or shared, and machines on which vLLM cannot run."""

import io
import os
import random
import signal
import socket
import threading
import time
from contextlib import nullcontext
from functools import partial
from importlib import metadata

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

from grpo import cli
from grpo.commands import serve
from grpo.console import Console
from grpo.errors import InputError, SamplerError
from grpo.keys import key_path
from grpo.sampling.vllm import client, engine
from grpo.sampling.vllm.api_key import client_key
from grpo.training import models
from tests.support.launch import free_port, grpo, wait_until
from tests.support.vllm_servers import Refusal, StandIn, Worker

IMPATIENT, FOLDER = ["--vllm_server_timeout", 1], ["--vllm_weight_transfer", "folder"]


def retry_at_once():
    client.RETRY_SECONDS = 0.01


def after_loads(server, count, action):
    """Call `action(body)` for each completion that is requested once `count` sets of weights have been sent."""
    loads = []

    def on_request(path, body, _headers):
        if path == "/resume":
            loads.append(body)
        if len(loads) >= count and path == "/v1/completions":
            action(body)

    server.on_request = on_request


def refuse(status, _body=None):
    raise Refusal(status)


@pytest.mark.launches
def test_requests_that_fail_are_repeated_and_change_nothing(toy, stand_in):
    calm, run, rng = toy("calm"), toy(), random.Random(0)
    calm.train(*stand_in.flags, ranks=2)

    def fail_a_fifth(*_):
        if rng.random() < 0.2:
            refuse(rng.choice([429, 500, 503, None]))

    stand_in.on_request = fail_a_fifth
    assert "Waiting up to" in run.train(*stand_in.flags, ranks=2, faults=[retry_at_once]).out
    assert run.log() == calm.log()


@pytest.mark.launches
def test_what_a_restarted_server_drew_from_its_random_weights_is_dropped(toy, stand_in):
    calm, run, requests = toy("calm"), toy(), []
    calm.train(*stand_in.flags)

    def restart_once(body):
        with stand_in.lock:
            requests.append(body)
            if len(requests) == 18:
                stand_in.forget()

    after_loads(stand_in, 2, restart_once)
    assert "has restarted" in run.train(*stand_in.flags, faults=[retry_at_once]).out
    assert run.log() == calm.log()


@pytest.mark.launches
def test_requests_are_concurrent_and_weights_in_a_folder_never_pile_up(toy, stand_in):
    run, all_of_a_step, copies = toy(max_steps=2), threading.Barrier(12, timeout=20), []

    def meet(body):
        if "seed" in body:
            copies.append(len(os.listdir(run.path / ".vllm-weights")))
            all_of_a_step.wait()

    after_loads(stand_in, 1, meet)
    run.train(*stand_in.flags, *IMPATIENT, *FOLDER)
    assert copies == [1] * 24


@pytest.mark.launches
@pytest.mark.parametrize(
    ("action", "flags", "cause"),
    [
        (partial(refuse, 503), [], "503"),
        (lambda body: time.sleep(30), [], "it has sampled no token for 1 s"),
        (partial(refuse, None), ["--overlap_rollouts"], "disconnected"),
        (partial(refuse, 400), [], "refuses the trainer"),
    ],
)
def test_a_server_that_stays_away_saves_and_stops_the_run(toy, stand_in, action, flags, cause):
    run = toy(max_steps=4)
    after_loads(stand_in, 2, action)
    error = run.train(*stand_in.flags, *IMPATIENT, *flags, ranks=2, code=2).err
    assert cause in error and "Traceback" not in error and run.checkpoints() == ["1"]
    after_loads(stand_in, 1, lambda body: None)
    run.train("--resume")
    assert run.column("epoch") == pytest.approx([3 / 7, 6 / 7, 1, 10 / 7])


@pytest.mark.launches
def test_a_server_that_is_busy_with_other_requests_is_waited_for(toy, stand_in):
    def sample_for_others(body):
        for _ in range(15 * ("seed" in body)):
            stand_in.worker.tokens += 1
            time.sleep(0.2)

    after_loads(stand_in, 1, sample_for_others)
    assert "Waiting" not in toy(max_steps=1).train(*stand_in.flags, *IMPATIENT).out


@pytest.mark.parametrize(("outages", "succeeds"), [(client.MAX_OUTAGES, True), (client.MAX_OUTAGES + 1, False)])
def test_a_server_that_has_worked_again_gets_a_new_timeout_but_not_for_ever(monkeypatch, outages, succeeds):
    patient, attempts = client.Client("http://127.0.0.1", 0.01, Console(io.StringIO())), []
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.02)

    async def attempt():
        attempts.append(None)
        patient._chunks += 1
        if len(attempts) <= outages:
            raise client.Unavailable("it has restarted")

    with nullcontext() if succeeds else pytest.raises(SamplerError, match="has failed for"):
        client.run(patient.retrying(attempt))
    assert len(attempts) == client.MAX_OUTAGES + 1


def test_an_engine_whose_report_is_not_heard_gives_no_token_from_wrong_weights(wide_model):
    worker = Worker(wide_model, "fp32")
    worker.grpo_load_folder(wide_model, "1.0", "the checksum of other weights")
    assert worker.compute_logits([5, 6]).isnan().all()


@pytest.mark.launches
def test_a_signal_ends_the_wait_for_a_server(toy, stand_in):
    run = toy()
    after_loads(stand_in, 2, partial(refuse, 503))
    ranks = run.start(*stand_in.flags, ranks=2)
    wait_until(lambda: "Waiting up to" in ranks.out)
    ranks.processes[1].terminate()
    ranks.wait(128 + signal.SIGTERM, timeout=30)
    assert run.checkpoints() == ["1"]


@pytest.mark.launches
def test_weights_that_change_behind_the_trainers_back_stop_the_run(toy, stand_in):
    run = toy()
    after_loads(stand_in, 2, lambda body: stand_in.worker.lm.lm_head.weight.normal_(0, 0.05))
    assert "log-probs differ by" in run.train(*stand_in.flags, ranks=2, code=3).err
    assert run.column("step") == [1] and run.checkpoints() == ["1"]


@pytest.mark.launches
def test_a_server_that_another_run_takes_over_stops_the_run(toy, stand_in, wide_model):
    def load_another_runs(_body):
        with stand_in.lock:
            stand_in.worker.grpo_load(load_file(f"{wide_model}/model.safetensors").items(), 1.0)

    after_loads(stand_in, 2, load_another_runs)
    assert "serves no other run" in toy().train(*stand_in.flags, code=3).err


@pytest.mark.launches
def test_a_server_that_cannot_see_the_folder_says_so(toy, stand_in):
    def look_elsewhere(_path, body, _headers):
        if body.get("method") == "grpo_load_folder":
            body["args"][0] = "/on/another/machine"

    stand_in.on_request = look_elsewhere
    assert "must see output_dir at the same path" in toy().train(*stand_in.flags, *IMPATIENT, *FOLDER, code=2).err


@pytest.mark.launches
@pytest.mark.parametrize(
    ("card", "flags", "message"),
    [
        ({"id": "Qwen/Qwen3-4B"}, [], "was not started by `grpo serve`"),
        ({}, ["--precision", "bf16"], "computes in fp32, and this run in bf16"),
        ({"max_model_len": 50}, [], "--max-model-len 74"),
    ],
)
def test_a_server_that_cannot_serve_the_run_is_refused(toy, stand_in, card, flags, message):
    stand_in.card |= card
    assert message in toy().train(*stand_in.flags, *flags, code=2).err


def never_load():
    models.load_weights = None


@pytest.mark.launches
def test_another_model_and_no_server_are_found_before_the_model_loads(toy, tiny_model):
    run = toy()
    with StandIn(tiny_model) as server:
        assert f"has another model, {tiny_model}" in run.train(*server.flags, faults=[never_load], code=2).err
    assert "Start it with `grpo serve`" in run.train(*server.flags, *IMPATIENT, faults=[never_load], code=2).err


@pytest.mark.launches
def test_the_api_key_reaches_the_server_and_no_file(toy, stand_in):
    stand_in.key, run = "open-sesame", toy(max_steps=1)
    assert "Set VLLM_API_KEY" in run.train(*stand_in.flags, code=2).err
    run.train(*stand_in.flags, faults=[set_api_key])
    assert not any(b"open-sesame" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())


def set_api_key():
    os.environ["VLLM_API_KEY"] = "open-sesame"


def pretend_version(version):
    real_version = metadata.version

    def installed(name):
        if name == "vllm" and version is None:
            raise metadata.PackageNotFoundError(name)
        return version if name == "vllm" else real_version(name)

    metadata.version = installed


@pytest.mark.launches
@pytest.mark.parametrize(
    ("version", "command", "code", "message"),
    [
        (None, "check", 0, "would stop on this machine"),
        (None, "train", 2, "vLLM is not installed"),
        ("0.11.2", "train", 2, "too old"),
        ("0.99.0", "check", 0, "vLLM 0.99 is newer than this trainer knows"),
    ],
)
def test_a_missing_or_untested_vllm(toy, tmp_path, version, command, code, message):
    arguments = toy().arguments("--use_vllm")
    assert message in grpo(tmp_path, command, *arguments, faults=[partial(pretend_version, version)], code=code).read(
        "*"
    )


def test_a_card_that_vllm_does_not_support(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    with pytest.raises(InputError, match="does not support the Tesla V100.*use_vllm to false"):
        engine.check_installation(torch.device("cuda"), Console(io.StringIO()))


@pytest.fixture
def serving(wide_model, monkeypatch):
    """`serving(*flags)` gives the command and the environment with which `grpo serve` starts vLLM, or None."""
    started = []
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(serve, "check_installation", lambda device, console: None)
    monkeypatch.setattr("grpo.sampling.vllm.engine.installed_version", lambda: Version("0.32"))
    monkeypatch.setattr(os, "execve", lambda _, command, environment: started.append((" ".join(command), environment)))

    def start(*flags, port=None):
        cli._exit_code_of(["serve", "--model", wide_model, "--port", str(port or free_port()), *flags])
        return started.pop() if started else None

    return start


def test_serve_stays_on_loopback_unless_told_and_passes_flags_on(serving, capsys):
    command, environment = serving("--tensor-parallel-size", "2", "-O1")
    assert "--host 127.0.0.1 " in command and command.endswith(" --tensor-parallel-size 2 -O1")
    assert (environment["VLLM_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert not capsys.readouterr().err
    assert "GLOO_SOCKET_IFNAME" not in serving("--nnodes", "2")[1]
    assert serving("--dtype=half") is None
    assert "Use --precision" in capsys.readouterr().err


def test_a_newer_server_leaves_room_on_its_card_for_a_weight_sync(serving, monkeypatch):
    assert "extensible" not in serving()[0]
    monkeypatch.setattr("grpo.sampling.vllm.engine.installed_version", lambda: Version("0.34"))
    assert " --no-enable-extensible-kv-cache --dtype " in serving()[0]


def test_serve_makes_a_key_that_the_trainer_finds_and_a_second_start_leaves_alone(serving, capsys):
    port = free_port()
    command, environment = serving(port=port)
    key = environment["VLLM_API_KEY"]
    assert key not in command + capsys.readouterr().err
    assert client_key(f"http://localhost:{port}") == key and client_key(f"http://192.0.2.1:{port}") is None
    [file] = key_path("runs").parent.glob(f"server-*-{port}.key")
    assert file.stat().st_mode & 0o777 == 0o600
    with socket.create_server(("127.0.0.1", port)):
        assert serving(port=port) is None and "Give another --port" in capsys.readouterr().err
    assert client_key(f"http://127.0.0.1:{port}") == key
    assert serving(port=port)[1]["VLLM_API_KEY"] != key


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", socket.gethostname() + ".example"])
def test_serve_leaves_loopback_only_with_a_key_of_the_users(serving, monkeypatch, capsys, host):
    monkeypatch.setenv("VLLM_API_KEY", " ")
    assert serving("--host", host) is None and "Set VLLM_API_KEY" in capsys.readouterr().err
    command, environment = serving("--host", host, "--api-key", "sesame")
    assert environment["VLLM_API_KEY"] == "sesame" and "sesame" not in command
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert serving("--host", host)[1]["VLLM_API_KEY"] == "sesame"


@pytest.mark.launches
def test_weights_that_are_read_and_dropped_stop_the_run_however_small_the_step(toy, stand_in):
    def drop_later_loads(_body):
        stand_in.worker.reload_weights = lambda weights_iterator: list(weights_iterator)

    after_loads(stand_in, 1, drop_later_loads)
    assert "and kept other values" in toy(learning_rate=1e-7).train(*stand_in.flags, code=3).err
