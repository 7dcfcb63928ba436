import math
import random

import numpy as np
import pytest
import torch
from transformers import get_scheduler

from grpo.config.recipe import Config
from grpo.objective.advantages import advantages
from grpo.objective.schedule import learning_rate, total_steps


def test_each_scaling_and_an_unscored_completion():
    groups = [[1.0, None, 3.0], [2.0, 6.0, 4.0]]
    assert advantages(groups, "none") == [[-1, 0, 1], [-2, 2, 0]]
    assert advantages(groups, "group")[0] == pytest.approx([-1 / (2**0.5 + 1e-4), 0, 1 / (2**0.5 + 1e-4)])
    assert advantages(groups, "batch")[1][1] == pytest.approx(2 / (3.7**0.5 + 1e-4))


@pytest.mark.parametrize("scaling", ["group", "batch", "none"])
@pytest.mark.parametrize("flat", [[0.35] * 7, [0.1 + 0.2] * 3, [None, None], [None, 5.0]])
def test_a_flat_group_gets_exactly_zero(scaling, flat):
    assert advantages([flat, [0.0, 1.0]], scaling)[0] == [0.0] * len(flat)


@pytest.mark.parametrize("seed", range(20))
def test_advantages_are_centred_and_bounded(seed):
    rng = random.Random(seed)
    rewards = np.array([rng.gauss(0, 10 ** rng.randint(-8, 30)) for _ in range(8)])
    [result] = advantages([rewards.tolist()], "group")
    assert result == pytest.approx((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4), rel=1e-9)
    assert abs(sum(result)) < 1e-9 and max(map(abs, result)) < 8**0.5


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_one_schedule_spans_all_epochs_as_in_transformers(kind):
    config = Config(
        model="m", data="d", rewards=["r"], lr_scheduler_type=kind, warmup_ratio=0.1, num_train_epochs=11,
        prompts_per_step=4, learning_rate=0.5,
    )  # fmt: skip
    assert (total := total_steps(config, rows=9)) == 33
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = get_scheduler(kind, optimizer, math.ceil(0.1 * total), total)
    for step in range(total):
        assert learning_rate(config, step, total) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
