"""Turn examples into rollouts, for training, evaluation and generation alike."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.messages import normalised, text_of
from grpo.data.responses import ResponseParser
from grpo.data.turns import Turns
from grpo.errors import Diagnosis, EpisodeError, NumericalStop
from grpo.numerics.guard import ForwardGuard
from grpo.rollout.environments import Environment
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.plays import FreeRunning, Play, in_lockstep
from grpo.rollout.workers import Workers
from grpo.runtime.phases import PhaseTimer
from grpo.runtime.world import World
from grpo.sampling.protocol import ConcurrentSampler, NonFiniteLogits, Sampler, SamplerOverflow, WeightsLost
from grpo.types import Completion, Example, Group, Messages, Request, Rollout, SamplingParams, StopStrings, rollouts_of

Interruptible = Callable[[], AbstractContextManager[None]]
ScoreGroups = Callable[[list[Group]], list[Group]]
T = TypeVar("T")


@dataclass(frozen=True)
class RolloutSpec:
    """How each prompt's group is sampled."""

    num_generations: int
    max_tokens: int
    seed: tuple[int, ...]
    params: SamplingParams

    @classmethod
    def of(cls, config: Config, prompts: PromptBuilder, seed: tuple[int, ...], count: int, temperature: float) -> Self:
        """Return a spec for `count` completions of each prompt at this temperature, and otherwise as `config` says."""
        stops = StopStrings(tuple(config.stop_strings), prompts.tokenizer.decode) if config.stop_strings else None
        stop_ids = tuple(dict.fromkeys([*prompts.stop_ids, *config.stop_token_ids]))
        params = SamplingParams(
            stop_ids, temperature, config.top_k, config.top_p, stop_strings=stops, min_p=config.min_p or 0.0
        )
        return cls(count, config.max_completion_length, seed, params)


def in_parts(examples: dict[int, Example], size: int) -> Iterator[dict[int, Example]]:
    numbered = list(examples.items())
    return (dict(numbered[start : start + size]) for start in range(0, len(numbered), size))


def refuse_only_lost_rollouts(groups: list[Group]) -> None:
    if all(rollout.why_lost for rollout in rollouts_of(groups)):
        first = groups[0]
        raise EpisodeError(
            f"The agent failed in all {len(rollouts_of(groups))} rollouts. The first was on {first.example.location}:\n"
            f"{first.rollouts[0].why_lost}"
        )


def written_group(example: Example, written: str | Messages, prompts: PromptBuilder, size: int = 1) -> Group:
    """Build a group from given text instead of sampling it: a demonstration, or a finished translation."""
    token_ids, loss_mask = Turns(prompts).demonstration(example.row | {"demonstration": written})
    messages = [{"role": "assistant", "content": written}] if isinstance(written, str) else normalised(written)
    messages = [message | {"content": text_of(message)} for message in messages]
    return Group(example, [Rollout((), token_ids, loss_mask, (), messages, "stop", 0)] * size)


