import math
import random

import numpy as np
import pytest
import torch
import transformers
from transformers import get_scheduler
from trl.trainer.utils import nanstd

from grpo.config.recipe import Config
from grpo.objective.advantages import advantages, advantages_by_function, advantages_by_task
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


@pytest.mark.parametrize("seed", range(10))
def test_each_task_is_scaled_as_if_it_were_alone_in_its_step(seed):
    rng = random.Random(seed)
    tasks = rng.choices([1, 100, 10_000], k=9)
    groups = [[scale * rng.random() for _ in range(4)] + [None] for scale in tasks]
    result = advantages_by_task(groups, tasks)
    for task in set(tasks):
        indices = [index for index in range(9) if tasks[index] == task]
        assert [result[index] for index in indices] == advantages([groups[index] for index in indices], "batch")


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_one_schedule_spans_all_epochs_as_in_transformers(kind):
    config = Config(
        model="m", data="d", rewards=["r"], lr_scheduler_type=kind, warmup_ratio=0.1, num_train_epochs=11,
        prompts_per_step=4,
    )  # fmt: skip
    assert (total := total_steps(config, rows=9)) == 33
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = get_scheduler(kind, optimizer, math.ceil(0.1 * total), total)
    for step in range(total):
        assert learning_rate(0.5, config, step, total) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("seed", range(10))
def test_normalize_then_sum_is_trls(seed):
    torch.manual_seed(seed)
    scores, weights = torch.rand(3, 5, 2, dtype=torch.float64) * torch.tensor([1, 50]), torch.tensor([2.0, 0.5])
    scores[0, 0, 0] = scores[1, 2] = scores[2, :, 1] = torch.nan
    normalised = (scores - scores.nanmean(1, keepdim=True)) / (nanstd(scores, dim=1, keepdim=True) + 1e-4)
    sums = (normalised * weights).nansum(2).masked_fill(scores.isnan().all(2), torch.nan)
    expected = ((sums - sums.nanmean()) / (nanstd(sums.flatten()) + 1e-4)).nan_to_num()
    groups = [[{"a": a, "b": None if math.isnan(b) else b} for a, b in group] for group in scores.tolist()]
    ours = advantages_by_function(groups, {"a": 2.0, "b": 0.5})
    torch.testing.assert_close(torch.tensor(ours, dtype=torch.float64), expected, atol=1e-6, rtol=0)


def test_cosine_with_min_lr_is_transformers_and_counts_from_the_start_step():
    settings = {"lr_scheduler_type": "cosine_with_min_lr", "min_lr_rate": 0.2, "warmup_steps": 2}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 9, {"min_lr_rate": 0.2})
    config = Config(model="m", data="d", start_step=5, **settings)
    assert [learning_rate(1, config, 5 + step, 14) for step in range(9)] == pytest.approx(
        list(map(scheduler.lr_lambdas[0], range(9)))
    )
