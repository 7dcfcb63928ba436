"""Several updates from one batch of rollouts, a loss of the user's own, and a reference that moves."""

import statistics
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.checkpoint.shards import read_shards
from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.engine.engine import Engine
from grpo.errors import InputError
from grpo.training.batches import Objective, mini_batches
from tests.engine.test_layouts import with_advantages
from tests.support import faults, toy_losses
from tests.support.launch import RECORD_GROUPS, ROOT, assert_identical, smoke
from tests.support.tiny import make_lm, make_sample, plain_logprobs, save_model
from tests.training.test_learner import PlainEngine, make_learner, samples_with_holes

LOSSES = ROOT / "tests" / "support" / "toy_losses.py"
EPSILON, LEARNING_RATE = 0.02, 3e-3


def record_gradients(folder):
    """With `adam_beta1` 0, AdamW's first moment is the last gradient."""
    step = Engine.step

    def recording(self, **options):
        norm, state = step(self, **options), self.optimizer_state
        moments = {name[: -len(".exp_avg")]: own.clone() for name, own in state.moments() if name.endswith(".exp_avg")}
        torch.save(moments, folder / f"gradient-{state.updates}-{self.world.rank}.pt")
        return norm

    Engine.step = recording


def plain_updates(model, groups, count, passes):
    """Return each update's gradient, and the share of tokens that were clipped."""
    lm, gradients, clipped = AutoModelForCausalLM.from_pretrained(model), [], []
    optimizer = torch.optim.AdamW(lm.parameters(), LEARNING_RATE, betas=(0.0, 0.999), eps=1e-3, weight_decay=0)
    rollouts = [
        (prompt, completion, advantage, plain_logprobs(lm, prompt, completion).detach())
        for group in with_advantages(groups)
        for prompt, completion, advantage in group
    ]
    size = len(rollouts) // count
    for start in [*range(0, len(rollouts), size)] * passes:
        optimizer.zero_grad()
        terms = []
        for prompt, completion, advantage, old in rollouts[start : start + size]:
            ratio = (plain_logprobs(lm, prompt, completion) - old).exp()
            terms.append(torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - EPSILON, 1 + EPSILON)))
            clipped += (terms[-1] > -advantage * ratio).tolist()
        torch.cat(terms).mean().backward()
        gradients.append({name: weight.grad.clone() for name, weight in lm.named_parameters()})
        optimizer.step()
    return gradients, statistics.mean(clipped)


@pytest.mark.launches
@pytest.mark.parametrize(("stage", "ranks", "passes"), [smoke(1, 1, 1), (3, 2, 1), (2, 2, 2)])
def test_four_mini_batch_updates_have_the_gradients_of_a_plain_loop(toy, tiny_model, stage, ranks, passes):
    run = toy(
        prompts_per_step=4, num_mini_batches=4, num_iterations=passes, max_steps=1, beta=0, epsilon=EPSILON,
        learning_rate=LEARNING_RATE, adam_beta1=0, adam_epsilon=1e-3, max_grad_norm=0,
    )  # fmt: skip
    run.train(*RECORD_GROUPS, stage=stage, ranks=ranks, faults=[partial(record_gradients, run.folder)])
    expected, clipped = plain_updates(tiny_model, run.groups(), 4, passes)
    gradients = [torch.load(path) for path in sorted(run.folder.glob("gradient-*-0.pt"))]
    torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)
    assert run.column("clipped") == [pytest.approx(clipped)] and clipped > 0.1


