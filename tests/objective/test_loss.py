import itertools
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from trl import GRPOTrainer

from grpo.config.recipe import Config
from grpo.objective.loss import LossInputs, policy_loss, token_weights
from grpo.objective.terms import load_term

LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"]


def make_config(**settings):
    return Config(model="m", data="d", rewards=["r"], max_completion_length=9, **settings)


def trl_loss(config, logprobs, old, reference, mask, advantages, sampled, entropy):
    same = lambda value, **_: value  # noqa: E731
    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, entropy, None),
        accelerator=SimpleNamespace(
            num_processes=1, device="cpu", reduce=same, gather=same, pad_across_processes=same, sync_gradients=True
        ),
        args=SimpleNamespace(**dict(config), steps_per_generation=1), use_adaptive_entropy=False,
        model=SimpleNamespace(training=True), _metrics={"train": defaultdict(list)}, aux_loss_enabled=False,
        top_entropy_quantile=config.top_entropy_quantile, off_policy_mask_threshold=None,
        _entropy_bonus_enabled=config.entropy_coef != 0, entropy_coef=config.entropy_coef,
        current_gradient_accumulation_steps=1, epsilon_low=config.epsilon, epsilon_high=config.upper_clip,
        **config.model_dump(include={"importance_sampling_level", "beta", "loss_type", "max_completion_length"}),
        **{key: value for key, value in config if "vllm" in key},
    )  # fmt: skip
    trainer.get_high_entropy_mask = partial(GRPOTrainer.get_high_entropy_mask, trainer)
    inputs = {
        "prompt_ids": mask, "prompt_mask": mask, "completion_ids": mask, "completion_mask": mask,
        "advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference,
        "num_items_in_batch": mask.sum(), "sampling_per_token_logps": sampled,
    }  # fmt: skip
    return GRPOTrainer._compute_loss(trainer, None, inputs)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("on_policy", [True, False])
def test_loss_and_gradient_equal_trl(loss_type, on_policy):
    choices = itertools.product(["token", "sequence"], [0, 0.04], [False, True], [None, 1.1])
    for seed, (level, beta, correction, high) in enumerate(choices):
        config = make_config(
            loss_type=loss_type, importance_sampling_level=level, beta=beta, use_bias_correction_kl=correction,
            epsilon_high=high,
        )  # fmt: skip
        assert_equal_to_trl(config, on_policy, seed)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
@pytest.mark.parametrize("bounds", [(None, 1.2), (0.8, None), (0.8, 1.2)])
def test_each_correction_for_vllm_equals_trls(mode, bounds):
    cut_shares = []
    for seed, (loss_type, on_policy, beta) in enumerate(itertools.product(LOSS_TYPES, [True, False], [0, 0.04])):
        config = make_config(
            loss_type=loss_type, beta=beta, use_vllm=True, vllm_importance_sampling_mode=mode,
            vllm_importance_sampling_clip_min=bounds[0], vllm_importance_sampling_clip_max=bounds[1],
        )  # fmt: skip
        assert (config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max) == bounds
        cut_shares.append(assert_equal_to_trl(config, on_policy, seed)["importance_cut"] / 23)
    assert 0.05 < sum(cut_shares) / len(cut_shares) < 0.95
    assert "importance_cut" not in assert_equal_to_trl(
        config.model_copy(update={"vllm_importance_sampling_correction": False}), True, 0
    )


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 1.3},
        {"entropy_coef": 0.1},
        {"top_entropy_quantile": 0.3},
        {"entropy_coef": 0.1, "top_entropy_quantile": 0.3},
    ],
)
def test_further_options_equal_trls(options):
    for seed, (loss_type, on_policy) in enumerate(itertools.product(LOSS_TYPES, [True, False])):
        assert_equal_to_trl(make_config(loss_type=loss_type, sapo_temperature_neg=1.4, **options), on_policy, seed)


def assert_equal_to_trl(config, on_policy, seed):
    """Returns our sums over the 23 tokens."""
    torch.manual_seed(seed)
    lengths = torch.tensor([1, 9, 0, 4, 7, 2])  # the third is a masked completion
    mask, kept = torch.arange(9) < lengths[:, None], lengths > 0
    logprobs, advantages = (-3 * torch.rand(6, 9)).requires_grad_(), torch.randn(6)
    old = None if on_policy else logprobs.detach() + 0.5 * torch.randn(6, 9)
    reference = logprobs.detach() + 0.5 * torch.randn(6, 9)
    sampled = (logprobs.detach() if on_policy else old) + 0.2 * torch.randn(6, 9)
    entropy = torch.rand(6, 9).requires_grad_()
    is_high = entropy[mask] >= entropy[mask].quantile(1 - config.top_entropy_quantile)
    weights = torch.tensor(token_weights(lengths.tolist(), load_term(config).normalizer, 9))
    inputs = LossInputs(
        logprobs[mask], None if on_policy else old[mask], reference[mask] if config.beta else None,
        lengths[kept], advantages[kept], weights[kept], sampled[mask], entropy[mask], is_high, int(is_high.sum()),
    )  # fmt: skip
    corrects = config.use_vllm and config.vllm_importance_sampling_correction
    loss, sums = policy_loss(inputs, load_term(config), config, corrects_sampler=corrects)
    losses = loss, trl_loss(config, logprobs, old, reference, mask.long(), advantages, sampled, entropy)
    torch.testing.assert_close(*losses, atol=1e-6, rtol=0)
    inputs = (logprobs, entropy) if config.entropy_coef else logprobs
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses), atol=1e-6, rtol=0)
    return sums


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("gap", [12, 19, 100, 10_000])
@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
def test_a_far_off_token_is_bounded_counted_and_pulled_back(loss_type, gap, advantage):
    config = make_config(loss_type=loss_type, use_bias_correction_kl=True)
    logprobs, near = torch.tensor([-1.0 - gap, -1.0], requires_grad=True), torch.tensor([-1.0, -1.0])
    old = torch.tensor([-1.0 - gap, -1.0 - gap])  # the first token's KL explodes, and the second's ratio
    inputs = LossInputs(logprobs, old, near, torch.tensor([2]), torch.tensor([advantage]), torch.tensor([0.5]))
    loss, sums = policy_loss(inputs, load_term(config), config)
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all() and sums["bounded"] == 2
    logprobs.grad = None
    policy_loss(inputs, load_term(config), make_config(loss_type=loss_type))[0].backward()
    assert logprobs.grad[0] < -100
