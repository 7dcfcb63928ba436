"""Rewards to advantages."""

import statistics
from collections.abc import Sequence

Rewards = Sequence[float | None]  # one group's; None for a completion that no function scored


def is_flat(rewards: Rewards) -> bool:
    """Whether no completion is preferred. Compares values, since rounding leaves a residue in the deviation."""
    return len({reward for reward in rewards if reward is not None}) <= 1


def advantages(groups: Sequence[Rewards], scale_rewards: str) -> list[list[float]]:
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
