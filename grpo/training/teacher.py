"""A frozen teacher, which reads what the student has sampled. The loss pulls each token towards its prediction."""

import math
from dataclasses import dataclass, replace

import torch

from grpo.data.chat import PromptBuilder
from grpo.data.teacher_prompts import teacher_prompt_of
from grpo.errors import InputError, StreamError
from grpo.model.adapters.saved_weights import ROWS
from grpo.model.divergence import kept_for_later
from grpo.model.language_model import is_finite
from grpo.model.matmul import bf16_matmul_in_fp32
from grpo.numerics.guard import ForwardGuard
from grpo.training.batches import Batch, TeacherLogits, TokenValues, by_sample
from grpo.training.passes import ForwardPasses, LogprobEngine
from grpo.types import Example, Group, Rollout, Sample


@dataclass
class Teacher:
    engine: LogprobEngine
    guard: ForwardGuard  # a teacher that is not the starting model has blocks of its own to upcast
    prompts: PromptBuilder
    is_starting_model: bool = False  # it then knows more only where it has a prompt of its own

    def with_own_prompts(self, samples: list[Sample], groups: list[Group]) -> list[Sample]:
        """Give each of the groups' samples the form in which the teacher reads it."""
        rollouts = [(group.example, rollout) for group in groups for rollout in group.rollouts]
        prompted = []
        for sample in samples:
            try:
                as_read = self._as_read(sample, *rollouts[sample.rollout or 0])
            except InputError as error:  # the plan has checked all rows but a stream's
                raise StreamError(str(error)) from None
            is_taught = not self.is_starting_model or as_read.prompt_ids != sample.prompt_ids
            prompted.append(replace(sample, for_teacher=as_read, is_taught=is_taught))
        return prompted

    def read(self, batch: Batch, passes: ForwardPasses) -> TeacherLogits:
        """Return the teacher's logits of this rank's tokens. A block that overflows fp16 is upcast."""
        logits = self._read(batch, passes)
        while not all(passes.world.gather(all(map(is_finite, logits.hidden.values())))):
            overflowing = self.guard.locate(self.engine.model, lambda: self._read(batch, passes))
            if not self.guard.upcast_blocks_of(overflowing):
                break  # the loss is then not finite, and the group is set aside
            logits = self._read(batch, passes)
        return logits

    def mean_kl(self, batches: list[Batch], passes: ForwardPasses) -> float | None:
        """Return the policy's mean KL from the teacher, or None if the batches have no token or no finite KL."""
        own_sums = []
        for batch in batches:
            assigned = batch.assigned_to_ranks(passes.world.size)
            values = passes.teacher_kl(replace(assigned, teacher=self.read(assigned, passes)))
            own_sums += [kl.double().sum().item() for sample, kl in values.items() if sample.is_taught]
        sums = [value for shard in passes.world.gather(own_sums) for value in shard]
        tokens = sum(sample.num_loss_tokens for batch in batches for sample in batch.trained if sample.is_taught)
        return math.fsum(sums) / tokens if tokens and all(map(math.isfinite, sums)) else None

    @torch.no_grad()
    def _read(self, batch: Batch, passes: ForwardPasses) -> TeacherLogits:
        students = {sample.for_teacher or sample: sample for sample in batch.trained}
        hidden: TokenValues = {}
        for samples in passes.micro_batches(replace(batch, samples=list(students)), engine=self.engine):
            passes.check_stop()
            with bf16_matmul_in_fp32(self.engine.model):
                logits = passes.forward(self.engine, samples, batch, kept_for_later)
            hidden |= {students[sample]: states for sample, states in by_sample(samples, logits.hidden).items()}
        if hasattr(self.engine.model.head, ROWS):  # the policy's trained rows are written into this very weight
            logits = logits._replace(weight=logits.weight.clone())
        return TeacherLogits(hidden, logits._replace(hidden=torch.zeros_like(logits.hidden[:1])))

    def _as_read(self, sample: Sample, example: Example, rollout: Rollout) -> Sample:
        # A student's larger output layer may be padded with rows that are no tokens, and that the teacher lacks.
        vocabulary = self.engine.model.config.vocab_size

        def known(token_ids: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(token if token < vocabulary else 0 for token in token_ids)

        sample = replace(sample, prompt_ids=known(sample.prompt_ids), completion_ids=known(sample.completion_ids))
        shown = example.with_prompt(rollout.prompt).row | rollout.prompt_arguments
        own = teacher_prompt_of(example, shown, self.prompts) if sample.prompt_ids == rollout.prompt_ids else None
        if own is None:  # a branch with another prompt, such as a sub-agent's, is read as it is
            return sample
        prompt_ids, images = own
        shift = len(prompt_ids) - len(sample.prompt_ids)
        later = [image for image in sample.images if image.positions[0] >= len(sample.prompt_ids)]
        moved = [replace(image, positions=tuple(place + shift for place in image.positions)) for image in later]
        return replace(sample, prompt_ids=prompt_ids, images=(*images, *moved))
