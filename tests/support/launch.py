"""Run the real program as real ranks. They fork from a server that has done the slow imports once."""

import importlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from grpo import cli
from grpo.checkpoint.shards import read_shards
from grpo.commands.check import check
from grpo.errors import GrpoError
from grpo.files import read_log
from grpo.runtime.world import World

ROOT = Path(__file__).parents[2]
TOY_REWARDS = ROOT / "tests" / "support" / "toy_rewards.py"
TOY_CALLBACKS = ROOT / "tests" / "support" / "toy_callbacks.py"
RECORD_GROUPS = ["--callbacks", f"{TOY_CALLBACKS}:RecordGroups"]
RECORD_EVERY_STEP = ["--callbacks", f"{TOY_CALLBACKS}:RecordEveryStep"]
# The tests' oracles are the CPU's, so a machine's GPUs are hidden from all ranks that do not ask for them.
GPUS = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(64)))).split(",")[: torch.cuda.device_count()]
if "KEEP_GPUS" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
ALONE = World(torch.device("cpu"))
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.support.preload"])


# With more ranks than cores, gloo's threads keep preempting each other. This policy saves a third of a launch's time.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def slow(*values):
    """A case of a parametrized test that the quick tier leaves out, though it launches nothing."""
    return pytest.param(*values, marks=pytest.mark.slow)


def smoke(*values):
    """A case of a parametrized test that the quick tier keeps, though it launches."""
    return pytest.param(*values, marks=pytest.mark.smoke)


def check_that_the_test_may_launch():
    """conftest.py replaces it for each test that lacks the `launches` mark."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _rank_main(work, faults, rank, size, port, log):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    os.environ.update(LOCAL_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    # The fork server hides an ImportError of its preload, and each launch is then slow.
    importlib.import_module("tests.support.preload")
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}-{rank}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    for fault in faults:
        fault()
    work()


@dataclass
class Command:
    argv: list

    def __call__(self):
        cli.main([str(word) for word in self.argv])


class Ranks:
    def __init__(self, work, folder, size=1, faults=(), on_gpu=False):
        check_that_the_test_may_launch()
        self.log, port = Path(folder) / f"log-{time.monotonic_ns()}", free_port()
        context = multiprocessing.get_context("spawn") if on_gpu else SERVER  # its imports have seen no GPU
        self.processes = [
            context.Process(target=_rank_main, args=(work, faults, rank, size, port, self.log)) for rank in range(size)
        ]
        with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ",".join(GPUS), "KEEP_GPUS": "1"} if on_gpu else {}):
            for process in self.processes:
                process.start()

    def wait(self, code=0, timeout=120):
        """Fails if a rank hangs, or ends with another exit code than `code`. None accepts any."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in codes, f"a rank hangs:\n{self.read('*')}"
        assert code is None or set(codes) == {code}, f"exit codes {codes}:\n{self.read('*')}"
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def is_paused(self, rank):
        return psutil.Process(self.processes[rank].pid).status() == psutil.STATUS_STOPPED

    def go_on(self, rank):
        psutil.Process(self.processes[rank].pid).resume()

    def read(self, pattern):
        return "".join(path.read_text("utf-8") for path in sorted(self.log.parent.glob(f"{self.log.name}-{pattern}")))

    @property
    def out(self):
        return self.read("0.out")

    @property
    def err(self):
        return self.read("0.err")


class ToyRun:
    """A run folder, and the command that trains a tiny model in it."""

    def __init__(self, folder, model, data, **settings):
        self.folder, self.path = Path(folder), Path(folder) / "run"
        self.folder.mkdir(exist_ok=True)
        self.settings = {
            "model": model, "data": data, "output_dir": str(self.path), "rewards": [f"{TOY_REWARDS}:scatter"],
            "prompts_per_step": 3, "num_generations": 4, "max_completion_length": 10, "max_prompt_length": 64,
            "max_steps": 3, "learning_rate": 1e-3, "precision": "fp32", "micro_batch_tokens": 48,
        } | settings  # fmt: skip

    def arguments(self, *flags, stage=1, ds=None, offload=False):
        zero = {"stage": stage} | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
        if stage == 3:
            zero["stage3_param_persistence_threshold"] = 0  # or a tiny model would not be sharded at all
        (self.folder / "ds.json").write_text(json.dumps({"zero_optimization": zero} | (ds or {})))
        (self.folder / "toy.yaml").write_text(json.dumps(self.settings))
        return ["--config", self.folder / "toy.yaml", "--ds", self.folder / "ds.json", *flags]

    def start(self, *flags, ranks=1, faults=(), **layout):
        return Ranks(Command(["train", *self.arguments(*flags, **layout)]), self.folder, ranks, faults)

    def train(self, *flags, code=0, timeout=120, **options):
        return self.start(*flags, **options).wait(code, timeout)

    def check(self, *flags, **layout):
        """Run `grpo check` in this process. It makes the plan that `train` would, and loads no weights."""
        flags = cli.parse(["train", *map(str, self.arguments(*flags, **layout))])[1]
        check(cli.training_arguments(flags), ALONE, ranks=1)

    def refusal(self, *flags, **layout):
        """The message with which the plan refuses these flags."""
        with pytest.raises(GrpoError) as refused:
            self.check(*flags, **layout)
        assert refused.value.exit_code == 2
        return str(refused.value)

    def log(self, name="metrics"):
        """A log without its timings."""
        lines = read_log(self.path / f"{name}.jsonl")
        return [{key: value for key, value in line.items() if not key.startswith("seconds")} for line in lines]

    def column(self, key, name="metrics"):
        return [line[key] for line in self.log(name)]

    def tensors(self, step, stems=("model", "optimizer")):
        return {name: tensor for stem in stems for name, tensor in read_shards(self.path / f"checkpoint-{step}", stem)}

    def groups(self, step=None):
        """What RECORD_GROUPS wrote, or RECORD_EVERY_STEP of a step."""
        return json.loads((self.path / (f"groups-{step}.json" if step else "groups.json")).read_text())

    def checkpoints(self):
        return sorted(path.name.removeprefix("checkpoint-") for path in self.path.glob("checkpoint-*"))


def grpo(folder, *argv, code=0, ranks=1, faults=()):
    return Ranks(Command(list(argv)), folder, ranks, faults).wait(code)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def start_program(name, *arguments, log, **options):
    """A console script of this environment, with its output in a file."""
    check_that_the_test_may_launch()
    command = [str(Path(sys.executable).with_name(name)), *map(str, arguments)]
    with open(log, "wb") as file:
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=ROOT, **options)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
