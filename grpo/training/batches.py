"""A step's samples, their weights in the loss, and their division into mini-batches and micro-batches."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from grpo.config.recipe import RunConfig
from grpo.config.sections import LossConfig
from grpo.data.images import images_of_rollout
from grpo.model.divergence import Logits, beside_teacher
from grpo.model.language_model import ReadLogits
from grpo.objective.loss import Loss, LossInputs, distillation_loss, policy_loss, supervised_loss, token_weights
from grpo.objective.terms import Normalizer, PolicyTerm
from grpo.runtime.world import World
from grpo.types import Example, Group, Images, Rollout, Sample

TokenValues = dict[Sample, Tensor]  # one value for each token in the loss. A rank holds only its own samples


class TeacherLogits(NamedTuple):
    hidden: TokenValues  # the teacher's last hidden state before each token
    filler: Logits  # its output layer, with one state of zeros


@dataclass(frozen=True)
class Objective:
    """What a learner minimises. The defaults are the warm start's."""

    loss: Callable[[LossInputs], Loss] = supervised_loss
    normalizer: Normalizer = "token"
    max_completion_length: int = 1
    temperature: float = 1.0
    num_iterations: int = 1
    num_mini_batches: int = 1
    skips_zero_advantage: bool = False
    top_entropy_quantile: float = 1.0
    router_aux_loss_coef: float = 0.0
    trains_entropy: bool = False


def grpo_objective(
    config: RunConfig, term: PolicyTerm, *, corrects_sampler: bool = False, has_rewards: bool = True
) -> Objective:
    has_other_terms = config.beta or config.entropy_coef or not term.skips_zero_advantage
    needs_every_token = config.top_entropy_quantile < 1 or config.router_aux_loss_coef or config.teacher_model
    loss = partial(policy_loss, term=term, config=config, corrects_sampler=corrects_sampler)
    return Objective(
        loss=loss if has_rewards or has_other_terms else partial(distillation_loss, config=config),
        normalizer=term.normalizer,
        max_completion_length=config.max_completion_length,
        temperature=config.temperature,
        num_iterations=config.num_iterations,
        num_mini_batches=config.num_mini_batches,
        skips_zero_advantage=not (has_other_terms or needs_every_token),
        top_entropy_quantile=config.top_entropy_quantile,
        router_aux_loss_coef=config.router_aux_loss_coef,
        trains_entropy=config.entropy_coef != 0 or config.has_own_loss,
    )


def to_samples(groups: list[Group], config: LossConfig) -> list[Sample]:
    """Return a sample for each branch of each rollout. All its branches have the rollout's advantage."""
    samples: list[Sample] = []
    numbered = [(index, group.example, rollout) for index, group in enumerate(groups) for rollout in group.rollouts]
    for number, (index, example, rollout) in enumerate(numbered):
        if rollout.why_lost:
            continue
        is_masked = config.mask_truncated_completions and rollout.finish_reason == "length"
        whole = Sample(
            prompt_ids=rollout.prompt_ids,
            completion_ids=rollout.completion_ids,
            loss_mask=(False,) * len(rollout.loss_mask) if is_masked else rollout.loss_mask,
            sampler_logprobs=rollout.sampler_logprobs,
            advantage=rollout.advantage,
            group=index,
            location=example.location,
            images=_with_files(rollout, example),
            rollout=number,
        )
        samples += _branches(whole, rollout) if rollout.forks else [whole]
    return samples


def _branches(whole: Sample, rollout: Rollout) -> Iterator[Sample]:
    """Cut a rollout at its forks. A branch keeps the first one's prompt if it can, so that they land in one pack."""
    contexts = [whole.prompt_ids, *(fork.context_ids for fork in rollout.forks)]
    bounds = [0, *(fork.start for fork in rollout.forks), len(whole.completion_ids)]
    for context_ids, (start, end) in zip(contexts, pairwise(bounds), strict=True):
        token_ids = context_ids + whole.completion_ids[start:end]
        has_prompt = context_ids[: len(whole.prompt_ids)] == whole.prompt_ids
        prompt_length = len(whole.prompt_ids) if has_prompt else len(context_ids) + 1  # with the fork's masked token
        length = len(token_ids) - prompt_length
        yield replace(
            whole,
            prompt_ids=token_ids[:prompt_length],
            completion_ids=token_ids[prompt_length:],
            loss_mask=((False,) * len(context_ids) + whole.loss_mask[start:end])[-length:],
            sampler_logprobs=((0.0,) * len(context_ids) + rollout.sampler_logprobs[start:end])[-length:],
        )


