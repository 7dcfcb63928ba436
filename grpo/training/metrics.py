"""A step's metrics, under their names in the logs. docs/runs.md describes them."""

from collections import Counter
from itertools import compress
from statistics import fmean

from grpo.config.recipe import Config
from grpo.rollout.metrics import (
    episode_metrics,
    finite_mean,
    length_metrics,
    logged_metrics,
    reward_metrics,
    reward_spread,
    sameness,
    slice_metrics,
    unscored_shares,
    with_more_metrics,
)
from grpo.training.batches import Batch, Update
from grpo.types import GroupBatch, LearnerStats, Score, StepResult, rollouts_of


def step_result(step: int, batch: GroupBatch, stats: LearnerStats, config: Config, seconds: float) -> StepResult:
    rollouts = rollouts_of(batch.groups)
    metrics = {
        **reward_metrics(batch.groups),
        **reward_spread(batch.groups),
        **unscored_shares(batch.groups),
        **episode_metrics(batch.groups),
        "flat_groups": batch.flat_share,
        **sameness(batch.groups),
        "replaced_groups": batch.replaced_groups,
        **stats.token_metrics,
        "policy_lag": fmean(step - 1 - rollout.policy_version for rollout in rollouts if not rollout.why_lost),
        **batch.metrics,
        "completion_tokens": sum(sum(rollout.loss_mask) for rollout in rollouts),
        **length_metrics(batch.groups),
        "epoch": batch.epoch,
        **stats.update_metrics,
        "update_kl": stats.update_kl,
        "seconds": seconds,
        **{f"seconds/{phase}": value for phase, value in (batch.seconds | stats.seconds).items()},
        **slice_metrics(batch.groups, config.slice_column),
    }
    return StepResult(step, batch.groups, with_more_metrics(metrics, logged_metrics(batch.groups)), stats.set_aside)


def warm_step_result(warm_step: int, stats: LearnerStats) -> StepResult:
    times = dict.fromkeys(("seconds", "seconds/update"), stats.seconds["update"])
    return StepResult(warm_step, [], stats.update_metrics | times, stats.set_aside)


def update_metrics(updates: list[Update], learning_rate: float) -> dict[str, Score]:
    return {
        "loss": finite_mean([update.sums["loss"] for update in updates]),
        "grad_norm": finite_mean([update.grad_norm for update in updates]),
        "learning_rate": learning_rate,
    }


def token_metrics(updates: list[Update], batches: list[Batch]) -> dict[str, Score]:
    sums: Counter[str] = Counter()
    for update in updates:
        sums.update(update.sums)
    first_sums = updates[0].sums if updates else sums
    metrics = {
        "kl": _per_token(sums, "kl"),
        "entropy": _entropy(sums, batches),
        "clipped": _per_token(sums, "clipped"),
        "bounded_tokens": int(sums["bounded"]),
        "sampler_gap": _per_token(first_sums, "sampler_gap"),
    }
    if "teacher_kl" in sums:
        metrics["teacher_kl"] = _per_token(sums, "teacher_kl")
    if "aux_loss" in sums:
        metrics["aux_loss"] = sums["aux_loss"] / len(updates)
    return metrics | {key: _per_token(sums, key) for key in sums if key.startswith(("importance_", "loss/"))}


def _entropy(sums: Counter[str], batches: list[Batch]) -> Score:
    """Return the mean entropy. For a sample that no pass ran, a sampled token's -log p is an estimate of it."""
    trained = {sample for batch in batches for sample in batch.trained}
    skipped = [sample for batch in batches for sample in batch.samples if sample not in trained]
    passes = batches[0].objective.num_iterations if batches else 0
    logprobs = [value for sample in skipped for value in compress(sample.sampler_logprobs or (), sample.loss_mask)]
    tokens = sums["tokens"] + passes * len(logprobs)
    return (sums["entropy"] - passes * sum(logprobs)) / tokens if tokens else None


def _per_token(sums: Counter[str], key: str) -> Score:
    return sums[key] / sums["tokens"] if sums["tokens"] else None
