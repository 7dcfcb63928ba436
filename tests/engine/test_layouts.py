"""Every layout gives plain PyTorch's gradient."""

import itertools
import statistics
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.config.test_resolve import TRAINER_STYLE
from tests.support import faults
from tests.support.launch import RECORD_GROUPS, TOY_REWARDS, ToyRun, free_port, smoke, start_program
from tests.support.tiny import make_lm, plain_advantages, plain_logprobs, save_model

pytestmark = pytest.mark.launches


def with_advantages(groups):
    """Return a step's groups, with each rollout's advantage in place of its reward."""
    advantages = plain_advantages([[reward for *_, reward in group] for group in groups])
    return [
        [(prompt, completion, advantage) for (prompt, completion, _), advantage in zip(group, own, strict=True)]
        for group, own in zip(groups, advantages, strict=True)
    ]


def plain_gradient(model, groups, temperature=1.0, set_aside_prompt=None):
    lm = AutoModelForCausalLM.from_pretrained(model)
    groups = [group for group in with_advantages(groups) if group[0][0] != set_aside_prompt]
    tokens = sum(len(completion) for group in groups for _, completion, _ in group)
    for group in groups:
        for prompt, completion, advantage in group:
            (-advantage * plain_logprobs(lm, prompt, completion, temperature).sum() / tokens).backward()
    return {name: weight.grad for name, weight in lm.named_parameters()}


def first_step(run, more_faults=(), **layout):
    """The first step's groups, and its gradient, read back from AdamW's first moment."""
    run.train(
        "--max_steps", "1", "--max_grad_norm", "0", "--adam_beta1", "0", *RECORD_GROUPS, faults=more_faults, **layout
    )
    gradient = {name.removesuffix(".exp_avg"): own for name, own in run.tensors(1).items() if name.endswith(".exp_avg")}
    return run.groups(), gradient


def assert_same_gradient(gradient, expected, precision="fp32"):
    assert gradient.keys() == expected.keys()
    for name, own in gradient.items():
        assert (own - expected[name]).norm() <= (1e-4 if precision == "fp32" else 0.05) * expected[name].norm(), name


@pytest.fixture(scope="module")
def fp32_groups(tmp_path_factory, tiny_model, toy_data):
    return first_step(ToyRun(tmp_path_factory.mktemp("plain"), tiny_model, toy_data))[0]


PLAIN = [*itertools.product([1, 2, 3], ["fp32", "bf16", "fp16"], [1, 2], [False]), (0, "fp16", 2, False)]
OFFLOADED = [
    (1, "fp16", 2, True),
    (2, "bf16", 2, True),
    (2, "fp32", 1, True),
    (3, "fp16", 2, True),
    (3, "fp32", 2, True),
]
SMOKE = [(3, "fp32", 2, False), (1, "bf16", 1, False)]


@pytest.mark.parametrize(
    ("stage", "precision", "ranks", "frugal"), [smoke(*case) if case in SMOKE else case for case in PLAIN + OFFLOADED]
)
def test_the_gradient_of_three_prompts(toy, tiny_model, fp32_groups, stage, precision, ranks, frugal):
    run = toy(precision=precision, gradient_checkpointing=frugal, micro_batch_tokens=[20, 48, 30, 1000][stage])
    groups, gradient = first_step(run, stage=stage, ranks=ranks, offload=frugal)
    expected = plain_gradient(tiny_model, groups)
    assert_same_gradient(gradient, expected, precision)
    norm = torch.cat([own.flatten() for own in expected.values()]).norm().item()
    assert run.column("grad_norm") == pytest.approx([norm], rel=1e-4 if precision == "fp32" else 0.05)
    assert run.column("kl") == [0]
    assert precision != "fp32" or groups == fp32_groups


def plain_updates(model, groups, *, count, learning_rate, adam_epsilon, epsilon, beta):
    """GRPO's clipped loss with its KL term. Returns the last gradient, the clipped share and the mean KL."""
    lm = AutoModelForCausalLM.from_pretrained(model)
    optimizer = torch.optim.AdamW(lm.parameters(), learning_rate, (0.0, 0.999), adam_epsilon, weight_decay=0)
    rollouts = [rollout for group in with_advantages(groups) for rollout in group]
    advantages = torch.tensor([advantage for _, completion, advantage in rollouts for _ in completion])

    def all_logprobs():
        return torch.cat([plain_logprobs(lm, prompt, completion) for prompt, completion, _ in rollouts])

    start = all_logprobs().detach()  # of the sampling policy, and of the reference
    clipped, kls = [], []
    for _ in range(count):
        logprobs = all_logprobs()
        ratio = (logprobs - start).exp()
        free, bounded = ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages
        kl = (start - logprobs).exp() - (start - logprobs) - 1
        optimizer.zero_grad()
        (beta * kl - torch.minimum(free, bounded)).mean().backward()
        optimizer.step()
        clipped.append((bounded < free).float().mean().item())
        kls.append(kl.mean().item())
    gradient = {name: weight.grad for name, weight in lm.named_parameters()}
    return gradient, statistics.mean(clipped), statistics.mean(kls)