def _with_files(rollout: Rollout, example: Example) -> Images:
    files = images_of_rollout(rollout, example)
    return tuple(replace(image, file=file) for image, file in zip(rollout.images, files, strict=True))


def mini_batches(samples: list[Sample], objective: Objective) -> list["Batch"]:
    """Split a step's samples by whole groups, in order and evenly. An epoch's last step may have fewer parts."""
    groups = {group: index for index, group in enumerate(dict.fromkeys(sample.group for sample in samples))}
    parts: list[list[Sample]] = [[] for _ in range(min(objective.num_mini_batches, len(groups)))]
    for sample in samples:
        parts[groups[sample.group] * len(parts) // len(groups)].append(sample)
    return [Batch(part, objective) for part in parts]


@dataclass(frozen=True)
class Batch:
    """An update's samples. Every rank holds them all and computes the same division, without communication."""

    samples: list[Sample]
    objective: Objective
    group_ranks: dict[int, int] = field(default_factory=dict)
    reference_logprobs: TokenValues | None = None  # None without a KL term
    teacher: TeacherLogits | None = None
    old_logprobs: TokenValues | None = None  # None while the policy has not moved
    high_entropy: TokenValues | None = None  # masks of the tokens that top_entropy_quantile keeps; None keeps all
    high_entropy_tokens: int | None = None  # on all ranks
    expert_shares: Tensor | None = None  # under an auxiliary loss, the share of the tokens that chose each expert
    routed_tokens: int = 0  # on all ranks, counted once for each router

    @cached_property
    def trained(self) -> list[Sample]:
        """The samples that add to the gradient. The others still count in the normaliser."""
        samples = [sample for sample in self.samples if any(sample.loss_mask)]
        if self.objective.skips_zero_advantage:
            return [sample for sample in samples if sample.advantage]
        return samples

    @cached_property
    def weights(self) -> dict[Sample, float]:
        """The weight of each of a sample's tokens in the loss. The branches of a rollout count as one completion."""
        completions = {sample: sample if sample.rollout is None else sample.rollout for sample in self.samples}
        lengths = Counter[Sample | int]()
        for sample, completion in completions.items():
            lengths[completion] += sample.num_loss_tokens
        objective = self.objective
        weights = token_weights(list(lengths.values()), objective.normalizer, objective.max_completion_length)
        by_completion = dict(zip(lengths, weights, strict=True))
        return {sample: by_completion[completion] for sample, completion in completions.items()}

    def assigned_to_ranks(self, num_ranks: int) -> "Batch":
        """Assign groups, largest first, to the rank with the fewest tokens. They stay whole, so a prompt runs once.

        A group with images stays on the rank that scored it. That rank has the tower's results, if it also sampled it.
        """
        tokens = Counter({sample.group: len(sample.prompt_ids) for sample in self.trained})
        for sample in self.trained:
            tokens[sample.group] += len(sample.completion_ids)
        images = [(sample.group, image.rank) for sample in self.trained for image in sample.images]
        group_ranks = {group: rank for group, rank in images if rank is not None}
        loads = [0] * num_ranks
        placed_first = sorted(tokens.most_common(), key=lambda entry: entry[0] not in group_ranks)
        for group, count in placed_first:
            rank = group_ranks.setdefault(group, loads.index(min(loads)))
            loads[rank] += count
        return replace(self, group_ranks=group_ranks)

    def without(self, groups: Collection[int]) -> "Batch":
        return replace(self, samples=[sample for sample in self.samples if sample.group not in groups])

    def first_varied_groups(self, count: int) -> "Batch":
        """Return the batch of only the first `count` groups that teach something. Each stays on its rank."""
        teaching = [sample.group for sample in self.trained if sample.advantage or self.teacher]
        varied = list(dict.fromkeys(teaching))[:count]
        return replace(self, samples=[sample for sample in self.samples if sample.group in varied])

    def micro_batches(
        self, groups: Collection[int], split: Callable[[list[Sample]], list[list[Sample]]], world: World
    ) -> list[list[Sample]]:
        """Return this rank's micro-batches of these groups. ZeRO needs as many on every rank, so some may be empty."""
        shards: list[list[Sample]] = [[] for _ in range(world.size)]
        for sample in self.trained:
            if sample.group in groups:
                shards[self.group_ranks[sample.group]].append(sample)
        splits = [split(shard) for shard in shards]
        micro_batches = splits[world.rank]
        count = max(1, *map(len, splits))
        return micro_batches + [[] for _ in range(count - len(micro_batches))]

    def readers(self, samples: list[Sample]) -> list[ReadLogits]:
        """Return the engine's further argument, if there is a teacher: it adds the KL to a micro-batch's results."""
        if self.teacher is None:
            return []
        hidden, logits = self.teacher
        if samples:
            logits = logits._replace(hidden=torch.cat([hidden[sample] for sample in samples]))
        return [partial(beside_teacher, logits, trains_entropy=self.objective.trains_entropy)]

    def loss_inputs(
        self, samples: list[Sample], logprobs: Tensor, entropy: Tensor, teacher_kl: Tensor | None = None
    ) -> LossInputs:
        def joined(values: TokenValues | None) -> Tensor | None:
            return None if values is None else torch.cat([values[sample] for sample in samples])

        if teacher_kl is not None:
            is_taught = [sample.is_taught for sample in samples for _ in range(sample.num_loss_tokens)]
            teacher_kl = teacher_kl * teacher_kl.new_tensor(is_taught)
        return LossInputs(
            logprobs=logprobs,
            old_logprobs=joined(self.old_logprobs),
            reference_logprobs=joined(self.reference_logprobs),
            lengths=torch.tensor([sample.num_loss_tokens for sample in samples], device=logprobs.device),
            advantages=logprobs.new_tensor([sample.advantage for sample in samples]),
            weights=logprobs.new_tensor([self.weights[sample] for sample in samples]),
            sampler_logprobs=_sampler_logprobs(samples, logprobs.device),
            entropy=entropy,
            teacher_kl=teacher_kl,
            high_entropy=joined(self.high_entropy),
            kept_tokens=self.high_entropy_tokens or sum(sample.num_loss_tokens for sample in self.samples),
        )


@dataclass(frozen=True)
class Update:
    """The outcome of a gradient pass. All but `logprobs` is the same on every rank."""

    loss_scale: float
    grad_norm: float | None  # None if the engine refused the gradient
    sums: Counter[str]  # over tokens; also counts the micro-batches with `bad_logits` or a `bad_loss`
    logprobs: TokenValues  # from before the weights changed

    @property
    def is_finite(self) -> bool:
        return self.grad_norm is not None

    @property
    def failed_stage(self) -> Literal["logits", "loss", "gradient"]:
        if self.sums["bad_logits"]:
            return "logits"
        return "loss" if self.sums["bad_loss"] else "gradient"


def by_sample(samples: list[Sample], values: Tensor) -> TokenValues:
    """Split a micro-batch's values, one for each token in the loss, by sample."""
    if not samples:
        return {}
    return dict(zip(samples, values.split([sample.num_loss_tokens for sample in samples]), strict=True))


def _sampler_logprobs(samples: list[Sample], device: torch.device) -> Tensor | None:
    logprobs: list[float] = []
    for sample in samples:
        if sample.sampler_logprobs is None:
            return None
        logprobs += compress(sample.sampler_logprobs, sample.loss_mask)
    return torch.tensor(logprobs, dtype=torch.float32, device=device)
