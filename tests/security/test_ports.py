"""Whatever listens does so on loopback, and whatever speaks HTTP asks for a key."""

import ipaddress
import os
import re
import signal
import socket
import sys
import xmlrpc.client
from dataclasses import replace

import httpx2
import psutil
import pytest

from grpo.runtime import rendezvous
from grpo.sampling.vllm.link import arrival, attending, hosting
from tests.support.launch import free_port, start_program, wait_until
from tests.support.tiny import make_lm, save_model
from tests.support.vllm_servers import WIDE_HEADS, StandIn
from tests.support.written_runs import write_learning_run

PAUSE = """
import os, pathlib, time, grpo

class Pause(grpo.Callback):
    def on_step_end(self, result):
        paused = pathlib.Path(__file__).with_name("paused")
        paused.touch()
        while paused.exists():
            time.sleep(0.01)
"""


def listening(*pids):
    """The TCP addresses on which these processes and their children listen."""
    processes = [psutil.Process(pid) for pid in pids]
    processes += [child for process in processes for child in process.children(recursive=True)]
    sockets = [connection for process in processes for connection in process.net_connections("tcp")]
    return {tuple(connection.laddr) for connection in sockets if connection.status == psutil.CONN_LISTEN}


def beyond_loopback(addresses):
    parsed = {address: ipaddress.ip_address(address[0]) for address in addresses}
    return [address for address, ip in parsed.items() if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback]


def status_of(url, **options):
    return httpx2.get(url, trust_env=False, **options).status_code


def listening_in_a_step(paused, *pids):
    wait_until(paused.exists)
    addresses = listening(*pids)
    paused.unlink()
    return addresses


def meet_at_the_machines_name():
    """Slurm gives this address even to the ranks of one machine."""
    os.environ["MASTER_ADDR"] = socket.gethostname()


@pytest.mark.launches
def test_every_socket_is_on_loopback_and_every_http_server_needs_a_key(toy, tmp_path):
    (tmp_path / "pause.py").write_text(PAUSE)
    paused, model = tmp_path / "paused", save_model(tmp_path / "wide", make_lm("qwen2", **WIDE_HEADS))
    settings = {"max_steps": 1, "model": model, "callbacks": [f"{tmp_path}/pause.py:Pause"]}
    sockets = {}

    program = start_program("grpo", "train", *toy("one", **settings).arguments(), log=tmp_path / "one.log")
    sockets["one rank"] = listening_in_a_step(paused, program.pid)
    assert program.wait(120) == 0

    before = listening(os.getpid())
    with StandIn(model) as server:
        two = toy("two", **settings).start(*server.flags, ranks=2, faults=[meet_at_the_machines_name])
        sockets["two ranks and a server"] = listening_in_a_step(paused, os.getpid()) - before
        assert "Warning" not in two.wait().out
        assert ("127.0.0.1", server.port) in sockets["two ranks and a server"]
        assert status_of(f"{server.url}/v1/models") == 401
        assert status_of(f"{server.url}/v1/models", headers={"Authorization": "Bearer"}) == 401
        assert status_of(f"{server.url}/v1/models", headers={"Authorization": f"Bearer {server.key}"}) == 200

    log = tmp_path / "view.log"
    view = start_program("grpo", "view", write_learning_run(tmp_path / "written").path, "--port", 0, log=log)
    try:
        wait_until(lambda: "Open" in log.read_text() or view.poll() is not None)
        address, token = re.search(r"(http://\S+/)\?token=(\S+)", log.read_text()).groups()
        sockets["view"] = listening(view.pid)
        for page in ("", "rollouts", "rollouts?token=", f"rollouts?token={token[:-1]}", "rollouts?token=é"):
            assert status_of(address + page) == 403
        assert status_of(f"{address}rollouts?token={token}") == 200
    finally:
        view.send_signal(signal.SIGINT)
        view.wait(20)

    assert len(sockets["view"]) == 1 and len(sockets["two ranks and a server"]) > 3
    assert {name: beyond_loopback(addresses) for name, addresses in sockets.items()} == dict.fromkeys(sockets, [])


@pytest.mark.launches
def test_deepspeeds_launcher_leaves_the_store_to_the_ranks_and_so_on_loopback(toy, tmp_path):
    (tmp_path / "pause.py").write_text(PAUSE)
    run, port = toy(max_steps=1, callbacks=[f"{tmp_path}/pause.py:Pause"]), free_port()
    launcher = ["--num_gpus", 2, "--master_port", port, "bin/train.py"]
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    program = start_program("deepspeed", *launcher, *run.arguments(), log=tmp_path / "log", env=environment)
    addresses = listening_in_a_step(tmp_path / "paused", program.pid)
    assert program.wait(120) == 0
    assert ("127.0.0.1", port) in addresses and beyond_loopback(addresses) == []


@pytest.mark.launches
def test_one_rank_needs_no_port_to_meet_on(toy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        environment["MASTER_PORT"] = str(taken.getsockname()[1])
        run = toy(max_steps=1)
        assert start_program("grpo", "train", *run.arguments(), log=run.folder / "log", env=environment).wait(120) == 0


@pytest.mark.parametrize(
    ("variables", "interface"),
    [
        ({}, "lo"),
        ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node-1"}, "lo"),
        ({"WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, "lo"),
        ({"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "GLOO_SOCKET_IFNAME": "ib0"}, None),
        ({"WORLD_SIZE": "4", "LOCAL_SIZE": "2", "MASTER_ADDR": "node-1"}, None),
        ({"WORLD_SIZE": "2", "MASTER_ADDR": "node-1"}, None),
    ],
)
def test_ranks_leave_loopback_only_for_other_machines_or_if_told(monkeypatch, variables, interface):
    monkeypatch.setattr(os, "environ", variables)
    assert rendezvous.loopback_variables().get("GLOO_SOCKET_IFNAME") == interface


def test_only_who_was_told_the_secret_joins_a_transfer_of_weights():
    with hosting("127.0.0.1", 2, "gloo", 8) as (meeting, store):
        store.set("where the trainer listens", "here")
        for guess in ("", "RPC2", meeting.secret[:-1]):
            with pytest.raises(xmlrpc.client.ProtocolError), attending(replace(meeting, secret=guess), 1):
                pass
        assert not store.check([arrival(1)])
        with attending(meeting, 1) as mirror:
            assert store.check([arrival(1)]) and mirror.get("where the trainer listens") == b"here"
    assert (meeting.address, meeting.port) not in listening(os.getpid()) and meeting.secret not in repr(meeting)
