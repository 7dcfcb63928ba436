"""One test for each cause in docs/fp16.md, with the fault on one of two ranks."""

import json
from functools import partial

import deepspeed
import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.engine.launch import join_world
from tests.engine.test_layouts import assert_same_gradient, first_step, plain_gradient
from tests.support import faults
from tests.support.launch import TOY_REWARDS, Ranks, assert_identical, smoke
from tests.support.tiny import make_lm, make_tokenizer, plain_advantages, save_model, toy_rows, write_rows

pytestmark = pytest.mark.launches

FIRST_USERS_FP16 = {"enabled": True, "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2, "min_loss_scale": 1}
TWO_SHARDS = {"stage": 3, "ranks": 2}


def plain_deepspeed_loop(model):
    world, lm = join_world(), AutoModelForCausalLM.from_pretrained(model)
    config = {"train_micro_batch_size_per_gpu": 1, "fp16": FIRST_USERS_FP16, "zero_optimization": {"stage": 3}}
    engine = deepspeed.initialize(model=lm, optimizer=torch.optim.AdamW(lm.parameters()), config=config)[0]
    for row in world.shard(toy_rows(6) * 10):
        token_ids = torch.tensor([make_tokenizer().encode(row["prompt"] + row["demonstration"])])
        output = engine(input_ids=token_ids, labels=token_ids)
        print("forward is finite:", bool(output.logits.isfinite().all()), flush=True)
        engine.backward(output.loss)
        engine.step()


@pytest.mark.parametrize("make", [faults.lm_with_huge_gradients, faults.overflowing_lm])
def test_runs_that_kill_a_plain_deepspeed_loop_apply_every_step(toy, tmp_path, make):
    model, forward_overflows = save_model(tmp_path / "model", make()), make is faults.overflowing_lm
    died = Ranks(partial(plain_deepspeed_loop, model), tmp_path, size=2).wait(code=1)
    assert "Current loss scale already at minimum - cannot decrease scale anymore" in died.err
    assert f"forward is finite: {forward_overflows}" not in died.out

    run = toy(model=model, precision="auto", max_steps=20, learning_rate=1e-8, micro_batch_tokens=200)
    output = run.train(ds={"fp16": FIRST_USERS_FP16}, **TWO_SHARDS).out
    assert run.column("applied") == [True] * 20 and not run.log("set_aside")
    assert output.count("overflowed fp16 in model.layers.0.mlp") == forward_overflows
    assert forward_overflows or min(run.column("loss_scale")) < 1


def test_a_run_that_starts_at_2_to_the_32_tracks_one_at_a_good_scale(toy):
    high, good = toy("high", precision="fp16", max_steps=5), toy("good", precision="fp16", max_steps=5)
    high.train(ds={"fp16": {"initial_scale_power": 32}}, **TWO_SHARDS)
    good.train(ds={"fp16": {"initial_scale_power": 10}}, **TWO_SHARDS)
    assert high.column("applied") == [True] * 5 and high.column("replays")[0] > 4 and not any(good.column("replays"))
    assert high.column("learning_rate") == good.column("learning_rate")
    assert high.column("reward")[0] == good.column("reward")[0]
    assert high.column("grad_norm")[:2] == pytest.approx(good.column("grad_norm")[:2], rel=0.02)
    start = make_lm("qwen2").state_dict()
    moves = [
        torch.cat([(w - start[n]).flatten() for n, w in run.tensors(5, ["model"]).items()]) for run in (high, good)
    ]
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


def test_a_scale_too_high_on_one_rank_is_replayed_and_leaves_no_trace(toy):
    fault = partial(faults.multiply_gradient, 1e3, rank=1)
    replayed, direct = toy("replayed", precision="fp16", max_steps=1), toy("direct", precision="fp16", max_steps=1)
    replayed.train(faults=[fault], **TWO_SHARDS)
    [line] = replayed.log()
    direct.train(faults=[fault], ds={"fp16": {"loss_scale": line["loss_scale"]}}, **TWO_SHARDS)
    assert line["replays"] > 0 and direct.log() == [line | {"replays": 0}]
    assert_identical(replayed.tensors(1), direct.tensors(1))


@pytest.mark.parametrize("warm_start_steps", [0, 1])
def test_a_forward_overflow_on_one_rank_is_upcast_everywhere_and_across_a_resume(toy, tmp_path, warm_start_steps):
    rows = toy_rows(2)
    rows[1]["prompt"] += "<|im_end|>a"
    model, data = save_model(tmp_path / "m", faults.lm_that_overflows_on_one_token()), write_rows(tmp_path / "d", rows)
    run = toy(model=model, data=data, precision="fp16", max_steps=2, warm_start_steps=warm_start_steps)
    assert run.train(**TWO_SHARDS).out.count("From now on, model.layers.0 and the residual stream") == 1
    assert "overflowed" not in run.train("--resume", "--max_steps", "3", **TWO_SHARDS).out
    assert run.column("applied") == [True] * 3 and run.column("widened_blocks") == [1] * 3
    assert run.column("kl")[0] == 0
    assert AutoModelForCausalLM.from_pretrained(run.path / "final").dtype == torch.float32


@pytest.mark.smoke
def test_the_gradient_through_an_upcast_block(toy, tmp_path):
    model = save_model(tmp_path / "model", faults.overflowing_lm())
    groups, gradient = first_step(toy(model=model, precision="fp16", gradient_checkpointing=True), **TWO_SHARDS)
    expected = plain_gradient(model, groups)
    # The second block adds next to nothing to such a residual stream, and its gradient is below fp16's range.
    visible = [name for name in expected if ".layers.1." not in name]
    assert_same_gradient(*({name: own[name] for name in visible} for own in (gradient, expected)), "fp16")


def test_an_exploding_kl_on_one_rank_is_bounded_and_counted(toy):
    run = toy(precision="fp16", max_steps=1)
    run.train(faults=[partial(faults.shift_log_probs, 100, "first", rank=1, reference_only=True)], **TWO_SHARDS)
    [line] = run.log()
    assert line["applied"] and line["bounded_tokens"] >= 1 and line["kl"] > 100 and not line["set_aside"]


@pytest.mark.parametrize(("stage", "precision"), [(3, "fp16"), smoke(1, "fp32"), (2, "bf16"), (3, "fp32")])
def test_one_poisoned_group_is_set_aside_and_the_rest_applied(toy, tiny_model, stage, precision):
    run, poison = toy(precision=precision, prompts_per_step=7), partial(faults.multiply_gradient, torch.inf, "3")
    groups, gradient = first_step(run, [poison], stage=stage, ranks=2, ds={"fp16": {"initial_scale_power": 8}})
    [aside], [line] = run.log("set_aside"), run.log()
    assert aside["row"] == "toy.jsonl line 4" and "gradient" in aside["reason"] and len(aside["completions"]) == 4
    assert line["applied"] and line["loss_scale"] == (256 if precision == "fp16" else 1)
    assert_same_gradient(gradient, plain_gradient(tiny_model, groups, set_aside_prompt=aside["prompt_ids"]), precision)


def test_a_nan_reward_is_unscored_and_stays_out_of_its_groups_mean(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:nan_on_row_3"], prompts_per_step=2, max_steps=4, scale_rewards="group")
    assert "'nan_on_row_3' gave NaN or infinity on toy.jsonl line 3" in run.train(**TWO_SHARDS).out
    assert run.column("applied") == [True] * 4 and "NaN" not in (run.path / "metrics.jsonl").read_text()
    unscored, *scored = (line for line in run.log("samples") if line["row"] == "toy.jsonl line 3")
    assert (unscored["reward"], unscored["advantage"]) == (None, 0)
    [expected] = plain_advantages([[line["reward"] for line in scored]])
    assert [line["advantage"] for line in scored] == pytest.approx(expected) and any(expected)


def test_a_reward_that_raises_saves_and_stops_all_ranks(toy):
    run = toy(rewards=[f"{TOY_REWARDS}:raises_on_rank_1"])
    error = run.train(code=2, **TWO_SHARDS).err
    assert "'raises_on_rank_1' raised on toy.jsonl line" in error and "ZeroDivisionError: the judge is away" in error
    assert "toy_rewards.py" in error and run.checkpoints() == ["1"]
    run.train("--resume")
    assert run.column("step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("stage", "precision", "offload"),
    [(0, "fp32", False), (1, "bf16", False), (2, "fp16", True), (3, "fp16", False), (3, "bf16", True)],
)
def test_refused_steps_change_nothing_and_end_in_a_diagnosis(toy, stage, precision, offload):
    run = toy(precision=precision, max_steps=9, save_steps=1, prompts_per_step=2, weight_decay=0.1)
    fault = partial(faults.before_step, 2, faults.break_gradients, rank=1)
    run.settings["data"] = write_rows(run.folder / "rows", toy_rows(8))
    error = run.train(code=3, stage=stage, ranks=2, offload=offload, faults=[fault]).err
    assert run.column("applied") == [True, False, False]
    assert_identical(run.tensors(1), run.tensors(3))
    diagnosis = json.loads((run.path / "diagnosis.json").read_text())
    assert (diagnosis["step"], diagnosis["stage"]) == (4, "gradient") and diagnosis["module"]
    assert len(diagnosis["samples"]) == 2 and "Non-finite gradient at step 4" in error and "Traceback" not in error


@pytest.mark.parametrize("stage", [1, 3])
def test_a_broken_weight_on_one_rank_stops_and_keeps_the_last_good_state(toy, stage):
    run = toy(precision="fp16", save_steps=1)
    error = run.train(
        code=3, stage=stage, ranks=2, faults=[partial(faults.before_step, 2, faults.break_a_weight, 1)]
    ).err
    assert "Non-finite weights at step 2, first in model.norm.weight" in error
    assert json.loads((run.path / "diagnosis.json").read_text())["stage"] == "weights" and run.checkpoints() == ["1"]
    run.train("--resume", stage=stage)
    assert run.column("applied") == [True] * 3 and not (run.path / "diagnosis.json").exists()


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_non_finite_masters_are_never_saved(toy, options):
    run = toy(save_steps=1, precision="bf16", **options)
    error = run.train(code=3, ranks=2, faults=[partial(faults.break_masters_after_update, 2)]).err
    assert "Non-finite weights" in error and "Nothing was saved" in error and run.checkpoints() == ["1"]


def test_logits_that_fp32_cannot_cure_stop_the_run(toy, tmp_path):
    lm = make_lm()
    for layer in (lm.model.layers[1].mlp.up_proj, lm.model.layers[1].mlp.down_proj):
        layer.weight.data *= 1e25
    run = toy(model=save_model(tmp_path / "model", lm))
    error = run.train(code=3, **TWO_SHARDS).err
    assert "Non-finite logits at step 1, first in model.layers.1.mlp.down_proj (on toy.jsonl line" in error
    assert not run.log("samples")
