"""Apply an update, and when the engine refuses it, find the cause and cure that. docs/fp16.md lists the causes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from grpo.errors import Diagnosis, NumericalStop
from grpo.objective.loss import token_weights
from grpo.training.batches import Sample, assign_ranks
from grpo.training.passes import Attempt, Objective, forward_pass, gradient_pass
from grpo.training.run import Run

MAX_FAILED_STEPS = 3


@dataclass
class Update:
    """One step's samples, and what it took to train on them."""

    run: Run
    samples: list[Sample]
    objective: Objective
    loss_type: str = "dapo"
    skips_zero_advantage: bool = False  # without a KL term, such samples add nothing to the gradient
    attempts: list[Attempt] = field(default_factory=list)  # the applied ones
    scale: float = 1.0
    replays: int = 0
    set_aside: list[dict[str, Any]] = field(default_factory=list)
    failure: Diagnosis | None = None  # set when nothing was left to train on

    def __post_init__(self) -> None:
        assign_ranks(self.trained, self.run.world.size)

    @property
    def trained(self) -> list[Sample]:
        return [s for s in self.samples if not s.masked and (s.advantage or not self.skips_zero_advantage)]

    def add_reference_logprobs(self) -> None:
        run, reference = self.run, self.run.reference
        if reference is None:
            return
        compute = partial(forward_pass, run, reference, self.trained, self.objective.temperature)
        while True:
            logprobs = compute()
            finite = all(run.world.gather(all(bool(own.isfinite().all()) for own in logprobs.values())))
            # What cannot be cured here makes the loss NaN, and its group is set aside.
            if finite or not run.guard.upcast_blocks_of(run.guard.locate(reference.model, compute)):
                break
        for sample, own in logprobs.items():
            sample.reference_logprobs = own

    def apply(self) -> None:
        """Replay the same samples until the engine takes the update, or until none is left."""
        run, progress = self.run, self.run.progress
        scales = run.scale_rule.retry_scales(progress.loss_scale) if run.guard.is_fp16 else [1.0]
        rung = 0
        while self.failure is None:
            self._normalise()
            self.scale = scales[rung]
            attempt = gradient_pass(run, self.trained, self.objective, self.scale)
            if attempt.grad_norm is not None:
                return self._accept(attempt)
            self.replays += 1
            if attempt.sums["bad_logits"] and run.guard.upcast_blocks_of(self._locate(attempt, self.scale)):
                continue
            if _stage(attempt) == "gradient" and rung + 1 < len(scales):
                rung += 1
                continue
            self._set_aside_culprits(attempt, scales[-1])
            rung = 0  # the scale was not at fault

    def finish(self) -> None:
        progress = self.run.progress
        progress.failed_steps = progress.failed_steps + 1 if self.failure else 0
        if self.failure and progress.failed_steps >= MAX_FAILED_STEPS:
            raise NumericalStop(self.failure)

    def _normalise(self) -> None:
        lengths = [0 if sample.masked else len(sample.pair.completion) for sample in self.samples]
        weights = token_weights(lengths, self.loss_type, self.run.config.max_completion_length)
        for sample, weight in zip(self.samples, weights, strict=True):
            sample.weight = weight

    def _accept(self, attempt: Attempt) -> None:
        run = self.run
        if not self.attempts:  # the policy had not moved yet, so no separate pass is needed for the old log-probs
            for sample, logprobs in attempt.logprobs.items():
                sample.old_logprobs = logprobs
        self.attempts.append(attempt)
        if run.guard.is_fp16:
            run.progress.loss_scale = run.scale_rule.after(run.progress.loss_scale, self.scale)
            if self.scale < run.scale_rule.min_loss_scale:
                run.console.warn(
                    f"The update applied only at loss scale {self.scale:g}, below fp16.min_loss_scale. "
                    "Remove that key from the DeepSpeed config to spare such steps their replays.",
                    once="min_loss_scale",
                )

    def _locate(self, failed: Attempt, scale: float) -> list[str]:
        """The module in which the failed pass first stops being finite, on each rank where it does."""
        run = self.run
        if _stage(failed) == "gradient":
            rerun: Callable[[], Any] = partial(gradient_pass, run, self.trained, self.objective, scale, dry=True)
        else:
            rerun = partial(forward_pass, run, run.engine, self.trained, self.objective.temperature)
        return run.guard.locate(run.engine.model, rerun)

    def _set_aside_culprits(self, attempt: Attempt, scale: float) -> None:
        self.run.guard.check_weights()
        groups = sorted({sample.group for sample in self.trained})
        # If every part passes alone, only their sum overflows, and no group is to blame more than another.
        culprits = self._bisect(groups, attempt, scale) or dict.fromkeys(groups, attempt)
        for group, failed in culprits.items():
            own = [sample for sample in self.samples if sample.group == group]
            self.set_aside.append({
                "row": own[0].location,
                "reason": f"non-finite {_stage(failed)} at any loss scale",
                "prompt_ids": own[0].pair.prompt,
                "completions": [self.run.plan.prompts.decode(sample.pair.completion) for sample in own],
                "completion_ids": [sample.pair.completion for sample in own],
            })  # fmt: skip
            self.run.console.warn(
                f"{own[0].location} gives a non-finite {_stage(failed)}, and is set aside for this step."
            )
        if len(culprits) == len(groups):
            advice = (
                f"No group of {MAX_FAILED_STEPS} steps in a row could be applied, at any loss scale. Look at "
                "set_aside.jsonl, check the size of the rewards, and resume with a lower learning_rate or another "
                "precision."
            )
            origin = next(iter(self._locate(attempt, scale)), None)
            self.failure = Diagnosis(_stage(attempt), origin, advice, self.set_aside)
        self.samples = [sample for sample in self.samples if sample.group not in culprits]

    def _bisect(self, groups: list[int], failed: Attempt, scale: float) -> dict[int, Attempt]:
        """Which of these groups, known to fail together, fail alone."""
        if len(groups) <= 1:
            return dict.fromkeys(groups, failed)
        culprits: dict[int, Attempt] = {}
        for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
            samples = [sample for sample in self.trained if sample.group in half]
            attempt = gradient_pass(self.run, samples, self.objective, scale, dry=True)
            if attempt.grad_norm is None:
                culprits |= self._bisect(half, attempt, scale)
        return culprits


def _stage(attempt: Attempt) -> Literal["logits", "loss", "gradient"]:
    return "logits" if attempt.sums["bad_logits"] else "loss" if attempt.sums["bad_loss"] else "gradient"
