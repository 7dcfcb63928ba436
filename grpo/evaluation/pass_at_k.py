"""The unbiased pass@k estimator of the Codex paper (Chen et al., 2021), https://arxiv.org/abs/2107.03374"""

from collections.abc import Sequence
from math import comb, isnan

from grpo.types import Group, Score


def pass_at_k(groups: list[Group], ks: Sequence[int], threshold: float) -> dict[str, list[Score]]:
    """Return for each k and row the chance that one or more of k rollouts pass, or None if none has a score.

    The first reward decides. In mixed data, the rows that it leaves unscored are decided by their own task's reward,
    and each reward's rows are also given apart, as `pass@k/NAME`.
    """
    deciders = _deciding_rewards(groups)
    names = list(dict.fromkeys(filter(None, deciders)))
    first_reward = list(groups[0].rollouts[0].rewards)[:1]
    listed_apart = [] if names == first_reward else names
    chances: dict[str, list[Score]] = {}
    for k in ks:
        by_row = [_chance(group, name, k, threshold) for group, name in zip(groups, deciders, strict=True)]
        chances[f"pass@{k}"] = by_row
        for name in listed_apart:
            pairs = zip(by_row, deciders, strict=True)
            chances[f"pass@{k}/{name}"] = [chance if own == name else None for chance, own in pairs]
    return chances


def _deciding_rewards(groups: list[Group]) -> list[str | None]:
    """Return the reward that decides each row. A reward that shares rows with an earlier one decides none."""
    deciders: dict[int, str] = {}
    for name in groups[0].rollouts[0].rewards:
        rows = {
            index
            for index, group in enumerate(groups)
            if any(rollout.rewards[name] is not None or name in rollout.failures for rollout in group.rollouts)
        }
        if rows.isdisjoint(deciders):
            deciders |= dict.fromkeys(rows, name)
    return list(map(deciders.get, range(len(groups))))


def _chance(group: Group, name: str | None, k: int, threshold: float) -> Score:
    given = [rollout.rewards[name] for rollout in group.rollouts] if name else []
    scores = [score for score in given if score is not None and not isnan(score)]
    failed = sum(score < threshold for score in scores)
    k = min(k, len(scores))  # leaving out a row with fewer than k scores would make pass@k fall as k grows
    return 1 - comb(failed, k) / comb(len(scores), k) if scores else None
