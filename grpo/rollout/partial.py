"""Partial rollouts: `max_staleness` for a sampler that shares the learner's devices.

    row 0    a----- c--- e-- |             | e--- g------ |             | ...
    row 1    b-------------- | train a, c  | b----- f---- | train b, e  | ...
    row 2    d-------------- |             | d----------- |             | ...

Sampling pauses as soon as the backlog can supply a step, so no row idles while the longest completion ends. The others
go on under the next weights. A pause keeps only their tokens, which are prefilled again.

Decode steps decide what has finished, and never the clock. A checkpoint holds those tokens, so a resume is exact.
"""

import math
from functools import partial

from grpo.config.sections import RolloutConfig
from grpo.rollout.backlog import Backlog, Entry, TakeOne
from grpo.rollout.episodes import EpisodeRunner, RolloutSpec
from grpo.sampling.protocol import PausingSampler
from grpo.types import BegunGroup, Completion, Cursor, Group

MAX_ROUND_STEPS = 32


def round_steps(max_tokens: int) -> int:
    """Return the decode steps between two looks at what all ranks have finished."""
    return min(max(max_tokens // 16, 1), MAX_ROUND_STEPS)


class PartialRollouts:
    """Samples the backlog's groups a round at a time. Between two steps, every rank holds all of their tokens."""

    def __init__(
        self,
        sampler: PausingSampler,
        episodes: EpisodeRunner,
        spec: RolloutSpec,
        take_one: TakeOne,
        config: RolloutConfig,
        total_steps: int,
    ) -> None:
        self.sampler = sampler
        self.episodes = episodes
        self.world = episodes.world
        self.spec = spec
        self.config = config
        self.total_steps = total_steps
        self._take_one = take_one
        self._backlog = Backlog(Cursor(), take_one)
        self._completions: dict[int, list[Completion]] = {}  # as far as they have come, by their entry's key

    def go_on_from(self, cursor: Cursor, begun: dict[int, BegunGroup]) -> None:
        """Take up a checkpoint's backlog, unless this one already stands there."""
        if cursor != self._backlog.cursor:
            self._backlog = Backlog(cursor, self._take_one, begun)
            self._completions = {group.key: group.completions for group in begun.values()}

    def begun_groups(self) -> dict[int, BegunGroup]:
        """Return the backlog by draw number, for a checkpoint."""
        entries = self._backlog.entries.items()
        return {draw: BegunGroup(entry.key, entry.deadline, self._completions[entry.key]) for draw, entry in entries}

    def next_entries(self, count: int, policy_version: int) -> tuple[list[Entry], Cursor]:
        """Sample until `count` groups can be trained on. Return their entries, and the cursor after them."""
        unbegun = [Completion((), (), "length", policy_version)] * self.spec.num_generations
        for entry in self._backlog.fill_ahead(self.config, count, policy_version, self.total_steps):
            self._completions.setdefault(entry.key, unbegun)
        finished = {key for key, group in self._completions.items() if all(map(self._has_ended, group))}
        due = self._pop(finished, policy_version)
        if due is None:
            with self.sampler.sync_weights(policy_version):
                due = self._sample_until_due(finished, policy_version)
        return list(due.values()), self._backlog.cursor

    def take_own_groups(self, entries: list[Entry]) -> list[Group]:
        """Forget these finished entries, and return this rank's shard of their groups, unscored."""
        completions = {entry.key: self._completions.pop(entry.key) for entry in entries}
        own = self.world.shard(entries)
        return [self.episodes.group_of(entry.key, entry.example, completions[entry.key], self.spec) for entry in own]

    def _sample_until_due(self, finished: set[int], policy_version: int) -> dict[int, Entry]:
        """Decode this rank's shard of the unfinished groups, the oldest first, until the backlog yields a step."""
        size = self.spec.num_generations
        unfinished = [entry for entry in self._backlog.entries.values() if entry.key not in finished]
        unfinished.sort(key=lambda entry: entry.age_order)
        own = self.world.shard(unfinished)
        parts = {entry.key: slice(index * size, (index + 1) * size) for index, entry in enumerate(own)}
        numbered = [(entry.key, entry.example) for entry in own]
        requests = self.world.together(partial(self.episodes.requests, numbered, self.spec))
        begun = [completion for entry in own for completion in self._completions[entry.key]]
        # With a step's rows, a later group begins only in a free row, so few tokens are stale if all end together.
        rows = math.ceil(self.config.prompts_per_step / self.world.size) * size
        decoding = self.sampler.go_on(requests, begun, self.spec.params, rows)
        advance = partial(decoding.advance, round_steps(self.spec.max_tokens))
        examples = [entry.example for entry in own for _ in range(size)]

        due = None
        while due is None:
            has_ended = self.episodes.guarded(advance, examples)
            own_finished = [key for key, part in parts.items() if all(has_ended[part])]
            finished = finished.union(*self.world.gather(own_finished))
            due = self._pop(finished, policy_version)

        completions = decoding.completions()
        for shard in self.world.gather({key: completions[part] for key, part in parts.items()}):
            self._completions |= shard
        return due

    def _pop(self, finished: set[int], policy_version: int) -> dict[int, Entry] | None:
        return self._backlog.pop(finished, policy_version, in_order=self.config.trains_in_order)

    def _has_ended(self, completion: Completion) -> bool:
        return completion.finish_reason == "stop" or len(completion.token_ids) == self.spec.max_tokens
