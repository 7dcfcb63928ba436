"""What a step, a failed run or a timed-out tool held is freed."""

import gc
import subprocess
import weakref
from functools import partial

import psutil
import pytest
import torch

import grpo
from grpo.rollout.workers import Call, Workers
from grpo.runtime.children import clean_forks
from tests.support.launch import Ranks, wait_until
from tests.support.tiny import toy_rows
from tests.support.toy_rewards import scatter


def live(*type_names):
    return sum(type(thing).__name__ in type_names for thing in gc.get_objects())


class CountTensors(grpo.Callback):
    def on_start(self, info):
        self.counts = []
        gc.collect()
        gc.disable()

    def on_step_end(self, result):
        self.counts.append(live("Tensor"))

    def on_end(self, final):
        assert self.counts[1] == self.counts[-1], self.counts


@pytest.mark.launches
@pytest.mark.parametrize(
    ("stage", "settings"), [(1, {}), (3, {"gradient_checkpointing": True}), (2, {"lora_rank": 2, "num_iterations": 2})]
)
def test_a_steps_tensors_are_freed_without_the_garbage_collector(toy, stage, settings):
    toy(max_steps=5, callbacks=[f"{__file__}:CountTensors"], **settings).train(stage=stage)


class Failing:
    instances = weakref.WeakSet()

    def __init__(self):
        self.instances.add(self)

    def __call__(self, completion_ids, step):
        return scatter(completion_ids) if step < 2 else 1 / 0


def fail_and_count(model, folder, stage):
    settings = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 4, "precision": "fp32"}
    config = grpo.Config(model=model, data=toy_rows(), rewards=[Failing], output_dir=folder / "run", **settings)
    with pytest.raises(grpo.GrpoError, match="at step 2") as kept:  # as a notebook keeps it
        grpo.train(config, ds={"zero_optimization": {"stage": stage}})
    assert kept.value and not Failing.instances and not live("LanguageModel", "DeepSpeedEngine", "AdamW")
    assert not any(type(thing) is torch.nn.Parameter for thing in gc.get_objects())


@pytest.mark.launches
@pytest.mark.parametrize("stage", [1, 3])
def test_a_failed_run_frees_its_model_its_optimizer_and_its_rewards(tiny_model, tmp_path, stage):
    Ranks(partial(fail_and_count, tiny_model, tmp_path, stage), tmp_path).wait()


def is_alive(path):
    try:
        return psutil.Process(int(path.read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("workers", [0, 2])
def test_the_children_of_a_timed_out_tool_end_and_those_of_others_stay(tmp_path, workers):
    pool, pid = Workers(workers, timeout=0.5), tmp_path / "pid"
    with clean_forks():
        [server] = pool.run([Call(0, "start", partial(subprocess.Popen, ["sleep", "60"]))])
        hanging = partial(subprocess.run, f"sleep 60 & echo $! > {pid}; wait", shell=True)
        assert pool.run([Call(0, "hang", hanging)])[0].error
        if workers:
            wait_until(lambda: not is_alive(pid), timeout=5)
    wait_until(lambda: not is_alive(pid), timeout=5)
    assert server.value.poll() is None
    server.value.kill()
    server.value.wait()
