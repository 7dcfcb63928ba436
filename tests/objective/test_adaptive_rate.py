"""The controller of `learning_rate: auto`, against a pretend policy whose KL grows as the square of the rate."""

import random

import pytest

from grpo.objective.adaptive_rate import RateController, usual_rate, usual_warm_start_rate
from grpo.types import RateState

LONG = 500  # tokens in a completion


def peaks(controller, kl_of, share_of_peak=lambda step: 1.0):
    state, found = None, []
    for step in range(controller.steps):
        found.append(controller.peak(state))
        rate = found[-1] * share_of_peak(step)
        state = controller.adapted(state, rate, kl_of(rate), LONG)
    return found


@pytest.mark.parametrize(("weights", "rate"), [(7e9, 1e-6), (0.6e9, 3.4e-6), (70e9, 3.2e-7)])
def test_a_long_run_never_exceeds_the_rate_of_public_recipes(weights, rate):
    for is_lora, expected in ((False, rate), (True, 10 * rate)):
        controller = RateController(usual_rate(weights, is_lora=is_lora), 2000, "bf16")
        assert max(peaks(controller, lambda rate: 0.0)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_the_targets_rate_in_a_few_steps_and_holds_it_under_noise(seed):
    rng, controller = random.Random(seed), RateController(1e-5, 50, "fp32")
    right = 1e-5 * 10 ** rng.uniform(0, 1.1)
    found = peaks(
        controller, lambda rate: controller.target_kl(LONG) * (rate / right) ** 2 * rng.lognormvariate(0, 0.4)
    )
    assert all(right / 1.7 < peak < right * 1.7 for peak in found[5:])


def test_the_schedule_shapes_the_peak_and_is_not_fought():
    controller = RateController(1e-5, 50, "fp32")
    found = peaks(controller, lambda rate: controller.target_kl(LONG) * (rate / 4e-5) ** 2, lambda step: 1 - step / 50)
    assert set(found[3:]) == {4e-5}


def test_the_rounding_of_bf16_does_not_choke_the_end_of_a_long_run():
    controller = RateController(1e-6, 5000, "bf16")
    found = peaks(controller, lambda rate: 9e-4 + 1e-3 * (rate / 1e-6) ** 2, lambda step: 1 - step / 5000)
    assert set(found) == {1e-6}


def test_a_longer_run_has_a_lower_target_first_rate_and_cap():
    controllers = [RateController(1e-6, steps, "bf16") for steps in (50, 200, 500, 1000)]
    limits = [
        (controller.target_kl(LONG), controller.first_rate, controller.highest_rate) for controller in controllers
    ]
    for values in zip(*limits, strict=True):
        assert list(values) == sorted(set(values), reverse=True)
    assert [controllers[0].peak(None), controllers[-1].peak(None)] == [4.5e-6, 1e-6]


def test_only_short_completions_get_a_higher_target():
    controller = RateController(1e-5, 50, "fp32")
    assert [controller.target_kl(tokens) for tokens in (1, 20, 40, 67, 8000)] == [0.1, 0.1, 0.05, 0.03, 0.03]
    state = RateState(4e-5, 9)
    assert controller.adapted(state, 4e-5, 0.05, 10).peak > 4e-5 > controller.adapted(state, 4e-5, 0.05, 500).peak


def test_the_cap_counts_each_update_of_a_step():
    assert RateController(1e-6, 250, "bf16", updates_per_step=4).highest_rate == 1e-6


def test_a_flat_step_changes_nothing_and_a_spike_at_most_halves_the_rate():
    controller, state = RateController(1e-5, 50, "bf16"), RateState(4e-5, 9)
    assert controller.adapted(state, 4e-5, None, LONG) == state and controller.adapted(None, 1e-5, None, LONG) is None
    assert controller.adapted(state, 4e-5, 1e4, LONG) == RateState(2e-5, 10)
    assert min(peaks(controller, lambda rate: 1e4)) == 1e-5
    assert min(peaks(RateController(1e-5, 1000, "bf16"), lambda rate: 1e4)) == 5e-7


def test_a_run_that_is_made_longer_obeys_its_new_cap_at_once():
    assert RateController(1e-6, 1000, "bf16").peak(RateState(2e-5, 40)) == 1e-6


def test_the_warm_start_takes_the_rates_of_supervised_recipes():
    rates = [usual_warm_start_rate(weights, is_lora=is_lora) for weights in (135e6, 7e9) for is_lora in (False, True)]
    assert rates == [1.4e-4, 5e-4, 2e-5, 2e-4]
