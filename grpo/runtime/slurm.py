"""Take this rank's place from Slurm, if `srun` started it."""

import os
import re
from collections.abc import Mapping

from grpo.runtime.network import interface_towards

# The ranks' port is one of these, which lie below the ports that Linux gives to outgoing connections.
FIRST_PORT = 20_000
PORTS = 10_000
MAX_STEP_ID = 0xFFFFFFF0  # higher ones stand for a batch script and for salloc's shell


def slurm_variables() -> dict[str, str]:
    """Return the variables that a launcher would have set, or none if this is not one of several tasks of `srun`.

    A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step, so a plain `python` in it stays one rank.
    """
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    step = slurm.get("STEP_ID", slurm.get("STEPID", ""))
    size = slurm.get("STEP_NUM_TASKS", slurm.get("NTASKS", "1"))
    is_step = step.isdecimal() and int(step) < MAX_STEP_ID
    if "RANK" in os.environ or not is_step or size == "1" or "PROCID" not in slurm or "PTY_PORT" in slurm:
        return {}
    # With --gpus-per-task, each task sees one card, which is then its card 0.
    sees_one_card = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()) == 1
    nodes = slurm.get("STEP_NODELIST") or slurm.get("JOB_NODELIST") or slurm.get("NODELIST", "localhost")
    local_size = _tasks_on_this_node(slurm) or int(size)
    variables = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or first_host(nodes),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_port_of(int(slurm.get("JOB_ID", 0)), int(step))),
        "RANK": slurm["PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": "0" if sees_one_card else slurm.get("LOCALID", "0"),
        "LOCAL_WORLD_SIZE": str(local_size),
    }
    # gloo would listen on the address of the machine's own name, which on many machines is a loopback address.
    if local_size < int(size) and "GLOO_SOCKET_IFNAME" not in os.environ:
        interface = interface_towards(variables["MASTER_ADDR"]) or interface_towards(last_host(nodes))
        if interface:
            variables["GLOO_SOCKET_IFNAME"] = interface
    return variables


def first_host(node_list: str) -> str:
    """Return the first name in one of Slurm's lists, such as gpu03 in `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]


def last_host(node_list: str) -> str:
    return re.sub(r"\[(?:[^]]*\D)?(\d+)]", r"\1", node_list).rpartition(",")[2]


def _port_of(job: int, step: int) -> int:
    return FIRST_PORT + (16 * job + step) % PORTS


def _tasks_on_this_node(slurm: Mapping[str, str]) -> int | None:
    """Read this node's entry from counts such as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm.get("STEP_TASKS_PER_NODE", slurm.get("TASKS_PER_NODE", "")))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(slurm.get("NODEID", 0))
    return counts[node] if node < len(counts) else None
