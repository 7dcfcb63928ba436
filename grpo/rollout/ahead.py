"""Sample ahead of the learner, for `max_staleness` with a server.

    server    a-- b--------------- c---- d- e--------- f--- ...      slow groups go on under each new sync
    ranks        wait | train a, d | sync | train c, f | sync | train b, e ...

The backlog decides which groups a step takes. Each group is sampled and scored by one rank. A checkpoint holds none of
them: a resume draws them again, from the rows that its cursor names.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from grpo.config.sections import RolloutConfig
from grpo.errors import GrpoError, Interrupted
from grpo.rollout.backlog import Backlog, Entry, TakeOne
from grpo.rollout.environments import Environment
from grpo.rollout.episodes import EpisodeRunner, RolloutSpec
from grpo.rollout.plays import FreeRunning, Play
from grpo.rollout.rewards import Scorer
from grpo.runtime.hardware import use_device
from grpo.sampling.protocol import ConcurrentSampler, WeightsLost
from grpo.types import Cursor, Group, Rollout

POLL_SECONDS = 0.05  # between two looks at what the other ranks have finished

T = TypeVar("T")


class SamplingAhead:
    """Keeps the groups of the next steps under way on a sampler that has devices of its own."""

    def __init__(
        self,
        sampler: ConcurrentSampler,
        episodes: EpisodeRunner,
        scorer: Scorer,
        spec: RolloutSpec,
        take_one: TakeOne,
        config: RolloutConfig,
        total_steps: int,
    ) -> None:
        self.sampler = sampler
        self.episodes = episodes
        self.world = episodes.world
        self.scorer = scorer
        self.spec = spec
        self.config = config
        self.total_steps = total_steps
        self._take_one = take_one
        self._failure: BaseException | None = None  # of sampling beside the learner
        self._begin_at(Cursor())
        self._last_batch_at = time.perf_counter()
        self._busy_until_last_batch = 0.0  # the sampler's `busy_seconds` at that time

    def next_groups(self, cursor: Cursor, count: int, policy_version: int) -> tuple[list[Group], Cursor]:
        """Sync the weights, and return the first `count` groups to finish, and the cursor after them."""
        step = policy_version + 1
        while True:
            try:
                with self.sampler.sync_weights(policy_version):
                    if cursor != self._backlog.cursor or self._restarts != self.sampler.restarts:
                        self.close()
                        self._begin_at(cursor)
                    self._admit(count, policy_version)
                    return self._wait_for_groups(policy_version, step), self._backlog.cursor
            except WeightsLost:
                continue

    def run_beside(self, learn: Callable[[], T], next_step: int) -> T:
        """Run and score this rank's groups until `learn` returns. A failure is kept for the next batch to raise.

        `learn` runs on a second thread, since rewards may use signals, which work only on the main one. Only `learn`
        may call a collective meanwhile.
        """
        with ThreadPoolExecutor(1, initializer=use_device, initargs=(self.world.device,)) as thread:
            learning = thread.submit(learn)
            learning.add_done_callback(lambda _: self.episodes.workers.wake.set())
            try:
                while not learning.done():
                    self._advance(next_step)
            except (GrpoError, Interrupted) as failure:
                self._failure = failure
        return learning.result()

    def metrics(self, waiting_since: float) -> dict[str, float]:
        """Return the shares of the time since the last batch in which each side waited."""
        now = time.perf_counter()
        busy = self.sampler.busy_seconds
        seconds = now - self._last_batch_at
        busy_shares = self.world.gather((busy - self._busy_until_last_batch) / seconds)
        self._last_batch_at = now
        self._busy_until_last_batch = busy
        return {
            "trainer_waiting": (now - waiting_since) / seconds,
            "sampler_waiting": 1 - min(1, max(0, *busy_shares)),
        }

    def close(self) -> None:
        """Cancel what is under way."""
        self._running.close()
        for _, environments in self._started.values():
            _set_held(environments, False)

    def _begin_at(self, cursor: Cursor) -> None:
        self._backlog = Backlog(cursor, self._take_one)
        self._restarts = self.sampler.restarts
        self._running = FreeRunning(self.sampler, self.spec.params, self.episodes.workers, self.episodes.at_once)
        self._started: dict[int, tuple[Entry, list[Environment]]] = {}  # this rank's unfinished groups, by key
        self._ended: dict[int, list[Rollout]] = {}  # those of `_started` that only wait to be scored
        self._scored: dict[int, list[Rollout]] = {}  # this rank's finished groups, by key
        self._failure = None

    def _admit(self, count: int, policy_version: int) -> None:
        for entry in self._backlog.fill_ahead(self.config, count, policy_version, self.total_steps):
            if entry.key % self.world.size == self.world.rank:
                self._running.add(entry.key, self.spec.num_generations, partial(self._plays, entry))

    def _plays(self, entry: Entry) -> list[Play[Rollout]]:
        requests = self.episodes.requests([(entry.key, entry.example)], self.spec)
        plays, environments = self.episodes.plays([entry.example] * len(requests), requests)
        _set_held(environments, True)
        self._started[entry.key] = entry, environments
        return plays

    def _wait_for_groups(self, policy_version: int, step: int) -> list[Group]:
        entries = None
        timeout = 0.0
        in_order = self.config.trains_in_order
        # In order, the next step's groups are scored only while this one trains, so their `step` is always their own.
        scorable = self._backlog.due_keys if in_order else None
        while entries is None:
            self.world.together(partial(self._advance, step, timeout, scorable))
            finished = set[int]().union(*self.world.gather(set(self._scored)))
            entries = self._backlog.pop(finished, policy_version, in_order=in_order)
            timeout = POLL_SECONDS
        self.world.together(self._verify)
        own = {entry.key: self._scored.pop(entry.key) for entry in entries.values() if entry.key in self._scored}
        rollouts = {key: group for shard in self.world.gather(own) for key, group in shard.items()}
        return [Group(entry.example, rollouts[entry.key]) for entry in entries.values()]

    def _verify(self) -> None:
        with self.episodes.interruptible():
            self.sampler.verify()

    def _advance(self, step: int, timeout: float = POLL_SECONDS, scorable: set[int] | None = None) -> None:
        """Advance this rank's episodes, and score the groups that have ended, or those of `scorable`."""
        if self._failure:
            raise self._failure
        with self.episodes.interruptible():
            self._ended |= self._running.advance(timeout)
            ended = {key: self._ended.pop(key) for key in list(self._ended) if scorable is None or key in scorable}
            if not ended:
                return
            groups = [Group(self._started[key][0].example, rollouts) for key, rollouts in ended.items()]
            for key, group in zip(ended, self.scorer.score(groups, step=step), strict=True):
                self._scored[key] = [replace(rollout, environment=None) for rollout in group.rollouts]
                _, environments = self._started.pop(key)
                _set_held(environments, False)


def _set_held(environments: list[Environment], is_held: bool) -> None:
    """An environment is held until its group is scored, since rewards may read it."""
    for environment in environments:
        environment.is_held = is_held
