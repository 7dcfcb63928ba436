"""Run the calls of many episodes at once, each within a time limit."""

import asyncio
import inspect
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from grpo.distributed.hardware import local_device, use_device
from grpo.rollout import event_loop
from grpo.rollout.watchdog import TimedOut, call_watched, is_the_functions_fault


class Job(NamedTuple):
    """Jobs with the same `number` run on the same thread, so an environment may hold what is bound to one."""

    number: int
    name: str
    call: Callable[[], Any]


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]


class Workers:
    """With a `count` of 0, jobs run one by one on the caller's thread, where they can use signals."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout
        self._inboxes: dict[int, Inbox] = {}
        weakref.finalize(self, _dismiss, self._inboxes.values())

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """A job that passes the limit has the error TimedOut. Its thread cannot be ended, so it is left behind."""
        if not self.count:
            return list(map(self._run_here, jobs))
        outcomes: dict[int, Outcome] = {}
        queues = defaultdict[int, deque[int]](deque)
        for index, job in enumerate(jobs):
            queues[job.number % self.count].append(index)
        running: dict[Future[Outcome], tuple[int, float]] = {}  # each one's worker and deadline

        def start_next(worker: int) -> None:
            if queues[worker]:
                future = self._submit(worker, partial(self._call, jobs[queues[worker][0]]))
                running[future] = worker, time.monotonic() + self.timeout

        for worker in queues:
            start_next(worker)
        while running:
            wait(running, min(deadline for _, deadline in running.values()) - time.monotonic(), FIRST_COMPLETED)
            for future, (worker, deadline) in list(running.items()):
                if future.done():
                    outcomes[queues[worker].popleft()] = future.result()
                elif time.monotonic() >= deadline:
                    outcomes[queues[worker].popleft()] = Outcome(error=TimedOut())
                    _dismiss([self._inboxes.pop(worker)])
                else:
                    continue
                del running[future]
                start_next(worker)
        return [outcomes[index] for index in range(len(jobs))]

    def _run_here(self, job: Job) -> Outcome:
        try:
            return Outcome(call_watched(job.name, partial(self._call, job), self.timeout))
        except BaseException as error:
            if not is_the_functions_fault(error):
                raise
            return Outcome(error=error)

    def _call(self, job: Job) -> Any:
        result = job.call()
        if inspect.iscoroutine(result):  # this one can be cancelled, and is, soon after its caller has given up
            return event_loop.finish(event_loop.start(asyncio.wait_for(result, self.timeout + 1)))
        return result

    def _submit(self, worker: int, call: Callable[[], Any]) -> Future[Outcome]:
        if worker not in self._inboxes:
            self._inboxes[worker] = SimpleQueue()
            # Not a ThreadPoolExecutor, whose threads would keep the process from exiting while a tool hangs.
            threading.Thread(target=_work, args=(self._inboxes[worker],), daemon=True).start()
        future = Future[Outcome]()
        self._inboxes[worker].put((call, future))
        return future


def _work(inbox: Inbox) -> None:
    use_device(local_device())
    while work := inbox.get():
        try:
            work[1].set_result(Outcome(work[0]()))
        except BaseException as error:
            work[1].set_result(Outcome(error=error))
        del work  # or an idle thread would keep its last environment alive


def _dismiss(inboxes: Iterable[Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