@dataclass
class EpisodeRunner:
    """Samples episodes of one turn, or with `multi_turn` of several. It never samples from non-finite logits."""

    sampler: Sampler
    prompts: PromptBuilder
    guard: ForwardGuard
    world: World
    multi_turn: MultiTurn | None = None
    interruptible: Interruptible = nullcontext
    # Builds the replacement sampler after an overflow. If None, `SamplerOverflow` and `WeightsLost` propagate.
    fallback: Callable[[SamplerOverflow], Sampler] | None = None
    is_split: bool = False  # under tensor parallelism, every rank decodes every example

    def collect(
        self,
        examples: dict[int, Example],
        spec: RolloutSpec,
        score: ScoreGroups,
        timer: PhaseTimer,
        policy_version: int,
    ) -> list[Group]:
        """Sample and score this rank's shard of the examples, and return all ranks' groups.

        `examples` are keyed by draw number, so the same prompt twice makes two groups. `score` is called before any
        environment is reset.
        """
        numbered = list(examples.items())
        with timer.phase("sampling"):
            own = numbered if self.is_split else self.world.shard(numbered)
            unscored = self.run(own, spec, policy_version)
        return self.score_shards(unscored, examples.values(), score, timer)

    def score_shards(
        self, unscored: list[Group], examples: Iterable[Example], score: ScoreGroups, timer: PhaseTimer
    ) -> list[Group]:
        """Score this rank's shard of the groups of `examples`, and return all ranks' groups."""

        # Only rollouts are all-gathered. Every rank has the rows, which may hold objects that cannot be pickled.
        def scored() -> list[list[Rollout]]:
            with self.interruptible():
                return [[self._for_all_ranks(each) for each in group.rollouts] for group in score(unscored)]

        with timer.phase("rewards"):
            if self.is_split:
                rollouts = self.world.on_rank0(scored)
            else:
                shard = self.world.together(scored)
                rollouts = self.world.merge(shard)
        return list(map(Group, examples, rollouts))

    def _for_all_ranks(self, rollout: Rollout) -> Rollout:
        """Drop what stays on this rank: the user's environment, and the images' files."""
        images = tuple(replace(image, file=None, rank=self.world.rank) for image in rollout.images)
        return replace(rollout, environment=None, images=images)

    def run(self, examples: list[tuple[int, Example]], spec: RolloutSpec, policy_version: int) -> list[Group]:
        """Sample an unscored group for each (draw number, example). All ranks call this, each with its own examples."""
        requests = self.world.together(lambda: self.requests(examples, spec))
        size = spec.num_generations
        repeated = [example for _, example in examples for _ in range(size)]
        try:
            with self.sampler.sync_weights(policy_version):
                rollouts = self.guarded(partial(self._play, repeated, requests, spec.params), repeated)
        except (SamplerOverflow, WeightsLost) as error:
            if self.fallback is None:
                raise
            if isinstance(error, SamplerOverflow):
                self.sampler = self.fallback(error)
            return self.run(examples, spec, policy_version)
        return [Group(example, rollouts[i * size : (i + 1) * size]) for i, (_, example) in enumerate(examples)]

    def requests(self, examples: list[tuple[int, Example]], spec: RolloutSpec) -> list[Request]:
        requests = []
        for draw, example in examples:
            prompt_ids = self.prompts.encode_row(example.row)
            images = self.prompts.place_images(prompt_ids, images_of(example.row))
            for index in range(spec.num_generations):
                rng_key = (*spec.seed, draw, index)
                requests.append(Request(prompt_ids, spec.max_tokens, rng_key, draw=draw, images=images))
        return requests

    def group_of(self, draw: int, example: Example, completions: list[Completion], spec: RolloutSpec) -> Group:
        """Return the unscored group that these completions of one turn make."""
        requests = self.requests([(draw, example)], spec)
        return Group(example, list(map(partial(self._rollout, example), requests, completions)))

    def plays(self, examples: list[Example], requests: list[Request]) -> tuple[list[Play[Rollout]], list[Environment]]:
        """Return each request's episode as a `Play`, and the environments that the episodes use."""
        if not self.multi_turn:
            return list(map(self._one_turn, examples, requests)), []
        environments = self.multi_turn.environments.take(examples)
        return list(map(self.multi_turn.play, environments, examples, requests)), environments

    @cached_property
    def workers(self) -> Workers:
        return self.multi_turn.environments.workers if self.multi_turn else Workers(0, 0)

    @property
    def at_once(self) -> int | None:
        """The most episodes that are under way at once, if there is a limit. Each running agent holds threads."""
        return self.workers.count if self.multi_turn and self.multi_turn.environments.agent else None

    @cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(self.prompts)

    def _rollout(self, example: Example, request: Request, completion: Completion) -> Rollout:
        if isinstance(example.row["prompt"], str):  # rewards then get plain text, so any reasoning stays in it
            message = {"role": "assistant", "content": self.prompts.decode(completion.token_ids)}
        else:
            message = self._parser.without_calls(completion.token_ids, request.prompt_ids)
        return Rollout(
            prompt_ids=request.prompt_ids,
            completion_ids=completion.token_ids,
            loss_mask=(True,) * len(completion.token_ids),
            sampler_logprobs=completion.logprobs,
            messages=[message],
            finish_reason=completion.finish_reason,
            policy_version=completion.policy_version,
            images=request.images,
        )

    def _one_turn(self, example: Example, request: Request) -> Play[Rollout]:
        completion = yield request
        return self._rollout(example, request, completion)

    def _play(self, examples: list[Example], requests: list[Request], params: SamplingParams) -> list[Rollout]:
        sampler = self.sampler
        plays, _ = self.plays(examples, requests)
        if isinstance(sampler, ConcurrentSampler):
            return self._play_freely(sampler, plays, params)
        generate = sampler.multi_turn(params) if self.multi_turn else lambda turn: sampler.generate(turn, params)
        return in_lockstep(plays, self.workers, generate, self.at_once)

    def _play_freely(
        self, sampler: ConcurrentSampler, plays: list[Play[Rollout]], params: SamplingParams
    ) -> list[Rollout]:
        ended: dict[int, list[Rollout]] = {}
        with closing(FreeRunning(sampler, params, self.workers, self.at_once)) as running:
            for index, play in enumerate(plays):
                running.add(index, 1, partial(list, [play]))
            while len(ended) < len(plays):
                ended |= running.advance()
        sampler.verify()
        return [ended[index][0] for index in range(len(plays))]

    def guarded(self, sample: Callable[[], list[T]], examples: list[Example]) -> list[T]:
        """Call `sample`. If any rank's logits are not finite, all ranks upcast the block at fault and call it again.

        `examples` has the row of each request, for the diagnosis.
        """

        def attempt() -> tuple[list[T], dict[str, Any] | None]:
            try:
                with self.interruptible():
                    return sample(), None
            except NonFiniteLogits as error:
                return [], {"row": examples[error.request_index].location, "prompt_ids": error.prompt_ids}

        while True:
            results, failure = self.world.together(attempt)
            failures = [each for each in self.world.gather(failure) if each]
            if not failures:
                return results
            with self.guard.watching(self.guard.policy) as modules:
                rerun = self.world.together(attempt if failure else lambda: None)
            if rerun:
                results, failure = rerun
            if not any(self.world.gather(failure)):  # watched blocks run uncompiled, so the samples may differ
                return results
            if not self.guard.upcast_blocks_of(modules):
                advice = "The weights are finite and fp32 does not help. Remove these rows, or check the model."
                raise NumericalStop(Diagnosis("logits", next(iter(modules), None), advice, failures))
