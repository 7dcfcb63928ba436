"""When the engine refuses an update, find the cause and remove it. docs/fp16.md lists the causes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from grpo.errors import Diagnosis, NumericalStop
from grpo.numerics.guard import ForwardGuard
from grpo.numerics.loss_scale import LossScaler
from grpo.training.batches import Batch, TokenValues, Update
from grpo.training.passes import ForwardPasses, LogprobEngine
from grpo.types import Ids, NumericsState

MAX_FAILED_STEPS = 3


@dataclass
class Incidents:
    """What went wrong in one step."""

    replays: int = 0
    set_aside: list[dict[str, Any]] = field(default_factory=list)
    failure: Diagnosis | None = None  # set when nothing was left to train on


@dataclass
class Recovery:
    """Recovers from non-finite values. All ranks take each decision together, from the same facts."""

    gradient_pass: Callable[..., Update]  # the learner's
    passes: ForwardPasses
    scaler: LossScaler
    guard: ForwardGuard
    decode: Callable[[Ids], str]
    failed_steps: int = 0  # in a row

    def ensure_finite(self, logprobs: TokenValues, engine: LogprobEngine, batch: Batch) -> TokenValues:
        """Upcast where a forward pass overflows. What stays non-finite gives a NaN loss, and its group is set aside."""
        compute = partial(self.passes.logprobs, engine, batch)
        while not self._is_finite_on_all_ranks(logprobs):
            if not self.guard.upcast_blocks_of(self.guard.locate(engine.model, compute)):
                break
            logprobs = compute()
        return logprobs

    def replay(self, batch: Batch, update: Update, incidents: Incidents) -> tuple[Batch, Update]:
        """Retry until the update applies, or no group is left. Return the remaining batch and the last try."""
        scales = self.scaler.retry_scales()
        scale_index = 0
        while not update.is_finite:
            incidents.replays += 1
            has_upcast = update.failed_stage == "logits" and self.guard.upcast_blocks_of(self._locate(batch, update))
            if update.failed_stage == "gradient" and scale_index + 1 < len(scales):
                scale_index += 1
            elif not has_upcast:
                batch = self._set_aside_culprits(batch, update, scales[-1], incidents)
                if not batch.trained:
                    break
                scale_index = 0  # the scale was not at fault
            update = self.gradient_pass(batch, scales[scale_index])
        return batch, update

    def finish_step(self, incidents: Incidents) -> NumericsState:
        """Return the numerics state after the step. Raise if too many consecutive steps have failed."""
        self.failed_steps = self.failed_steps + 1 if incidents.failure else 0
        if incidents.failure and self.failed_steps >= MAX_FAILED_STEPS:
            raise NumericalStop(incidents.failure)
        return NumericsState(self.scaler.state, self.guard.upcast_blocks, self.failed_steps)

    def _is_finite_on_all_ranks(self, logprobs: TokenValues) -> bool:
        return all(self.passes.world.gather(all(bool(values.isfinite().all()) for values in logprobs.values())))

    def _locate(self, batch: Batch, failed: Update) -> list[str]:
        """Rerun the failed pass, and return the first module with non-finite values on each rank that has one."""
        engine = self.passes.engine
        rerun: Callable[[], Any] = partial(self.passes.logprobs, engine, batch)
        if failed.failed_stage == "gradient":
            rerun = partial(self.gradient_pass, batch, failed.loss_scale, trial=batch.group_ranks)
        return self.guard.locate(engine.model, rerun)

    def _set_aside_culprits(self, batch: Batch, failed: Update, lowest_scale: float, incidents: Incidents) -> Batch:
        self.guard.check_weights()
        groups = sorted({sample.group for sample in batch.trained})
        # If every part passes alone, only their sum overflows, and no group is to blame more than another.
        culprits = self._bisect(batch, groups, failed, lowest_scale) or dict.fromkeys(groups, failed)
        for group, update in culprits.items():
            samples = [sample for sample in batch.samples if sample.group == group]
            location = samples[0].location
            stage = update.failed_stage
            incidents.set_aside.append(
                {
                    "row": location,
                    "reason": f"non-finite {stage} at any loss scale",
                    "prompt_ids": samples[0].prompt_ids,
                    "completions": [self.decode(sample.completion_ids) for sample in samples],
                    "completion_ids": [sample.completion_ids for sample in samples],
                }
            )
            self.guard.console.warn(f"{location} gives a non-finite {stage}, and is set aside for this step.")
        if len(culprits) == len(groups):
            advice = (
                f"No group of {MAX_FAILED_STEPS} steps in a row could be applied, at any loss scale. Look at "
                "set_aside.jsonl, check the size of the rewards, and resume with a lower learning_rate or another "
                "precision."
            )
            module = next(iter(self._locate(batch, failed)), None)
            incidents.failure = Diagnosis(failed.failed_stage, module, advice, incidents.set_aside)
        return batch.without(culprits)

    def _bisect(self, batch: Batch, groups: list[int], failed: Update, scale: float) -> dict[int, Update]:
        """Return the groups that fail alone, out of `groups`, which are known to fail together."""
        if len(groups) <= 1:
            return dict.fromkeys(groups, failed)
        culprits: dict[int, Update] = {}
        middle = len(groups) // 2
        for half in (groups[:middle], groups[middle:]):
            update = self.gradient_pass(batch, scale, trial=half)
            if not update.is_finite:
                culprits |= self._bisect(batch, half, update, scale)
        return culprits
