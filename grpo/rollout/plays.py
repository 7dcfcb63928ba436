"""Two ways to run many episodes at once.

A `Play` is one episode's coroutine: a generator that yields what the episode has to wait for, and is sent the answer.

    completion = yield Request(...)     the model's next turn
    outcome = yield Call(...)           a tool, another method of the environment, or an agent's next move
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from grpo.rollout.workers import Call, Workers
from grpo.sampling.protocol import ConcurrentSampler, Generate, NonFiniteLogits, SamplerOverflow
from grpo.types import Request, Rollout, SamplingParams

T = TypeVar("T")
Play = Generator[Request | Call, Any, T]  # an episode's coroutine, or a part of one, which returns a T


def in_lockstep(
    plays: Sequence[Play[T]], workers: Workers, generate: Generate | None = None, at_once: int | None = None
) -> list[T]:
    """Run the plays to their ends, `at_once` at a time. Their turns are one batch, so timing changes nothing."""
    results: dict[int, T] = {}
    waiting: dict[int, Any] = {}  # the request or the call that each play has yielded
    unbegun = iter(range(len(plays)))
    answers = deque[tuple[int, Any]]((index, None) for index in islice(unbegun, at_once))
    with ExitStack() as stack:
        for play in plays:
            stack.callback(play.close)  # after a failure, this stops the agents that still run
        while answers:
            index, answer = answers.popleft()
            try:
                waiting[index] = plays[index].send(answer)
            except StopIteration as end:
                results[index] = end.value
                answers.extend((following, None) for following in islice(unbegun, 1))
            if waiting and not answers:
                answers.extend(_next_answers(waiting, workers, generate))
    return [results[index] for index in range(len(plays))]


def _next_answers(waiting: dict[int, Any], workers: Workers, generate: Generate | None) -> list[tuple[int, Any]]:
    """Take the calls out of `waiting` and answer them. The requests are sampled only once no play has a call left."""
    calling = sorted(index for index in waiting if isinstance(waiting[index], Call))
    indices = calling or sorted(waiting)
    needs = [waiting.pop(index) for index in indices]
    run: Callable[[Any], Sequence[Any]] = generate if generate and not calling else workers.run
    try:
        return list(zip(indices, run(needs), strict=True))
    except NonFiniteLogits as error:
        raise NonFiniteLogits(indices[error.request_index], error.prompt_ids) from None


class _QueuedLot(NamedTuple):
    key: int
    size: int
    make_plays: Callable[[], list[Play[Rollout]]]


class FreeRunning:
    """Runs each play at its own pace, so that none waits for another's tool or long completion.

    Plays are added in lots, such as a prompt's group. Lots start in order as there is room, and are returned whole.
    Requests and calls go on in the background, but a play takes its next step only during `advance`.
    """

    def __init__(
        self, sampler: ConcurrentSampler, params: SamplingParams, workers: Workers, at_once: int | None = None
    ) -> None:
        self.at_once = at_once
        self.sampler = sampler
        self.params = params
        self.workers = workers
        self._queued = deque[_QueuedLot]()
        self._lots: dict[int, dict[Play[Rollout], Rollout | None]] = {}  # the lots that have started, by key
        self._awaited: dict[Play[Rollout], Future[Any]] = {}
        self._answered = deque[tuple[int, Play[Rollout], Future[Any]]]()  # other threads append to it

    def add(self, key: int, size: int, make_plays: Callable[[], list[Play[Rollout]]]) -> None:
        self._queued.append(_QueuedLot(key, size, make_plays))

    def advance(self, timeout: float = math.inf) -> dict[int, list[Rollout]]:
        """Wait until something happens, and take each play as far as it can go. Return the lots that have ended."""
        self._start_queued()
        self.workers.advance(0 if self._answered else timeout)
        ended = {}
        while self._answered:
            key, play, future = self._answered.popleft()
            try:
                self._resume(key, play, future.result())
            except SamplerOverflow:
                self.sampler.verify()  # wrong weights can look like an overflow
                raise
            if all(self._lots[key].values()):
                ended[key] = [rollout for rollout in self._lots.pop(key).values() if rollout]
        return ended

    def close(self) -> None:
        """Cancel all that the plays are waiting for."""
        for play, future in self._awaited.items():
            future.cancel()
            play.close()

    def _start_queued(self) -> None:
        """Start lots while the sampler has room for them. One lot always runs, however large."""
        limit = min(self.sampler.max_requests, self.at_once or math.inf)
        while self._queued and (not self._awaited or len(self._awaited) + self._queued[0].size <= limit):
            lot = self._queued.popleft()
            self._lots[lot.key] = dict.fromkeys(lot.make_plays())
            for play in self._lots[lot.key]:
                self._resume(lot.key, play, None)

    def _resume(self, key: int, play: Play[Rollout], answer: Any) -> None:
        try:
            need = play.send(answer)
        except StopIteration as end:
            self._lots[key][play] = end.value
            del self._awaited[play]
            return
        if isinstance(need, Call):
            self._awaited[play] = self.workers.submit(need)
        else:
            self._awaited[play] = self.sampler.submit(need, self.params)
        self._awaited[play].add_done_callback(partial(self._on_answer, key, play))

    def _on_answer(self, key: int, play: Play[Rollout], future: Future[Any]) -> None:
        self._answered.append((key, play, future))
        self.workers.wake.set()
