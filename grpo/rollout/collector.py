"""Rows to scored groups. Each rank samples and scores its share, and then every rank knows all."""

from dataclasses import dataclass

from grpo.data.dataset import Example
from grpo.objective.advantages import is_flat
from grpo.rollout.rewards import Answer, Score, Scores
from grpo.sampling.protocol import Request, Rollout, SamplingOptions
from grpo.training.progress import TRAINING
from grpo.training.run import Run


@dataclass(frozen=True)
class Group:
    example: Example
    rollouts: list[Rollout]
    texts: list[str]
    scores: list[Scores]

    @property
    def rewards(self) -> list[Score]:
        return [scores.total for scores in self.scores]

    @property
    def is_flat(self) -> bool:
        return is_flat(self.rewards)


def sampling_options(run: Run, stream: int, step: int) -> SamplingOptions:
    config = run.config
    return SamplingOptions(
        num_generations=config.num_generations,
        max_tokens=config.max_completion_length,
        stop_ids=run.plan.prompts.stop_ids,
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        seed=(config.seed, stream),
        step=step,
        cache_tokens=int(config.sampler_cache_tokens),
        prefill_tokens=int(config.micro_batch_tokens),
        compiled=config.torch_compile,
    )


def roll_out(run: Run, examples: dict[int, Example], options: SamplingOptions) -> list[Group]:
    """`examples` are keyed by draw number, so the same prompt twice makes two groups."""
    prompts, world = run.plan.prompts, run.world
    mine = world.shard(list(examples.items()))
    with run.clock("sampling"), run.engine.gathered():
        requests = world.together(lambda: [Request(prompts.encode(own.row["prompt"]), draw) for draw, own in mine])
        rollouts = run.guard.sample(requests, [example.location for _, example in mine], options)

    @run.stop.interruptible()
    def score() -> list[tuple[list[Rollout], list[str], list[Scores]]]:
        answers = [
            [Answer(example, prompts.decode(rollout.completion_ids), rollout.completion_ids) for rollout in group]
            for (_, example), group in zip(mine, rollouts, strict=True)
        ]
        scores = iter(run.plan.rewards.score([answer for group in answers for answer in group], options.step))
        return [
            (group, [answer.text for answer in own], [next(scores) for _ in own])
            for group, own in zip(rollouts, answers, strict=True)
        ]

    with run.clock("rewards"):
        scored = world.merge(world.together(score))
    groups = [Group(example, *parts) for example, parts in zip(examples.values(), scored, strict=True)]
    broken = {name: group.example.location for group in groups for own in group.scores for name in own.not_finite}
    for name, location in broken.items():
        run.console.warn(f"The reward '{name}' gave NaN or infinity on {location}. Such scores count as unscored.")
    return groups


def draw_groups(run: Run) -> list[Group]:
    """The next step's groups. This moves the cursor."""
    config, data, progress = run.config, run.plan.data, run.progress

    def draw(count: int) -> list[Group]:
        positions, progress.cursor = progress.cursor.take(count, len(data.train_indices), (config.seed, TRAINING))
        examples = {number: data.example(position) for number, position in positions.items()}
        return roll_out(run, examples, sampling_options(run, TRAINING, progress.step + 1))

    groups = draw(config.prompts_per_step)
    for _ in range(config.dynamic_sampling_rounds):
        flat = [index for index, group in enumerate(groups) if group.is_flat]
        if not flat or progress.cursor.offset == 0:  # a step never reaches into the next epoch
            break
        for index, group in zip(flat, draw(len(flat)), strict=False):
            groups[index] = group
    return groups
