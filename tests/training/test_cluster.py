"""Runs that Slurm or Accelerate starts."""

import os
import subprocess
import sys

import pytest

from grpo.runtime.slurm import first_host, last_host, slurm_variables
from tests.support.launch import ROOT, assert_identical, free_port, start_program

JOB = {"JOB_ID": "7", "NTASKS": "20", "PROCID": "17", "LOCALID": "1", "NODEID": "2", "JOB_NODELIST": "localhost"}
STEP = JOB | {"STEP_ID": "0", "STEP_NUM_TASKS": "20", "STEP_TASKS_PER_NODE": "8(x2),4"}


def variables_with(monkeypatch, slurm, **others):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()} | others)
    return slurm_variables()


def test_a_task_of_srun_takes_its_place_from_slurm(monkeypatch):
    assert variables_with(monkeypatch, STEP) == {
        "RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "localhost",
        "MASTER_PORT": "20112",
    }  # fmt: skip
    own = variables_with(monkeypatch, STEP, CUDA_VISIBLE_DEVICES="5", MASTER_PORT="1234", GLOO_SOCKET_IFNAME="ib0")
    assert (own["LOCAL_RANK"], own["MASTER_PORT"]) == ("0", "1234") and "GLOO_SOCKET_IFNAME" not in own


@pytest.mark.parametrize(
    ("slurm", "others"),
    [
        (JOB, {}),  # a batch script
        (STEP | {"STEP_ID": "4294967290"}, {}),  # salloc's shell
        (STEP | {"PTY_PORT": "1"}, {}),
        (STEP | {"STEP_NUM_TASKS": "1"}, {}),
        (STEP, {"RANK": "3"}),  # srun torchrun
    ],
)
def test_any_other_process_in_a_job_is_left_alone(monkeypatch, slurm, others):
    assert not variables_with(monkeypatch, slurm, **others)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[03-05,09],x1", "gpu03"), ("x1,gpu[3,5]", "x1"), ("r[2,4]n[7-8]-ib", "r2n7-ib")],
)
def test_the_first_host_of_a_list(nodes, first):
    assert first_host(nodes) == first


def test_the_first_machine_finds_its_interface_on_the_way_to_the_last(monkeypatch):
    monkeypatch.setattr("grpo.runtime.slurm.interface_towards", {"gpu12": "eth7"}.get)  # gpu03 is loopback here
    assert variables_with(monkeypatch, STEP | {"STEP_NODELIST": "gpu[03-05,09-12]"})["GLOO_SOCKET_IFNAME"] == "eth7"
    assert (last_host("a[1-2],b"), last_host("r[2,4]n[7]")) == ("b", "r4n7")


@pytest.fixture
def two_hosts():
    """Two network namespaces that are joined by a cable, and reach nothing else."""
    names = [f"grpo{os.getpid()}{side}" for side in "ab"]
    script = f"ip netns add {names[0]}; ip netns add {names[1]}; "
    script += f"ip link add eth7 netns {names[0]} type veth peer name eth7 netns {names[1]}; "
    for number, name in enumerate(names, 1):
        script += f"ip -n {name} addr add 192.0.2.{number}/24 dev eth7; "
        script += f"ip -n {name} link set eth7 up; ip -n {name} link set lo up; "
    try:
        if subprocess.run(["bash", "-ec", script], capture_output=True).returncode:
            pytest.skip("network namespaces need root and iproute2")
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)


@pytest.mark.launches
def test_two_hosts_train_and_resume_from_slurms_variables(toy, two_hosts):
    run, local = toy(max_steps=2, lr_scheduler_type="constant"), toy("local", lr_scheduler_type="constant")

    def srun(*flags):
        command, tasks = [sys.executable, "-m", "grpo", "train", *map(str, run.arguments(*flags, stage=3))], []
        for rank, host in enumerate(two_hosts):
            slurm = STEP | {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "STEP_NODELIST": "192.0.2.[1-2]"}
            slurm |= {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)"}
            env = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"OMP_NUM_THREADS": "1"}
            with open(run.folder / f"{rank}.log", "wb") as log:
                options = {"env": env, "stdout": log, "stderr": log, "cwd": ROOT}
                tasks.append(subprocess.Popen(["ip", "netns", "exec", host, *command], **options))
        try:
            codes = [task.wait(180) for task in tasks]
        finally:
            for task in tasks:
                task.kill()
        assert codes == [0, 0], "".join(path.read_text() for path in run.folder.glob("*.log"))
        return (run.folder / "0.log").read_text()

    assert "2 rank(s)" in srun("--resume", "auto") and "Resuming" in srun("--resume", "auto", "--max_steps", "3")
    local.train(ranks=2, stage=3)
    assert_identical(run.tensors(3), local.tensors(3))


@pytest.mark.parametrize(
    ("code", "job", "is_requeued"),
    [
        (143, {"left": "9:41"}, True),
        (143, {"left": "10:58"}, True),  # the signal came early
        (143, {"left": "0:08", "limit": "30:00"}, True),
        (143, {"preempted": "2026-03-01T10:00:00"}, True),  # in its grace time
        (143, {"state": "COMPLETING", "left": "9:41"}, False),
        (143, {}, False),  # one task failed, and Slurm ended the others
        (143, {"left": "1:09:08"}, False),
        (143, {"left": "1-00:09:08", "limit": "2-00:00:00"}, False),
        (143, {"left": "UNLIMITED", "limit": "UNLIMITED"}, False),
        (143, {"left": "4:30", "limit": "5:00"}, False),
        (2, {"left": "9:41"}, False),
        (0, {"left": "9:41"}, False),
    ],
)
def test_the_batch_script_outlasts_its_signal_and_requeues_only_at_the_time_limit_or_a_preemption(
    tmp_path, code, job, is_requeued
):
    job = {"state": "RUNNING", "left": "23:58:09", "limit": "1-00:00:00", "preempted": "None"} | job
    programs = {
        "srun": f'echo "$@"; kill -TERM $PPID; exit {code}',
        "squeue": 'case "$*" in *%T) echo $state;; *%L) echo $left;; *%l) echo $limit;; esac',
        "scontrol": 'echo "$@" PreemptEligibleTime=2026-03-01T09:00:00 PreemptTime=$preempted',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | job
    done = subprocess.run(["bash", ROOT / "bin/slurm.sbatch", "--seed", "1"], env=env, capture_output=True, text=True)
    assert "grpo train --seed 1 --resume auto" in done.stdout and done.returncode == code
    assert ("requeue 7" in done.stdout) == is_requeued and "slurm.sbatch: line" not in done.stderr


@pytest.mark.launches
def test_accelerates_launcher_starts_two_ranks(toy, tmp_path):
    run, log = toy(max_steps=1), tmp_path / "log"
    launcher = ["launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port(), "bin/train.py"]
    assert start_program("accelerate", *launcher, *run.arguments(), log=log).wait(180) == 0, log.read_text()
    assert "2 rank(s)" in log.read_text() and run.checkpoints() == ["1"]
