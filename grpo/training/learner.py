"""Turn samples into applied updates. This is the normal path; recovery.py handles a non-finite gradient."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress

from grpo.device.phases import PhaseTimer
from grpo.numerics.loss_scale import LossScaler
from grpo.rollout.metrics import finite_mean
from grpo.training.batches import Batch, Objective, TokenValues, mini_batches
from grpo.training.passes import LogprobEngine, Passes, Update
from grpo.training.recovery import Incidents, Recovery
from grpo.types import LearnerStats, Sample, Score


@dataclass(frozen=True)
class Learner:
    objective: Objective
    passes: Passes
    scaler: LossScaler
    recovery: Recovery
    reference: LogprobEngine | None = None

    def step(self, samples: list[Sample], learning_rate: float) -> LearnerStats:
        """Make `num_iterations` passes over the step's mini-batches. All ranks call this with the same samples."""
        timer, incidents, policy = PhaseTimer(), Incidents(), self.passes.engine
        batches = [batch.assigned_to_ranks(self.passes.world.size) for batch in mini_batches(samples, self.objective)]
        with timer.phase("reference"):
            if reference := self.reference:
                batches = [replace(batch, reference_logprobs=self._logprobs(reference, batch)) for batch in batches]

        updates: list[Update] = []
        policy.set_learning_rate(learning_rate)
        with timer.phase("update"):
            # The first update sees the policy that sampled, so its old log-probs need no pass of their own.
            batches[1:] = [replace(batch, old_logprobs=self._logprobs(policy, batch)) for batch in batches[1:]]
            for _ in range(self.objective.num_iterations):
                batches = [kept for batch in batches if (kept := self._update(batch, updates, incidents))]
        if batches:
            incidents.failure = None  # a step fails only if none of its mini-batches is left

        numerics = self.recovery.finish_step(incidents)
        return LearnerStats(
            token_metrics=_token_metrics(updates, batches),
            update_metrics={
                "loss": finite_mean([update.sums["loss"] for update in updates]),
                "grad_norm": finite_mean([update.grad_norm for update in updates]),
                "learning_rate": learning_rate,
                "loss_scale": self.scaler.scale if incidents.failure else updates[-1].loss_scale,
                "applied": incidents.failure is None,
                "replays": incidents.replays,
                "set_aside": len(incidents.set_aside),
                "widened_blocks": len(numerics.upcast_blocks) if self.scaler.is_fp16 else 0,
            },
            set_aside=incidents.set_aside,
            updates=len(updates),
            numerics=numerics,
            seconds=timer.seconds,
        )

    def _logprobs(self, engine: LogprobEngine, batch: Batch) -> TokenValues:
        return self.recovery.ensure_finite(self.passes.logprobs(engine, batch), engine, batch)

    def _update(self, batch: Batch, updates: list[Update], incidents: Incidents) -> Batch | None:
        """Apply one update, and add it to `updates`. Return the batch for the next pass, or None if it all failed."""
        if self.objective.top_entropy_quantile < 1:
            batch = self.passes.with_entropy_mask(batch)
        if self.objective.router_aux_loss_coef:
            batch = self.passes.with_expert_shares(batch)
        update = self.passes.update(batch, self.scaler.scale)
        if not update.is_finite:
            batch, update = self.recovery.replay(batch, update, incidents)
        if not update.is_finite:
            return None
        self.scaler.update(applied_at=update.loss_scale)
        updates.append(update)
        return replace(batch, old_logprobs=update.logprobs) if batch.old_logprobs is None else batch


def _token_metrics(updates: list[Update], batches: list[Batch]) -> dict[str, Score]:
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