def test_mini_batches_hold_whole_groups_in_order_and_are_even():
    for groups in range(1, 12):
        samples = [make_sample((5,), (6,), group=10 + index // 3) for index in range(3 * groups)]
        for count in range(1, 14):
            parts = [batch.samples for batch in mini_batches(samples, Objective(num_mini_batches=count))]
            sizes = [len(part) for part in parts]
            assert [sample for part in parts for sample in part] == samples and len(parts) == min(count, groups)
            assert not any(size % 3 for size in sizes) and max(sizes) - min(sizes) <= 3


def test_a_mini_batch_that_fails_whole_leaves_the_others_to_train():
    engine, broken = PlainEngine(make_lm()), make_sample((9,), (9, 9), advantage=torch.nan, group=-1, location="row 7")
    stats = make_learner(engine, num_mini_batches=4, num_iterations=2).step(
        [broken, *samples_with_holes()], learning_rate=1e-3
    )
    assert (stats.updates, stats.update_metrics["applied"], stats.numerics.failed_steps) == (6, True, 0)
    assert [group["row"] for group in stats.set_aside] == ["row 7"]


@pytest.mark.launches
@pytest.mark.parametrize("settings", [{"sync_ref_model": True, "ref_model_sync_steps": 1}, {"lora_rank": 2}])
def test_a_run_with_mini_batches_and_overflows_resumes_bit_for_bit(toy, tmp_path, settings):
    settings |= {"model": save_model(tmp_path / "model", faults.overflowing_lm()), "precision": "fp16"}
    settings |= {"num_mini_batches": 3, "save_steps": 1, "loss_type": f"{LOSSES}:clipped_again"}
    layout = {"stage": 3, "ranks": 2, "ds": {"fp16": {"initial_scale_power": 24}}}
    whole, killed = toy("whole", **settings), toy("killed", **settings)
    whole.train(**layout)
    killed.train(code=None, faults=[partial(faults.before_step, 2, faults.kill_after_one_update)], **layout)
    assert killed.checkpoints() == ["1"]
    killed.train("--resume", **layout)
    assert killed.log() == whole.log() and whole.column("replays")[0] > 0 and all(whole.column("applied"))
    assert_identical(killed.tensors(3, ["optimizer"]), whole.tensors(3, ["optimizer"]))


def sizes(ranks=1, **keys):
    settings = resolve(Arguments.read({"model": "m", "data": "d"} | keys), ["fp32"], ranks=ranks)
    return settings.config.prompts_per_step, settings.config.num_mini_batches


def test_trls_generation_keys_set_the_prompts_and_the_mini_batches():
    gspo = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    assert sizes(**gspo) == (2, 1) == sizes(**gspo, steps_per_generation=1)
    assert sizes(**gspo, steps_per_generation=8) == (8, 4) == sizes(**gspo, generation_batch_size=64)
    assert sizes(4, **gspo, steps_per_generation=8) == (32, 4)
    assert sizes(per_device_train_batch_size=2, steps_per_generation=8) == (2, 2), "no group is split"
    for keys, message in [
        ({"steps_per_generation": 2, "generation_batch_size": 8}, "different batches"),
        ({"steps_per_generation": 2, "num_mini_batches": 2}, "both set the updates"),
        ({"num_mini_batches": 9}, "only 8 groups"),
        ({"sync_ref_model": True, "beta": 0}, "with beta 0 there is none"),
        ({"loss_type": "vespo"}, "or your own as file.py:function"),
    ]:
        with pytest.raises(InputError, match=message):
            sizes(**keys)


@pytest.mark.parametrize(
    ("own", "built_in"),
    [
        (toy_losses.clipped_again, {}),
        (f"{LOSSES}:by_sequence", {"loss_type": "grpo"}),
        ({"name": f"{LOSSES}:clipped_again", "args": {"low": 0.0}}, {"epsilon": 0.0, "epsilon_high": 0.2}),
    ],
)
def test_a_users_loss_gets_the_kl_term_and_the_normaliser_and_logs_its_metrics(own, built_in):
    engines = PlainEngine(make_lm()), PlainEngine(make_lm())
    stats = [
        make_learner(engine, PlainEngine(make_lm(seed=1)), **settings).step(samples_with_holes(), learning_rate=1e-3)
        for engine, settings in zip(engines, ({"loss_type": own}, built_in), strict=True)
    ]
    torch.testing.assert_close(engines[0].gradients, engines[1].gradients, atol=1e-6, rtol=1e-5)
    assert stats[0].token_metrics == stats[1].token_metrics | {"loss/ratio": 1}


@pytest.mark.parametrize(
    ("name", "message"),
    [("summed", "one value for each token"), ("detached", "no gradient"), ("misspelt", "Did you mean 'advantages'")],
)
def test_a_faulty_loss_is_refused_before_the_model_loads(toy, name, message):
    assert message in toy().refusal("--loss_type", f"{LOSSES}:{name}")


@pytest.mark.launches
def test_a_users_loss_runs_on_flat_groups_and_can_train_the_entropy(toy):
    run = toy(loss_type=f"{LOSSES}:most_entropy", beta=0, rewards=[f"{LOSSES.with_name('toy_rewards.py')}:constant"])
    run.train("--learning_rate", 1e-2)
    assert run.column("entropy") == sorted(run.column("entropy")) and min(run.column("grad_norm")) > 0


@pytest.mark.launches
def test_a_loss_that_raises_on_one_rank_stops_all_and_saves(toy):
    run = toy(loss_type=f"{LOSSES}:fails_late_on_rank_1", micro_batch_tokens=1000)
    assert "too few tokens" in run.train(code=2, stage=3, ranks=2).err and run.checkpoints() == ["1"]


@pytest.mark.launches
def test_the_reference_moves_towards_the_policy(toy, tiny_model):
    run = toy(sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.75, save_steps=1)
    run.train(stage=3, ranks=2)
    start, policy = dict(make_lm("qwen2").named_parameters()), run.tensors(2, ["model"])
    expected = {name: 0.25 * start[name] + 0.75 * policy[name] for name in start}
    torch.testing.assert_close(dict(read_shards(run.path / "checkpoint-3", "reference")), expected)
    assert not list((run.path / "checkpoint-1").glob("reference*"))
    run.train("--resume", "--max_steps", 5, "--ref_model_mixup_alpha", 1)
    assert run.column("kl")[3] > 0 == run.column("kl")[4]
    assert "LoRA lacks" in toy("lora", sync_ref_model=True, lora_rank=2).refusal()
