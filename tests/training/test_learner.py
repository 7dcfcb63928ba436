"""The learner on a plain PyTorch engine, in this process."""

import io
import random
import subprocess
import sys
from functools import partial

import pytest
import torch

from grpo.config.recipe import Config
from grpo.console import Console
from grpo.learner import Learner
from grpo.numerics.guard import ForwardGuard
from grpo.numerics.loss_scale import LossScaler, ScaleRule
from grpo.objective.terms import load_term
from grpo.runtime.world import World
from grpo.training.batches import grpo_objective
from grpo.training.passes import ForwardPasses
from grpo.types import Sample
from tests.support.tiny import VOCABULARY, make_lm, make_sample, plain_logprobs, wrap

MAX_LENGTH, BETA = 9, 0.3


class PlainEngine:
    """It keeps the gradients that it takes, and moves no weight. Above `max_scale`, they overflow."""

    sharded = False

    def __init__(self, lm, max_scale=1.0):
        self.model, self.max_scale, self.gradients = wrap(lm), max_scale, []

    def __call__(self, samples, temperature):
        return self.model(samples, temperature)

    def set_learning_rate(self, learning_rate):
        pass

    def begin_update(self, loss_scale):
        self.scale = loss_scale
        self.model.zero_grad()

    def begin_micro_batch(self, *, is_last):
        pass

    def backward(self, loss):
        (loss * (1 if self.scale <= self.max_scale else torch.inf)).backward()

    def step(self, *, dry=False):
        gradient = {name: weight.grad.clone() for name, weight in self.model.lm.named_parameters()}
        norm = torch.nn.utils.get_total_norm(gradient.values())
        if norm.isfinite() and not dry:
            self.gradients.append(gradient)
        return norm.item() if norm.isfinite() else None


def make_learner(engine, reference=None, *, is_fp16=False, **settings):
    config = Config(model="m", data="d", max_completion_length=MAX_LENGTH, **{"beta": BETA} | settings)
    world, console, rule = World(torch.device("cpu")), Console(io.StringIO()), ScaleRule()
    passes = ForwardPasses(engine, world, micro_batch_tokens=30, filler=make_sample((5,), (6,)))
    scaler = LossScaler(rule, rule.start(), console, is_fp16=is_fp16)
    learner = Learner(passes, scaler, ForwardGuard(engine.model, (), world, console, is_fp16=is_fp16), str)
    learner.reference = reference
    learner.step = partial(learner.step, objective=grpo_objective(config, load_term(config)))
    return learner


def samples_with_holes():
    """Holes at the start, in the middle and at the end, and one sample that is all hole."""
    rng, samples = random.Random(0), []
    for index, mask in enumerate(["1100111", "0011", "10100", "000", "1", "011011001"]):
        prompt, completion = (5, 6, 7 + index // 2), tuple(rng.choices(range(VOCABULARY), k=len(mask)))
        loss_mask = tuple(digit == "1" for digit in mask)
        logprobs = tuple(-4.0 if kept else 1e6 for kept in loss_mask)
        samples.append(
            Sample(prompt, completion, loss_mask, logprobs, rng.gauss(0, 1), index // 2, f"row {index // 2}")
        )
    return samples


def plain_step(family, samples, loss_type="dapo"):
    """The gradient of a stock forward pass over each sample, with only the unmasked tokens in the loss."""
    lm, reference, gaps = make_lm(family), make_lm(family, seed=1), []
    tokens = sum(sum(sample.loss_mask) for sample in samples)
    for sample in samples:
        mask = torch.tensor(sample.loss_mask)
        logprobs = plain_logprobs(lm, sample.prompt_ids, sample.completion_ids)[mask]
        log_ratio = plain_logprobs(reference, sample.prompt_ids, sample.completion_ids)[mask].detach() - logprobs
        terms = -sample.advantage * logprobs + BETA * (log_ratio.exp() - log_ratio - 1)
        divisors = {"dapo": tokens, "grpo": len(samples) * max(1, len(terms)), "dr_grpo": len(samples) * MAX_LENGTH}
        (terms.sum() / divisors[loss_type]).backward()
        gaps += (logprobs + 4).abs().tolist()
    return {name: weight.grad for name, weight in lm.named_parameters()}, sum(gaps) / tokens


@pytest.mark.parametrize("family", ["llama", "soft-capping"])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_a_mask_with_holes_gives_the_gradient_of_the_unmasked_tokens(family, loss_type):
    engine, samples = PlainEngine(make_lm(family)), samples_with_holes()
    stats = make_learner(engine, PlainEngine(make_lm(family, seed=1)), loss_type=loss_type).step(
        samples, learning_rate=1e-3
    )
    gradient, sampler_gap = plain_step(family, samples, loss_type)
    torch.testing.assert_close(engine.gradients, [gradient], atol=1e-5, rtol=1e-4)
    assert stats.token_metrics["sampler_gap"] == pytest.approx(sampler_gap, rel=1e-4)


def test_an_overflow_is_replayed_at_lower_scales():
    engine = PlainEngine(make_lm(), max_scale=2**13)
    stats = make_learner(engine, is_fp16=True).step(samples_with_holes(), learning_rate=1e-3)
    assert (stats.update_metrics["replays"], stats.numerics.loss_scale.scale, len(engine.gradients)) == (3, 2**12, 1)


def test_a_group_that_fails_at_any_scale_leaves_the_loss_and_its_normaliser():
    engine, samples = PlainEngine(make_lm()), samples_with_holes()
    broken = make_sample((9,), (9, 9), advantage=torch.nan, group=7, location="row 7")
    stats = make_learner(engine, PlainEngine(make_lm(seed=1))).step([*samples, broken], learning_rate=1e-3)
    assert [group["row"] for group in stats.set_aside] == ["row 7"]
    torch.testing.assert_close(engine.gradients, [plain_step("llama", samples)[0]], atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_learner_imports_no_deepspeed():
    script = "import sys, grpo.learner; sys.exit('deepspeed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_entropy_of_skipped_samples_is_estimated_from_the_samplers_log_probs():
    learner = make_learner(PlainEngine(make_lm()), beta=0, num_iterations=2)
    flat = make_sample((5, 6), (7, 8, 9), (True, False, True), sampler_logprobs=(-1.0, -9.0, -3.0), group=1)
    trained = make_sample((5,), (6,), sampler_logprobs=(-50.0,), advantage=1.0)
    exact, estimated, mixed = (
        learner.step(samples, learning_rate=0.0).token_metrics["entropy"]
        for samples in ([trained], [flat], [trained, flat])
    )
    assert estimated == 2 and mixed == pytest.approx((exact + 4) / 3) and exact < 5
