"""Means over scored groups, under their names in the logs. Training steps and evaluations both report them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from statistics import fmean, mean, stdev
from typing import Any

from grpo.data.slices import slice_of
from grpo.objective.advantages import is_flat
from grpo.types import Group, Ids, Rollout, Score, rollouts_of


def finite_mean(values: Iterable[Score]) -> Score:
    """Return the mean of the finite values, or None if there are none."""
    numbers = _finite(values)
    return mean(numbers) if numbers else None


def _finite_std(values: Iterable[Score]) -> Score:
    numbers = _finite(values)
    return stdev(numbers) if len(numbers) > 1 else None


def _finite(values: Iterable[Score]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def reward_metrics(groups: list[Group]) -> dict[str, Score]:
    rollouts = rollouts_of(groups)
    metrics = {"reward": finite_mean([rollout.reward for rollout in rollouts])}
    for name in rollouts[0].rewards:
        metrics[f"rewards/{name}"] = finite_mean([rollout.rewards[name] for rollout in rollouts])
    return metrics


def reward_spread(groups: list[Group]) -> dict[str, Score]:
    """Return the reward's range, and its standard deviation and each function's over all rollouts, as TRL does."""
    rollouts = rollouts_of(groups)
    rewards = _finite(rollout.reward for rollout in rollouts)
    metrics = {
        "reward_min": min(rewards, default=None),
        "reward_max": max(rewards, default=None),
        "reward_std": _finite_std(rewards),
    }
    for name in rollouts[0].rewards:
        metrics[f"reward_std/{name}"] = _finite_std([rollout.rewards[name] for rollout in rollouts])
    return metrics


def sameness(groups: list[Group]) -> dict[str, Score]:
    """Return the share of groups whose completions are all the same, and the share of the commonest completion."""
    answers = [[_answer(rollout) for rollout in group.rollouts if not rollout.why_lost] for group in groups]
    counts = Counter(chain.from_iterable(answers))
    return {
        "identical_groups": fmean(len(set(group)) == 1 for group in answers),
        "commonest_answer": max(counts.values()) / counts.total(),
    }


def _answer(rollout: Rollout) -> Ids | str:
    """Episodes of several turns are compared by their tokens, and other completions by their text."""
    return rollout.completion_ids if rollout.counts else rollout.text


def unscored_shares(groups: list[Group]) -> dict[str, Score]:
    rewards = [rollout.rewards for rollout in rollouts_of(groups)]
    return {f"unscored/{name}": fmean(_is_unscored(scores[name]) for scores in rewards) for name in rewards[0]}


def _is_unscored(score: Score) -> bool:
    return score is None or math.isnan(score)


def episode_metrics(groups: list[Group]) -> dict[str, Score]:
    """Return the mean turns, tool calls and tool failures, or {} for a run without tools or an environment."""
    counts = [rollout.counts for rollout in rollouts_of(groups)]
    return {name: fmean(episode[name] for episode in counts) for name in counts[0]}


def logged_metrics(groups: list[Group]) -> dict[str, Score]:
    """Return the means of the values that the rewards passed to `log_metric`."""
    logged = [rollout.logged_metrics for rollout in rollouts_of(groups)]
    names = dict.fromkeys(chain.from_iterable(logged))
    return {name: finite_mean([values.get(name) for values in logged]) for name in names}


def length_metrics(groups: list[Group]) -> dict[str, Score]:
    rollouts = rollouts_of(groups)
    return {
        "completion_length": sum(sum(rollout.loss_mask) for rollout in rollouts) / len(rollouts),
        "truncated": sum(rollout.finish_reason == "length" for rollout in rollouts) / len(rollouts),
    }


def slices_of(groups: list[Group], column: str | None) -> dict[str, list[Group]]:
    """Sort the groups by their rows' values in the column. A group whose row has no value is left out."""
    slices = defaultdict(list)
    for group in groups:
        name = slice_of(group.example.row, column)
        if name:
            slices[name].append(group)
    return {name: slices[name] for name in sorted(slices)}


def slice_metrics(groups: list[Group], column: str | None) -> dict[str, Score]:
    """Return `COLUMN=VALUE/reward` and the like, for each value that these groups' rows have in the column."""
    metrics: dict[str, Score] = {}
    for name, own in slices_of(groups, column).items():
        figures = reward_metrics(own) | length_metrics(own)
        if len(own[0].rollouts) > 1:
            figures["flat_groups"] = fmean(is_flat(group.rewards) for group in own)
        metrics |= {f"{name}/{key}": value for key, value in figures.items()}
    return metrics


def with_more_metrics(metrics: dict[str, Any], more: dict[str, Score]) -> dict[str, Any]:
    """Add a user's metrics to the trainer's. A name that is taken gets the prefix `metrics/`."""
    combined = dict(metrics)
    for name, value in more.items():
        is_taken = name == "step" or name in metrics
        combined[f"metrics/{name}" if is_taken else name] = value
    return combined
