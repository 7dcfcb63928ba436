"""Turn rewards into advantages."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

Rewards = Sequence[float | None]  # one group's; None for a completion that no function scored


def is_flat(rewards: Rewards) -> bool:
    """Return whether all scored rewards are equal. Rounding can leave their standard deviation above 0 even then."""
    return len({reward for reward in rewards if reward is not None}) <= 1


def advantages(groups: Sequence[Rewards], scale_rewards: Literal["group", "batch", "none"]) -> list[list[float]]:
    """Subtract the group's mean from each reward, and divide by the standard deviation that `scale_rewards` names.

    group: that of the group. GRPO, from DeepSeekMath, https://arxiv.org/abs/2402.03300
    batch: that of the whole step. Lite PPO, https://arxiv.org/abs/2508.08221
    none: no division. Dr. GRPO, https://arxiv.org/abs/2503.20783
    """
    scored = [[reward for reward in group if reward is not None] for group in groups]
    batch = [reward for group in scored for reward in group]
    batch_deviation = statistics.stdev(batch) if len(batch) > 1 else 0.0
    result = []
    for group, rewards in zip(groups, scored, strict=True):
        if is_flat(group):
            result.append([0.0] * len(group))
            continue
        deviation = statistics.stdev(rewards) if scale_rewards == "group" else batch_deviation
        divisor = 1.0 if scale_rewards == "none" else deviation + 1e-4
        mean = statistics.mean(rewards)
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in group])
    return result


def advantages_by_task(groups: Sequence[Rewards], tasks: Sequence[Hashable]) -> list[list[float]]:
    """Divide by the standard deviation of the step's rewards on the group's task. With one task, that is `batch`.

    A group's own deviation would make a trivial difference count as much as a breakthrough. The whole step's would let
    a task with large rewards drown out one with small rewards.
    """
    groups_by_task = defaultdict(list)
    for task, group in zip(tasks, groups, strict=True):
        groups_by_task[task].append(group)
    results = {task: iter(advantages(own_groups, "batch")) for task, own_groups in groups_by_task.items()}
    return [next(results[task]) for task in tasks]


def advantages_by_function(
    groups: Sequence[Sequence[Mapping[str, float | None]]], weights: Mapping[str, float]
) -> list[list[float]]:
    """Normalise each function's scores within the group, and then their weighted sums over the step.

    This is `normalize_then_sum`, from GDPO, https://arxiv.org/abs/2601.05242
    """
    sums: list[list[float | None]] = []
    for group in groups:
        columns = {name: [_finite(scores[name]) for scores in group] for name in weights}
        normalised = {name: advantages([column], "group")[0] for name, column in columns.items()}
        group_sums: list[float | None] = []
        for index in range(len(group)):
            is_scored = any(column[index] is not None for column in columns.values())
            weighted_sum = sum(weights[name] * normalised[name][index] for name in weights)
            group_sums.append(weighted_sum if is_scored else None)
        sums.append(group_sums)
    all_sums = [value for group in sums for value in group]
    step_advantages = iter(advantages([all_sums], "group")[0])
    return [[next(step_advantages) for _ in group] for group in sums]


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None
