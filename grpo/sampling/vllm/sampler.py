"""The samplers that run on vLLM. They trust no sync: every batch comes with a probe of the engine's weights."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
import xxhash

from grpo.errors import SamplerError, WrongWeights
from grpo.runtime.hardware import ROUNDING_LIMITS
from grpo.sampling.backend import Policy
from grpo.sampling.protocol import Generate, SamplerOverflow, WeightsLost
from grpo.sampling.vllm.client import MAX_OUTAGES, start
from grpo.sampling.vllm.engine import VllmEngine, VllmOutput, VllmRequest
from grpo.sampling.vllm.server import ServerEngine
from grpo.types import Completion, Ids, Request, Sample, SamplingParams

MAX_STOP_STRINGS = 4  # the server's limit. vLLM runs past any others, and the completion is cut afterwards

MAX_REQUESTS = 512  # of one rank, by default. Each request has a socket, and a process can often open only 1,024 files


@dataclass(frozen=True)
class Probe:
    """The check that vLLM computes the trainer's policy: both give the log-probs of one short text."""

    token_ids: Ids
    logprobs: list[float]  # the trainer's log-probs of each token but the first
    tolerance: float  # the largest median difference that rounding explains
    is_fp16: bool

    def requests(self) -> list[VllmRequest]:
        """Return requests that each force one token, so that its log-prob takes the same path as a completion's."""
        options = {"max_tokens": 1, "temperature": 0.0, "logprobs": 0}
        return [
            VllmRequest(self.token_ids[:index], options | {"allowed_token_ids": [self.token_ids[index]]}, draw=-1)
            for index in range(1, len(self.token_ids))
        ]

    def check(self, results: Sequence[VllmOutput], policy_version: int) -> None:
        gaps = [abs(output.logprobs[0] - logprob) for output, logprob in zip(results, self.logprobs, strict=True)]
        # Wrong weights move every token. The median ignores one that rounding routed to a different expert.
        gap = median(gaps) if all(map(math.isfinite, gaps)) else math.inf
        if self.is_fp16 and gap == math.inf:
            raise SamplerOverflow("vLLM's logits overflow fp16")
        if gap > self.tolerance:
            raise WrongWeights(
                f"vLLM does not compute the trainer's model of step {policy_version}: on a short text their log-probs "
                f"differ by {gap:.2g}, where rounding explains {self.tolerance:.2g}. It holds stale or foreign "
                "weights, or implements this model differently. No update was made from its samples. Restart the "
                "server if there is one, or set use_vllm to false."
            )


