"""Turn rows into scored groups. Each rank samples and scores its shard, and the groups are then all-gathered."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from grpo.config.recipe import RunConfig
from grpo.console import Console
from grpo.data.dataset import Data
from grpo.errors import RewardError
from grpo.objective.advantages import advantages, advantages_by_function, advantages_by_task, is_flat
from grpo.rollout.ahead import SamplingAhead
from grpo.rollout.episodes import EpisodeRunner, RolloutSpec, in_parts, refuse_only_lost_rollouts
from grpo.rollout.partial import PartialRollouts
from grpo.rollout.rewards import Scorer
from grpo.runtime.phases import PhaseTimer
from grpo.sampling.choose import backend_for
from grpo.sampling.protocol import ConcurrentSampler, PausingSampler, SamplerOverflow
from grpo.types import TRAINING_STREAM, Cursor, Example, Group, GroupBatch, StoredBatch, TrainState, rollouts_of

DEAD_STEPS_TO_STOP = 3

T = TypeVar("T")


class Collector:
    """Makes each step's batch of scored groups. All ranks call each method together, and get the same groups.

    With `max_staleness`, groups come from a backlog. A server samples it while the learner trains, and the built-in
    sampler between the updates.
    """

    def __init__(
        self,
        data: Data,
        episodes: EpisodeRunner,
        scorer: Scorer,
        config: RunConfig,
        console: Console,
        total_steps: int,
        stored_batch: StoredBatch | None = None,
    ) -> None:
        self.data = data
        self.episodes = episodes
        self.scorer = scorer
        self.config = config
        self.world = episodes.world
        self.console = console
        seed = (config.seed, TRAINING_STREAM)
        self.spec = RolloutSpec.of(config, episodes.prompts, seed, config.num_generations, config.temperature)
        self._stored_batch = stored_batch
        self._dead_steps = Counter[str]()  # by reward: consecutive steps in which it failed on every rollout
        self._ahead: SamplingAhead | None = None
        self._partial: PartialRollouts | None = None
        sampler = episodes.sampler
        take_one = partial(self._take, count=1)
        if config.steps_ahead and isinstance(sampler, ConcurrentSampler):
            self._ahead = SamplingAhead(sampler, episodes, scorer, self.spec, take_one, config, total_steps)
        elif isinstance(sampler, PausingSampler) and backend_for(config).pauses:
            self._partial = PartialRollouts(sampler, episodes, self.spec, take_one, config, total_steps)

    def next_batch(self, state: TrainState) -> GroupBatch:
        """Return the groups of the step after `state`, with their advantages."""
        began = time.perf_counter()
        timer = PhaseTimer()
        if self._stored_batch:
            groups, cursor = self._take_stored(self._stored_batch, state.cursor)
            timer.seconds = self._stored_batch.seconds
            self._stored_batch = None
        else:
            groups, cursor = self._collect_step(state, timer)
        metrics: dict[str, float] = {}
        if self._ahead or self._partial:
            versions = [rollout.policy_version for rollout in rollouts_of(groups) if not rollout.why_lost]
            metrics["max_policy_lag"] = state.step - min(versions)
        return GroupBatch(
            groups=self._with_advantages(groups),
            cursor=cursor,
            epoch=self.data.epochs_at(cursor),
            flat_share=sum(is_flat(group.rewards) for group in groups) / len(groups),
            replaced_groups=cursor.draws - state.cursor.draws - len(groups),
            seconds=timer.seconds,
            metrics=metrics | (self._ahead.metrics(waiting_since=began) if self._ahead else {}),
            backlog=self._partial.begun_groups() if self._partial else {},
        )

    def sample_ahead_during(self, learn: Callable[[], T], step: int) -> T:
        """Call `learn`, which trains `step`. Meanwhile the backlog, if there is one, goes on being sampled."""
        return self._ahead.run_beside(learn, step + 1) if self._ahead else learn()

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()

    def collect_held_out(self, examples: dict[int, Example], spec: RolloutSpec, step: int) -> list[Group]:
        size = len(examples)
        if self.config.environment_factory is not None:  # make no more environments than a step needs
            size = max(1, self.config.prompts_per_step * self.config.num_generations // spec.num_generations)
        parts = in_parts(examples, size)
        return [group for part in parts for group in self._collect(part, spec, PhaseTimer(), step, step)]

    def _collect_step(self, state: TrainState, timer: PhaseTimer) -> tuple[list[Group], Cursor]:
        if self._partial:
            self._partial.go_on_from(state.cursor, state.backlog)
        groups, cursor = self._next_groups(state.cursor, self.config.prompts_per_step, timer, state.step)
        for _ in range(self.config.dynamic_sampling_rounds):  # DAPO's dynamic sampling replaces flat groups
            flat = [index for index, group in enumerate(groups) if is_flat(group.rewards)]
            if not flat or cursor.is_between_epochs:  # a step never reaches into the next epoch
                break
            replacements, cursor = self._next_groups(cursor, len(flat), timer, state.step)
            for index, replacement in zip(flat, replacements, strict=False):
                groups[index] = replacement
        refuse_only_lost_rollouts(groups)
        self._stop_if_a_reward_stays_dead(groups)
        self._stop_if_nothing_scores_the_agent(groups)
        return groups, cursor

    def _next_groups(
        self, cursor: Cursor, count: int, timer: PhaseTimer, policy_version: int
    ) -> tuple[list[Group], Cursor]:
        """Return the scored groups of the next `count` draws, and the cursor after them."""
        if self._partial:
            with timer.phase("sampling"):
                entries, cursor = self._partial.next_entries(count, policy_version)
                unscored = self.world.together(partial(self._partial.take_own_groups, entries))
            score = partial(self.scorer.score, step=policy_version + 1)
            groups = self.episodes.score_shards(unscored, [entry.example for entry in entries], score, timer)
            self._warn_of_non_finite_rewards(groups)
            return groups, cursor
        if self._ahead:
            try:
                with timer.phase("sampling"):
                    groups, cursor = self._ahead.next_groups(cursor, count, policy_version)
                self._warn_of_non_finite_rewards(groups)
                return groups, cursor
            except SamplerOverflow:  # the built-in sampler takes over, and it cannot run beside the learner
                self._ahead.close()
                self._ahead = None
        examples, cursor = self._take(cursor, count)
        return self._collect(examples, self.spec, timer, policy_version, policy_version + 1), cursor

    def _take_stored(self, batch: StoredBatch, cursor: Cursor) -> tuple[list[Group], Cursor]:
        """A checkpoint holds no rows, so find those of its rollouts again by their draw numbers."""
        examples, _ = self._take(cursor, batch.cursor.draws - cursor.draws)
        return [Group(examples[draw], rollouts) for draw, rollouts in batch.rollouts.items()], batch.cursor

    def _take(self, cursor: Cursor, count: int) -> tuple[dict[int, Example], Cursor]:
        taken = self.data.take(cursor, count, self.spec.seed, self.world)
        is_stream = not self.data.source.size
        if is_stream:
            for reason in self.data.table.maker.left_out:
                self.console.warn(f"The stream has rows that are not used: those {reason}.", once=f"left out {reason}")
        return taken

    def _collect(
        self, examples: dict[int, Example], spec: RolloutSpec, timer: PhaseTimer, policy_version: int, step: int
    ) -> list[Group]:
        groups = self.episodes.collect(examples, spec, partial(self.scorer.score, step=step), timer, policy_version)
        self._warn_of_non_finite_rewards(groups)
        return groups

    def _stop_if_a_reward_stays_dead(self, groups: list[Group]) -> None:
        rollouts = [rollout for rollout in rollouts_of(groups) if not rollout.why_lost]
        dead = [name for name in rollouts[0].failures if all(name in rollout.failures for rollout in rollouts)]
        self._dead_steps = Counter({name: self._dead_steps[name] + 1 for name in dead})
        for name in dead:
            if self._dead_steps[name] >= DEAD_STEPS_TO_STOP:
                raise RewardError(
                    f"The reward '{name}' has failed on every completion for {DEAD_STEPS_TO_STOP} steps: "
                    f"{rollouts[0].failures[name]}. Mend that, and resume."
                )

    def _stop_if_nothing_scores_the_agent(self, groups: list[Group]) -> None:
        scores = [score for rollout in rollouts_of(groups) for score in rollout.rewards.values()]
        if self.config.agent is not None and not self.scorer.functions and all(score is None for score in scores):
            raise RewardError(
                "The agent has returned no number, and there are no rewards. Return a score, or add some."
            )

    def _warn_of_non_finite_rewards(self, groups: list[Group]) -> None:
        locations = {
            name: group.example.location
            for group in groups
            for rollout in group.rollouts
            for name, score in rollout.rewards.items()
            if score is not None and math.isnan(score)
        }
        for name, location in locations.items():
            self.console.warn(f"The reward '{name}' gave NaN or infinity on {location}. Such scores count as unscored.")

    def _with_advantages(self, groups: list[Group]) -> list[Group]:
        if self.config.multi_objective_aggregation == "normalize_then_sum":
            scores = [
                [dict.fromkeys(rollout.rewards) if rollout.failures else rollout.rewards for rollout in group.rollouts]
                for group in groups
            ]
            by_group = advantages_by_function(scores, self.scorer.weights)
        elif self.config.scale_rewards == "task":
            by_group = advantages_by_task([group.rewards for group in groups], _tasks_of(groups, self.scorer.weights))
        else:
            by_group = advantages([group.rewards for group in groups], self.config.scale_rewards)
        values = chain.from_iterable(by_group)
        return [
            Group(group.example, [replace(rollout, advantage=next(values)) for rollout in group.rollouts])
            for group in groups
        ]


def _tasks_of(groups: list[Group], weights: Mapping[str, float]) -> list[Hashable]:
    """Return a key for each group. A task's groups have the same source, and the same reward functions apply to them.

    A function that scores only some of a group's completions goes by the completion, so it tells no tasks apart.
    """
    applies_by_function = []
    for name, weight in weights.items():
        marks_by_group = [
            [rollout.rewards.get(name) is not None for rollout in group.rollouts if not rollout.failures]
            for group in groups
        ]
        goes_by_row = all(all(marks) or not any(marks) for marks in marks_by_group)
        if weight and goes_by_row:
            applies_by_function.append([any(marks) for marks in marks_by_group])
    sources = [str(group.example.row.get("data_source")) for group in groups]
    return list(zip(sources, *applies_by_function, strict=True))
