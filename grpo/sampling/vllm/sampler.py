"""The sampler that runs on vLLM. It trusts no sync: every batch comes with a probe of the engine's weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash

from grpo.runtime.hardware import ROUNDING_LIMITS
from grpo.sampling.backend import Policy
from grpo.sampling.protocol import Generate, SamplerOverflow
from grpo.sampling.vllm.engine import VllmEngine, VllmOutput, VllmRequest
from grpo.sampling.vllm.probe import Probe
from grpo.types import Completion, Request, Sample, SamplingParams

MAX_STOP_STRINGS = 4  # the server's limit. vLLM runs past any others, and the completion is cut afterwards


@dataclass
class VllmSampler:
    """A `Sampler` on one of vLLM's engines."""

    engine: VllmEngine
    policy: Policy
    overflow: SamplerOverflow | None = None
    _loaded: tuple[int, Probe] | None = None  # the version that the engine holds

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
        results = self.engine.complete(probe_requests + [self._vllm_request(request, params) for request in requests])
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
        ids, precision, temperature = (
            self.policy.probe_ids,
            self.policy.config.precision,
            self.policy.config.temperature,
        )
        logprobs = self.policy.logprobs([Sample(ids[:1], ids[1:], (True,) * len(ids[1:]))], temperature)[0].tolist()
        if not all(self.policy.world.gather(all(map(math.isfinite, logprobs)))):
            raise SamplerOverflow(f"The model's logits are not finite in {precision}")
        if precision == "fp32" and self.policy.world.device.type != "cpu":
            precision = "fp16"  # vLLM's kernels may multiply in TF32, which has as many digits
        return Probe(ids, logprobs, ROUNDING_LIMITS[precision] / min(temperature, 1), self.policy.guard.is_fp16)

    def _vllm_request(self, request: Request, params: SamplingParams) -> VllmRequest:
        options: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            "temperature": params.temperature / self.policy.config.temperature,  # the worker has divided by the run's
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


def to_completion(request: Request, output: VllmOutput, params: SamplingParams, policy_version: int) -> Completion:
    """Convert vLLM's output to a completion that ends where the built-in sampler would end it."""
    token_ids = tuple(output.token_ids)
    checked_lengths = range(1, len(token_ids) + 1) if params.stop_strings else [len(token_ids)]
    stop = next((length for length in checked_lengths if params.stops(token_ids[:length])), None)
    logprobs = tuple(output.logprobs[:stop])
    if not all(map(math.isfinite, logprobs)):
        raise SamplerOverflow("vLLM's logits are not finite")
    is_truncated = stop is None and len(token_ids) == request.max_tokens
    return Completion(token_ids[:stop], logprobs, "length" if is_truncated else "stop", policy_version)