@dataclass
class VllmSampler:
    """A `Sampler` on one of vLLM's engines."""

    engine: VllmEngine
    policy: Policy
    overflow: SamplerOverflow | None = None
    _loaded: tuple[int, Probe] | None = None  # the policy version that the engine holds, and that version's probe

    @contextmanager
    def sync_weights(self, policy_version: int) -> Iterator[None]:
        """Load the current weights into vLLM. If it holds this version already, nothing of the trainer's is touched."""
        if self.overflow:
            raise self.overflow
        try:
            if not self._holds(policy_version):
                probe = self._make_probe()
                self.engine.load(self.policy.weights)
                self._loaded = policy_version, probe
            yield
        except SamplerOverflow as overflow:
            self.overflow = overflow
            self.engine.sleep()
            raise
        if self.engine.sleep():
            self._loaded = None

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Completion]:
        assert self._loaded, "generate is called inside sync_weights"
        policy_version, probe = self._loaded
        probe_requests = probe.requests()
        vllm_requests = [self._vllm_request(request, params) for request in requests]
        results = self.engine.complete(probe_requests + vllm_requests)
        probe.check(results[: len(probe_requests)], policy_version)
        pairs = zip(requests, results[len(probe_requests) :], strict=True)
        return [to_completion(request, output, params, policy_version) for request, output in pairs]

    def multi_turn(self, params: SamplingParams) -> Generate:
        return partial(self.generate, params=params)  # vLLM's own prefix cache holds the earlier turns

    def _holds(self, policy_version: int) -> bool:
        return self._loaded is not None and self._loaded[0] == policy_version

    @torch.no_grad()
    def _make_probe(self) -> Probe:
        if self.policy.guard.upcast_blocks and self.policy.guard.is_fp16:
            raise SamplerOverflow(f"{self.policy.guard.upcast_blocks[0]} overflows fp16")
        ids = self.policy.probe_ids
        precision = self.policy.config.precision
        temperature = self.policy.config.temperature
        sample = Sample(ids[:1], ids[1:], (True,) * len(ids[1:]))
        logprobs = self.policy.logprobs([sample], temperature)[0].tolist()
        is_finite = all(map(math.isfinite, logprobs))
        if not all(self.policy.world.gather(is_finite)):
            raise SamplerOverflow(f"The model's logits are not finite in {precision}")
        if precision == "fp32" and self.policy.world.device.type != "cpu":
            precision = "fp16"  # vLLM's kernels may multiply in TF32, which has as many digits
        return Probe(ids, logprobs, ROUNDING_LIMITS[precision] / min(temperature, 1), self.policy.guard.is_fp16)

    def _vllm_request(self, request: Request, params: SamplingParams) -> VllmRequest:
        params = params.for_request(request)
        options: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            # The worker has already divided the logits by the run's temperature.
            "temperature": params.temperature / self.policy.config.temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "seed": xxhash.xxh3_64_intdigest(str(request.rng_key).encode()) >> 1,
            "logprobs": 0,  # of the sampled token only
            "stop_token_ids": list(params.stop_ids),
            "ignore_eos": True,  # only `stop_token_ids` count, and not vLLM's own EOS token
        }
        if params.stop_strings:
            options |= {"stop": list(params.stop_strings.texts[:MAX_STOP_STRINGS]), "skip_special_tokens": False}
        return VllmRequest(request.prompt_ids, options, request.draw)


@dataclass
class ServerSampler(VllmSampler):
    """A `ConcurrentSampler` on vLLM's servers, which takes requests one by one."""

    engine: ServerEngine
    restarts: int = 0
    _restarts_in_a_row: int = 0
    _open_requests: int = 0
    _paused_seconds: float = 0.0  # the time in which requests were open during a sync
    # The busy seconds so far, and when the current busy spell began. They are one value, since another thread sets it.
    _busy: tuple[float, float | None] = (0.0, None)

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
            self.engine.boot_ids = {}  # all completions are verified, so a restart since then has done no harm
        busy_before = self.busy_seconds
        try:
            with super().sync_weights(policy_version):
                self._paused_seconds += self.busy_seconds - busy_before
                yield
        except WeightsLost as loss:
            self._loaded = None
            self.engine.boot_ids = {}
            self.restarts += 1
            self._restarts_in_a_row += 1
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
        self._open_requests += 1
        seconds, since = self._busy
        self._busy = seconds, since or time.perf_counter()
        try:
            output = await self.engine.sample(self._vllm_request(request, params))
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                seconds, since = self._busy
                self._busy = seconds + time.perf_counter() - (since or 0), None
        return to_completion(request, output, params, policy_version)


def to_completion(request: Request, output: VllmOutput, params: SamplingParams, policy_version: int) -> Completion:
    """Convert vLLM's output to a completion that ends where the built-in sampler would end it."""
    params = params.for_request(request)
    token_ids = tuple(output.token_ids)
    checked_lengths = range(1, len(token_ids) + 1) if params.stop_strings else [len(token_ids)]
    stop = next((length for length in checked_lengths if params.stops(token_ids[:length])), None)
    logprobs = tuple(output.logprobs[:stop])
    if not all(map(math.isfinite, logprobs)):
        raise SamplerOverflow("vLLM's logits are not finite")
    is_truncated = stop is None and len(token_ids) == request.max_tokens
    return Completion(token_ids[:stop], logprobs, "length" if is_truncated else "stop", policy_version)
