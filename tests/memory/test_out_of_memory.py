import shlex
import traceback
from contextlib import nullcontext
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
from grpo.model.language_model import LanguageModel
from grpo.runtime import lost_ranks
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.trainer import Trainer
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
    unbroken, run = trained(**layout), toy(sampler_cache_tokens=4096)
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


def exhaust_above(phase, tokens, rank=None):
    """From step 2 on, run out of memory halfway through this phase, as long as its budget exceeds `tokens`."""
    lost_ranks.MEETING_SECONDS = 5
    trainers, run_pack = faults.instances_of(Trainer), LanguageModel.run_pack

    def fail(_block, inputs):
        return exhaust() if phase != "backward" else inputs[0].register_hook(exhaust) and None

    def failing(self, *arguments, **options):
        trainer = trainers[0] if trainers and trainers[0].state.step and faults.on_rank(rank) else None
        is_sampling = any(frame.name == "prefill" for frame in traceback.extract_stack())
        if trainer is None or is_sampling != (phase == "sampling"):
            is_hit = False
        elif is_sampling:
            is_hit = trainer.models.sampler.settings.cache_tokens > tokens
        else:
            is_hit = trainer.learner.passes.micro_batch_tokens > tokens
            is_hit &= torch.is_grad_enabled() == (phase != "reference")
        is_hit &= is_sampling or len(arguments[0].token_ids) > 1  # the filler always fits
        with list(self.blocks.values())[-1].register_forward_pre_hook(fail) if is_hit else nullcontext():
            return run_pack(self, *arguments, **options)

    LanguageModel.run_pack = failing


AUTO = {"micro_batch_tokens": "auto", "prompts_per_step": 2, "max_completion_length": 30, "max_steps": 4}


@pytest.mark.launches
@pytest.mark.parametrize(
    ("phase", "rank", "layout", "settings"),
    [
        ("sampling", 1, {"ranks": 2, "stage": 3}, {"eval_fraction": 0.3}),
        ("sampling", None, {}, {"lora_rank": 2}),
        ("sampling", 0, {"ranks": 2}, {"max_staleness": 2}),
        ("reference", 1, {"ranks": 2}, {"lora_rank": 2}),
        ("forward", None, {}, {"precision": "bf16", "lora_rank": 2}),
        ("forward", 1, {"ranks": 2, "stage": 2}, {"gradient_checkpointing": True}),
        ("forward", 0, {"ranks": 2}, {"lora_rank": 2}),
    ],
)
def test_an_auto_budget_shrinks_and_the_step_is_done_again(toy, phase, rank, layout, settings):
    unbroken, run = toy("unbroken", **AUTO, **settings), toy(**AUTO, **settings, save_steps=1)
    unbroken.train(**layout)
    fault = partial(exhaust_above, phase, 70, rank)
    key = "sampler_cache_tokens" if phase == "sampling" else "micro_batch_tokens"
    assert f"That is done again with {key}" in run.train(faults=[fault], **layout).read("0.*")
    assert run.column("reward")[:2] == unbroken.column("reward")[:2]
    rounding = 0.05 if "precision" in settings else 1e-3
    assert run.column("grad_norm")[:2] == pytest.approx(unbroken.column("grad_norm")[:2], rel=rounding)
    expected = run.log()
    assert "done again" not in run.train("--resume", run.path / "checkpoint-3", faults=[fault], **layout).read("0.*")
    assert run.log() == expected


@pytest.mark.launches
@pytest.mark.parametrize(("phase", "stage"), [("backward", 2), ("forward", 3)])
def test_a_pass_that_breaks_off_inside_deepspeed_is_not_done_again(toy, phase, stage):
    error = toy(**AUTO).train(faults=[partial(exhaust_above, phase, 70)], stage=stage, code=2).read("0.*")
    assert "The last finished step is saved" in error and "done again" not in error


@pytest.mark.launches
def test_a_bare_resume_keeps_a_shrunk_budget_which_may_shrink_again(toy):
    run = toy(**AUTO)
    run.train("--max_steps", 2, faults=[partial(exhaust_above, "forward", 150)])
    resumed = run.train("--resume", "--max_steps", 3, faults=[partial(exhaust_above, "forward", 150)]).read("0.*")
    assert "done again" not in resumed and "Changed: micro_batch_tokens" not in resumed
    assert "done again" in run.train("--resume", faults=[partial(exhaust_above, "forward", 70)]).read("0.*")


@pytest.mark.launches
def test_a_budget_may_shrink_after_a_resume_unless_the_user_has_set_it(toy):
    run, fault = toy(**AUTO), partial(exhaust_above, "forward", 70)
    run.train("--max_steps", 1)
    assert "done again" in run.train("--resume", "--max_steps", 2, faults=[fault]).read("0.*")
    assert "done again" not in run.train("--resume", "--micro_batch_tokens", 999, faults=[fault], code=2).read("0.*")


@pytest.mark.launches
def test_where_no_budget_is_small_enough_the_advice_names_another_setting(toy):
    error, flags = run_out(toy(), "sampling", 1)
    assert "The last finished step is saved" in error and "--sampler_cache_tokens" not in flags and flags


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