@pytest.mark.parametrize(("stage", "ranks"), [(1, 1), (3, 2)])
def test_a_second_update_clips_tokens_and_has_a_kl_gradient(toy, tiny_model, stage, ranks):
    settings = {"learning_rate": 3e-3, "adam_epsilon": 1e-3, "epsilon": 0.2, "beta": 0.5}
    run = toy(num_iterations=2, **settings)
    groups, gradient = first_step(run, stage=stage, ranks=ranks)
    expected, clipped, kl = plain_updates(tiny_model, groups, count=2, **settings)
    assert 0.05 < clipped < 0.45 and kl > 0.01, "the second update has both clipped and free tokens"
    assert_same_gradient(gradient, expected)
    assert run.column("clipped") == pytest.approx([clipped]) and run.column("kl") == pytest.approx([kl], rel=1e-4)


@pytest.mark.parametrize("stage", [1, 3])
def test_fp32_accumulation(toy, tiny_model, stage):
    ds = {"data_types": {"grad_accum_dtype": "fp32"}}
    groups, gradient = first_step(toy(precision="bf16"), stage=stage, ranks=2, ds=ds)
    assert_same_gradient(gradient, plain_gradient(tiny_model, groups), "bf16")


def test_a_config_as_written_for_the_trainer_of_transformers(toy, tiny_model):
    offload = {"device": "cpu", "pin_memory": True}
    zero = TRAINER_STYLE["zero_optimization"] | {
        "offload_optimizer": offload, "offload_param": offload, "overlap_comm": True, "contiguous_gradients": True,
        "sub_group_size": 1e3, "stage3_max_live_parameters": 1e9, "stage3_gather_16bit_weights_on_model_save": True,
    }  # fmt: skip
    run, layout = toy(precision="fp16"), {"ranks": 2, "ds": TRAINER_STYLE | {"zero_optimization": zero}}
    groups, gradient = first_step(run, **layout)
    assert_same_gradient(gradient, plain_gradient(tiny_model, groups), "fp16")
    run.train("--resume", **layout)
    assert run.column("applied") == [True] * 3 and run.column("kl")[1] > 0


@pytest.mark.parametrize(("stage", "family"), [(2, "llama"), (3, "llama"), (3, "soft-capping"), (3, "alibi")])
def test_a_rank_with_nothing_to_do(toy, tmp_path, stage, family):
    model = save_model(tmp_path / "model", make_lm(family))
    groups, gradient = first_step(toy(model=model, prompts_per_step=1, micro_batch_tokens=20), stage=stage, ranks=2)
    assert_same_gradient(gradient, plain_gradient(model, groups))


def test_flat_rewards_on_one_rank_and_no_work_for_them(toy, tiny_model):
    run = toy(rewards=[f"{TOY_REWARDS}:flat_on_rank_1"], beta=0)
    groups, gradient = first_step(run, stage=3, ranks=2)
    assert run.column("flat_groups") == [1 / 3]
    assert_same_gradient(gradient, plain_gradient(tiny_model, groups))


def stop_at_2_or_50():
    calls = itertools.count(1)

    def steer(logits):
        logits[:, :3] = -100
        logits[:, 0] = 100 if next(calls) % (2 if faults.on_rank(0) else 50) == 0 else -100

    faults.before_each_draw(steer)


def test_ranks_finish_sampling_independently_on_zero_3(toy):
    run = toy(max_completion_length=60, prompts_per_step=2, max_steps=2)
    ranks = run.train(stage=3, ranks=2, faults=[stop_at_2_or_50])
    assert run.column("completion_tokens") == [4 * 52] * 2
    assert ranks.read("1.*") == ranks.err == ""


def require_sharding(engines):
    policy, reference = engines
    for engine in (policy, reference):
        weights = list(engine.model.parameters())
        assert sum(weight.ds_tensor.numel() for weight in weights) * 2 == sum(weight.ds_numel for weight in weights)
        assert not any(weight.numel() for weight in weights)


def test_policy_and_reference_are_sharded_between_steps(toy):
    run = toy()
    run.train(stage=3, ranks=2, faults=[partial(faults.before_step, 2, require_sharding)])
    assert run.column("applied") == [True] * 3


def test_two_launchers_on_loopback_train_one_run(toy, tmp_path):
    run, alone, port = toy("machines"), toy("alone"), free_port()
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    launcher = ["--hostfile", tmp_path / "hosts", "--no_ssh", "--master_addr", "127.0.0.1", "--master_port", port]
    arguments = run.arguments(stage=3)
    machines = [
        start_program("deepspeed", *launcher, "--node_rank", node, "bin/train.py", *arguments, log=tmp_path / f"{node}")
        for node in (0, 1)
    ]
    assert [machine.wait(180) for machine in machines] == [0, 0], (tmp_path / "0").read_text()
    assert "2 rank(s)" in (tmp_path / "0").read_text()
    alone.train()
    assert run.column("reward") == alone.column("reward")
