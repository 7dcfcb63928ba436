import shlex
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from grpo.config.recipe import Config
from grpo.engine.engine import Engine
from grpo.engine.layout import Layout
from grpo.memory.advice import first_remedy, remedies
from grpo.memory.target import Target
from grpo.memory.workload import Workload
from grpo.runtime import lost_ranks
from grpo.sampling.builtin.sampler import BuiltinSampler
from tests.support import faults


def exhaust(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_in(phase, engines):
    lost_ranks.MEETING_SECONDS = 2
    if phase == "sampling":
        BuiltinSampler.generate = exhaust
    elif phase == "update":
        Engine.backward = exhaust
    else:
        engines[0]._adamw.step = exhaust


def run_out(run, phase, step, rank=None, **layout):
    """Returns the message, and the flags that it advises."""
    result = run.start(faults=[partial(faults.before_step, step, partial(exhaust_in, phase), rank)], **layout).wait(2)
    assert "Traceback" not in result.read("*")
    error = result.read(f"{rank or 0}.err")
    return error, shlex.split(error.partition("Add to the same command:")[2])


@pytest.mark.launches
@pytest.mark.parametrize(
    ("phase", "layout", "rank", "saved", "flag"),
    [
        ("update", {}, None, "1", "--gradient_checkpointing"),
        ("update", {"ranks": 2, "stage": 3}, None, "1", "--gradient_checkpointing"),
        ("sampling", {"ranks": 2, "stage": 3}, 1, "1", "--sampler_cache_tokens"),
    ],
)
def test_the_last_finished_step_is_saved_and_the_advice_is_accepted(toy, trained, phase, layout, rank, saved, flag):
    unbroken, run = trained(**layout), toy()
    error, flags = run_out(run, phase, 1 if phase == "sampling" else 2, rank, **layout)
    assert f"Out of memory in {phase}. The last finished step is saved" in error
    assert run.checkpoints() == [saved] and flags[0] == flag
    run.train(*flags, **layout)
    torch.testing.assert_close(run.tensors(3), unbroken.tensors(3), atol=1e-4, rtol=0)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("phase", "step", "ranks", "rank"), [("optimizer", 2, 1, None), ("update", 1, 1, None), ("update", 2, 2, 1)]
)
def test_where_nothing_can_be_saved_the_message_says_so(toy, phase, step, ranks, rank):
    """Weights that are half stepped; no finished step; and a rank that waits in a collective for the failed one."""
    run = toy()
    error, flags = run_out(run, phase, step, rank, ranks=ranks)
    assert "Nothing was saved" in error and not run.checkpoints()
    run.train(*flags, ranks=ranks)
    assert run.column("step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("phase", "settings", "expected"),
    [
        ("sampling", {"sampler_cache_tokens": 2**18}, "--sampler_cache_tokens 8592"),  # half of what a step can fill
        ("sampling", {"sampler_cache_tokens": 256}, "--ds ds_zero3_offload.json"),  # one sequence is held anyway
        ("reference", {}, "--micro_batch_tokens 2048"),
        ("update", {"gradient_checkpointing": True, "micro_batch_tokens": 256}, "--ds ds_zero3_offload.json"),
        (
            "update",
            {"gradient_checkpointing": True, "micro_batch_tokens": 256, "lora_rank": 8},
            "--max_completion_length 128",
        ),
        ("the optimizer's step", {}, "--ds ds_zero3_offload.json"),
    ],
)
def test_advice_names_a_setting_that_can_still_help(phase, settings, expected):
    chosen = dict.fromkeys(["gradient_checkpointing", "sampler_merges_adapter"], False)
    config = Config(
        model="m", data="d", **chosen | {"micro_batch_tokens": 4096, "sampler_cache_tokens": 4096} | settings
    )
    layout = Layout({"zero_optimization": {"stage": 3}}, [])
    estimate = SimpleNamespace(config=config, layout=layout, target=Target.of_cards(1, 80), workload=Workload(100, 100))
    assert first_remedy(phase, remedies(estimate, has_begun=True)) == expected
