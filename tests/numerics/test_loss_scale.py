import random

import pytest

from grpo.numerics.loss_scale import LOWEST_SCALE, ScaleRule
from grpo.types import ScaleState


def scales_after(rule, divisors):
    """The standing scale after each update, each applied at the standing scale over its divisor."""
    state, scales = rule.start(), []
    for divisor in divisors:
        state = rule.after(state, state.scale / divisor)
        scales.append(state.scale)
    return scales


def test_the_scale_doubles_after_a_clean_window():
    rule = ScaleRule(initial_scale_power=4, loss_scale_window=2, hysteresis=1)
    assert scales_after(rule, [1, 1, 1, 2, 1, 1]) == [16, 32, 32, 16, 16, 32]


def test_hysteresis_lets_a_near_miss_pass_but_not_a_far_one():
    assert scales_after(ScaleRule(initial_scale_power=4), [2, 1, 2]) == [16, 16, 8]
    assert scales_after(ScaleRule(initial_scale_power=4, consecutive_hysteresis=True), [2, 1, 2, 2]) == [16, 16, 16, 8]
    assert scales_after(ScaleRule(initial_scale_power=4), [4]) == [4]


def test_a_static_scale_and_the_minimum_hold():
    assert scales_after(ScaleRule(loss_scale=128, loss_scale_window=1), [1, 16]) == [128, 128]
    assert scales_after(ScaleRule(initial_scale_power=4, min_loss_scale=2), [64]) == [2]


@pytest.mark.parametrize("seed", range(10))
def test_retry_scales_fall_from_the_standing_scale_to_the_lowest(seed):
    scale = 2.0 ** random.Random(seed).randint(-14, 40)
    scales = ScaleRule().retry_scales(ScaleState(scale))
    assert scales[0] == scale and scales[-1] == LOWEST_SCALE and len(scales) <= 17
    assert all(2 <= high / low <= 16 for high, low in zip(scales, scales[1:], strict=False))
