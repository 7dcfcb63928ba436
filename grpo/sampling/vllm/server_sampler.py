"""The sampler on vLLM's servers, which takes requests one by one."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from grpo.errors import SamplerError
from grpo.sampling.protocol import WeightsLost
from grpo.sampling.vllm.client import MAX_OUTAGES, start
from grpo.sampling.vllm.sampler import VllmSampler, to_completion
from grpo.sampling.vllm.server import ServerEngine
from grpo.types import Completion, Request, SamplingParams

MAX_REQUESTS = 512  # of one rank, by default. Each has a socket, and a process may often open only 1,024 files


@dataclass
class ServerSampler(VllmSampler):
    """A `ConcurrentSampler`."""

    engine: ServerEngine
    restarts: int = 0
    _restarts_in_a_row: int = 0
    _open_requests: int = 0
    _paused_seconds: float = 0.0  # in which requests were open during a sync
    _busy: tuple[float, float | None] = (0.0, None)  # the seconds so far, and since when it has been busy again

    @property
    def max_requests(self) -> int:
        limit = self.policy.config.max_concurrent_rollouts
        return max(1, limit // self.policy.world.size) if limit else MAX_REQUESTS

    @property
    def busy_seconds(self) -> float:
        seconds, since = self._busy
        return seconds + (time.perf_counter() - since if since else 0) - self._paused_seconds

    @contextmanager
    def sync_weights(self, policy_version: int) -> Iterator[None]:
        if not self.policy.config.steps_ahead and not self._holds(policy_version):
            self.engine.lives = {}  # all that was drawn is verified, so a restart since then has done no harm
        busy_before = self.busy_seconds
        try:
            with super().sync_weights(policy_version):
                self._paused_seconds += self.busy_seconds - busy_before
                yield
        except WeightsLost as loss:
            self._loaded, self.engine.lives = None, {}
            self.restarts, self._restarts_in_a_row = self.restarts + 1, self._restarts_in_a_row + 1
            if self._restarts_in_a_row > MAX_OUTAGES:
                raise SamplerError(f"{loss} {self._restarts_in_a_row} times in one step. See its log.") from None
            self.engine.clients[0].console.say(f"{loss}. It gets the weights again, and its rollouts are drawn again.")
            raise
        self._restarts_in_a_row = 0

    def submit(self, request: Request, params: SamplingParams) -> Future[Completion]:
        assert self._loaded, "the weights are synced before the first request"
        return start(self._sample(request, params, self._loaded[0]))

    def verify(self) -> None:
        assert self._loaded, "the weights are synced before the first request"
        policy_version, probe = self._loaded
        results = [self.engine.complete(probe.requests(), server) for server in range(len(self.engine.clients))]
        self.engine.check_weights()
        for own in results:
            probe.check(own, policy_version)

    async def _sample(self, request: Request, params: SamplingParams, policy_version: int) -> Completion:
        self._open_requests, self._busy = self._open_requests + 1, (self._busy[0], self._busy[1] or time.perf_counter())
        try:
            output = await self.engine.sample(self._vllm_request(request, params))
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._busy = self._busy[0] + time.perf_counter() - (self._busy[1] or 0), None
        return to_completion(request, output, params, policy_version)
