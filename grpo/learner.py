"""Turn samples into updates of the policy: the loss, the backward pass and the optimizer's step.

    step    each mini-batch, `num_iterations` times
      gradient_pass    each micro-batch: forward, loss, backward. Then one step of the optimizer
      update_kl        a forward pass over some groups, which shows how far the policy has moved

The formulas are in objective/. If the engine refuses a gradient that is not finite, recovery.py finds the cause.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from grpo.errors import GrpoError, LossError, OutOfMemory
from grpo.model.matmul import bf16_matmul_in_fp32
from grpo.numerics.guard import ForwardGuard
from grpo.numerics.loss_scale import LossScaler
from grpo.objective.adaptive_rate import movement
from grpo.objective.loss import Loss, balancing_loss
from grpo.recovery import Incidents, Recovery
from grpo.runtime.hardware import deterministic_algorithms
from grpo.runtime.phases import PhaseTimer, phase
from grpo.training.batches import Batch, Objective, TokenValues, Update, by_sample, mini_batches
from grpo.training.metrics import token_metrics, update_metrics
from grpo.training.passes import ForwardPasses, LogprobEngine
from grpo.training.teacher import Teacher
from grpo.types import Ids, LearnerStats, Sample

PROBE_SHARE = 0.25  # of a step's groups, on which `update_kl` is measured
MAX_UPDATE_KL = 1e4  # also stands for log-probs that are no longer finite


class Learner:
    """Updates the policy. All ranks call it with the same samples, and each computes the gradient of its share."""

    def __init__(
        self,
        passes: ForwardPasses,
        scaler: LossScaler,
        guard: ForwardGuard,
        decode: Callable[[Ids], str],
        *,
        failed_steps: int = 0,
        deterministic: bool = False,
    ) -> None:
        self.engine = passes.engine
        self.world = passes.world
        self.passes = passes
        self.scaler = scaler
        self.recovery = Recovery(self.gradient_pass, passes, scaler, guard, decode, failed_steps)
        self.deterministic = deterministic
        self.reference: LogprobEngine | None = None  # the model of the KL term, once it is loaded
        self.teacher: Teacher | None = None

    def step(
        self, samples: list[Sample], objective: Objective, learning_rate: float, measures_kl: bool = False
    ) -> LearnerStats:
        """Make `num_iterations` passes over the step's mini-batches, with one update for each."""
        timer = PhaseTimer()
        batches = [batch.assigned_to_ranks(self.world.size) for batch in mini_batches(samples, objective)]
        with timer.phase("reference"):
            if self.reference:
                batches = [replace(each, reference_logprobs=self._logprobs(self.reference, each)) for each in batches]
        if self.teacher:
            with timer.phase("teacher"):
                batches = [replace(batch, teacher=self.teacher.read(batch, self.passes)) for batch in batches]

        incidents = Incidents()
        self.engine.set_learning_rate(learning_rate)
        with timer.phase("update"):
            # The first update sees the policy that sampled, so its old log-probs need no pass of their own.
            batches[1:] = [replace(batch, old_logprobs=self._logprobs(self.engine, batch)) for batch in batches[1:]]
            updates: list[Update] = []
            for _ in range(objective.num_iterations):
                applied = [self._update(batch, incidents) for batch in batches]
                batches = [batch for batch, update in applied if update.is_finite]
                updates += [update for _, update in applied if update.is_finite]
        if batches:
            incidents.failure = None  # a step fails only if none of its mini-batches is left

        update_kl = None
        if measures_kl and batches:
            with timer.phase("update"):
                update_kl = self._update_kl(batches, groups=len({sample.group for sample in samples}))

        numerics = self.recovery.finish_step(incidents)
        if self.teacher:
            numerics = replace(numerics, teacher_blocks=self.teacher.guard.upcast_blocks)
        numerics_metrics = {
            "loss_scale": self.scaler.scale if incidents.failure else updates[-1].loss_scale,
            "applied": incidents.failure is None,
            "replays": incidents.replays,
            "set_aside": len(incidents.set_aside),
            "widened_blocks": len(numerics.upcast_blocks) if self.scaler.is_fp16 else 0,
        }
        return LearnerStats(
            token_metrics=token_metrics(updates, batches),
            update_metrics=update_metrics(updates, learning_rate) | numerics_metrics,
            set_aside=incidents.set_aside,
            updates=len(updates),
            numerics=numerics,
            seconds=timer.seconds,
            update_kl=update_kl,
        )

    def gradient_pass(self, batch: Batch, loss_scale: float, *, trial: Collection[int] | None = None) -> Update:
        """Accumulate the batch's gradient and step the optimizer. A gradient that is not finite changes nothing.

        With `trial`, only test whether the gradient of those groups is finite, and change nothing.
        """
        micro_batches = self.passes.micro_batches(batch, trial)
        logprobs: TokenValues = {}
        sums: dict[str, Tensor] = {}
        errors: list[GrpoError] = []
        self.engine.begin_update(loss_scale)
        for index, samples in enumerate(micro_batches):
            self.passes.check_stop()
            self.engine.begin_micro_batch(is_last=index == len(micro_batches) - 1)
            with deterministic_algorithms(self.deterministic), bf16_matmul_in_fp32(self.engine.model):
                loss, token_logprobs, token_sums = self._forward(batch, samples, errors)
                self.engine.backward(loss)
            logprobs |= by_sample(samples, token_logprobs)
            for key, value in token_sums.items():
                sums[key] = sums.get(key, 0) + value.double()
        grad_norm = self.engine.step(dry=trial is not None)
        if grad_norm is None:
            self._raise_on_all_ranks(errors)
        return Update(loss_scale, grad_norm, self._sum_over_ranks(sums), logprobs)

    def _forward(
        self, batch: Batch, samples: list[Sample], errors: list[GrpoError]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return a micro-batch's loss, its log-probs and its sums for the log.

        The other ranks wait in this backward pass. So a failure is added to `errors`, and gives a loss that is refused.
        """
        recording = nullcontext() if batch.expert_shares is None else self.engine.model.recording_routing()
        try:
            with phase("update"), recording as routing:
                inputs = samples or [self.passes.filler]
                temperature = batch.objective.temperature
                logprobs, entropy, *teacher_kl = self.engine(inputs, temperature, *batch.readers(samples))
        except OutOfMemory as error:
            if self.engine.sharded or not samples:  # on ZeRO-3, the other ranks wait for this pass's weights
                raise
            errors.append(error)
            loss, logprobs, _ = self._forward(batch, [], errors)
            return loss * torch.nan, logprobs.new_zeros(sum(sample.num_loss_tokens for sample in samples)), {}
        try:
            loss, sums = _loss(batch, samples, logprobs, entropy, *teacher_kl)
        except LossError as error:
            errors.append(error)
            loss = logprobs.sum() * torch.nan
            sums = {}
        if routing and samples and batch.expert_shares is not None:
            aux_loss = balancing_loss(routing.probabilities, batch.expert_shares, batch.routed_tokens)
            loss = loss + batch.objective.router_aux_loss_coef * aux_loss
            sums["aux_loss"] = aux_loss.detach()
        sums |= {"loss": loss.detach(), "bad_logits": ~logprobs.isfinite().all(), "bad_loss": ~loss.isfinite()}
        for values in (logprobs, entropy, *teacher_kl):
            if values.requires_grad and self.engine.sharded:  # ZeRO-3's ranks must run the same hooks, used or not
                loss = loss + values.sum() * 0
        # Clipping can hide a non-finite value from the gradient. A NaN makes the engine refuse it, without a host sync.
        loss = loss * torch.where(sums["bad_logits"] | sums["bad_loss"], torch.nan, 1.0)
        return loss, logprobs.detach(), sums

    def _update(self, batch: Batch, incidents: Incidents) -> tuple[Batch, Update]:
        """Apply one update. Return the batch for the next pass, less any group that was set aside, and the update."""
        if batch.objective.top_entropy_quantile < 1:
            batch = self.passes.with_entropy_mask(batch)
        if batch.objective.router_aux_loss_coef:
            batch = self.passes.with_expert_shares(batch)
        update = self.gradient_pass(batch, self.scaler.scale)
        if not update.is_finite:
            batch, update = self.recovery.replay(batch, update, incidents)
        if update.is_finite:
            self.scaler.update(applied_at=update.loss_scale)
        if batch.old_logprobs is None:
            batch = replace(batch, old_logprobs=update.logprobs)
        return batch, update

    def _update_kl(self, batches: list[Batch], groups: int) -> float | None:
        """Return the mean KL of a token between the policy before the step and now, or None if all groups were flat."""
        probes = (batch.first_varied_groups(math.ceil(groups * PROBE_SHARE)) for batch in batches)
        probe = next((probe for probe in probes if probe.trained), None)
        if probe is None:
            return None
        assert probe.old_logprobs is not None
        logprobs = self._logprobs(self.engine, probe)
        own_sums = [movement(probe.old_logprobs[sample], logprobs[sample]) for sample in logprobs]
        total = math.fsum(value for sums in self.world.gather(own_sums) for value in sums)
        mean = total / sum(sample.num_loss_tokens for sample in probe.trained)
        return min(mean, MAX_UPDATE_KL) if math.isfinite(mean) else MAX_UPDATE_KL

    def _logprobs(self, engine: LogprobEngine, batch: Batch) -> TokenValues:
        return self.recovery.ensure_finite(self.passes.logprobs(engine, batch), engine, batch)

    def _raise_on_all_ranks(self, errors: list[GrpoError]) -> None:
        error = self.world.first(errors[0] if errors else None)
        if error:
            raise error

    def _sum_over_ranks(self, sums: dict[str, Tensor]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for rank_sums in self.world.gather({key: value.item() for key, value in sums.items()}):
            totals.update(rank_sums)
        return totals


def _loss(batch: Batch, samples: list[Sample], logprobs: Tensor, entropy: Tensor, *teacher_kl: Tensor) -> Loss:
    if not samples:  # the filler's log-probs, which only keep this rank in step with the others
        return logprobs.sum() * 0, {}
    inputs = batch.loss_inputs(samples, logprobs, entropy, *teacher_kl)
    loss, sums = batch.objective.loss(inputs)
    sums |= {"entropy": entropy.detach().sum(), "tokens": torch.tensor(len(entropy))}
    if inputs.sampler_logprobs is not None:
        sums["sampler_gap"] = (logprobs.detach() - inputs.sampler_logprobs).abs().sum()
    return loss, sums
