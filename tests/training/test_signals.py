import os
import signal
from functools import partial

import psutil
import pytest

from grpo.engine.engine import Engine
from grpo.sampling.builtin import runners
from tests.support import faults
from tests.support.launch import TOY_REWARDS, assert_identical, free_port, start_program, wait_until

pytestmark = pytest.mark.launches

STALLING = [f"{TOY_REWARDS}:stalls_in_step_3"]


def signal_in(phase, _engines):
    owner, name = {"sampling": (runners, "draw_tokens"), "backward": (Engine, "backward"), "update": (Engine, "step")}[
        phase
    ]
    faults.signal_at_call(owner, name, 2 if phase != "backward" else 1, signal.SIGTERM)


@pytest.mark.parametrize(("phase", "saved"), [("backward", "1"), ("update", "2"), ("sampling", "2")])
def test_sigterm_to_one_rank_saves_the_last_finished_step(toy, trained, phase, saved):
    """The signal in "update" comes after the step's first update; that in "sampling", in the evaluation after it."""
    settings = {"num_iterations": 2, "eval_fraction": 0.3, "micro_batch_tokens": 20}
    unbroken, run = trained(settings, stage=3, ranks=2), toy(**settings)
    run.train(stage=3, ranks=2, code=143, faults=[partial(faults.before_step, 2, partial(signal_in, phase), 1)])
    assert run.checkpoints() == [saved]
    run.train("--resume", stage=3, ranks=2)
    assert_identical(run.tensors(3), unbroken.tensors(3))
    assert (run.log(), run.log("eval")) == (unbroken.log(), unbroken.log("eval"))


@pytest.mark.parametrize("how", ["ctrl-c", "launcher terminated", "torchrun killed"])
def test_ranks_in_a_long_step_save_and_leave_no_orphan(toy, tmp_path, how):
    run, env = toy(rewards=STALLING), os.environ | {"TOY_FOLDER": str(tmp_path)}
    launcher = ["torchrun", "--nproc_per_node"] if "torchrun" in how else ["deepspeed", "--num_gpus"]
    program = start_program(
        *launcher, 2, "--master_port", free_port(), "bin/train.py", *run.arguments(stage=3),
        log=tmp_path / "log", env=env, start_new_session=True,
    )  # fmt: skip
    wait_until(lambda: (tmp_path / "stalled").exists() or program.poll() is not None)
    family = psutil.Process(program.pid).children(recursive=True)
    try:
        assert "Another run is writing" in run.train("--resume", "auto", code=2).err
        if how == "ctrl-c":
            os.killpg(program.pid, signal.SIGINT)
        else:
            program.send_signal(signal.SIGKILL if "killed" in how else signal.SIGTERM)
        program.wait(60)
        wait_until(lambda: not any(own.is_running() and own.status() != psutil.STATUS_ZOMBIE for own in family), 60)
    finally:
        for process in family:
            if process.is_running():
                process.kill()
    assert run.checkpoints() == ["2"], (tmp_path / "log").read_text()
