"""Compare each fast path with the simple one, by the checks that every run makes at its start, and time it."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from grpo.errors import first_line
from grpo.fast_paths.choose import TRITON_PATHS, PathChooser
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles, cast_weights
from grpo.model.packed import flash_attention
from grpo.runtime.hardware import DTYPES
from grpo.runtime.world import World
from grpo.sampling.builtin.sampler import decode
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.selftest import Result
from grpo.types import Ids, Request, Sample, SamplingParams

GROUPS = 4
GROUP_SIZE = 8
# The length of a completion.
CPU_TOKENS = 16
GPU_TOKENS = 128
# The length of the prompt on which the paths for long sequences are timed.
CPU_LONG_TOKENS = 480
GPU_LONG_TOKENS = 4096
NO_COMPILER = re.compile(r"C(\+\+)? compiler|[Tt]riton (is not )?install|named 'triton'|too old")


def check_paths(files: ModelFiles, precision: str, world: World) -> Iterator[Result]:
    checks = _PathChecks(files, precision, world)
    yield from checks.logprobs()
    yield from checks.padded_sampler()
    yield from checks.paged_sampler()
    if checks.on_gpu:
        yield checks.determinism()


class _PathChecks:
    """The checks of one model in one precision. Call the methods in their order here, on all ranks."""

    def __init__(self, files: ModelFiles, precision: str, world: World) -> None:
        self.precision = precision
        self.world = world
        self.on_gpu = world.device.type != "cpu"
        self.model = world.together(files.load)
        self.paths = PathChooser(self.model, files.tokenizer, world)
        self.paths.on_host(max_length=0)
        cast_weights(self.model, DTYPES[precision], world.device)

        ids = self.paths.ids
        self.prompts = [ids * 4 + ids[:length] for length in range(1, GROUPS + 1)]
        room = (files.max_positions or 2**20) - GPU_TOKENS
        long_tokens = min(GPU_LONG_TOKENS if self.on_gpu else CPU_LONG_TOKENS, room)
        self.long_prompts = [ids * (long_tokens // len(ids))]

    def logprobs(self) -> Iterator[Result]:
        model = self.model
        self.paths.check_recurrence_kernels()
        if "recurrence_kernels" in self.paths.failures:
            yield self._skipped("log-probs: recurrence_kernels", self.paths.failures["recurrence_kernels"])
        yield self._timed("log-probs", "plain", partial(_score, model, self.prompts, packed=False))
        if not model.packed:  # the model is of a kind that packs do not serve
            yield self._skipped("log-probs: packs", self.paths.failures["packs"])
            return
        self.paths.check_packs()
        yield self._timed("log-probs", "packs", partial(_score, model, self.prompts, packed=True))
        if model.packed and flash_attention.has_flash(self.world.device):
            score_long = partial(_score, model, self.long_prompts, packed=True)
            yield self._timed("long log-probs", "tiles", score_long)
            self.paths.check_flash()
            yield self._timed("long log-probs", "flash", score_long)
        if model.packed and self.on_gpu:
            self.paths.check_fused_update(trains=True)
            yield self._timed("long log-probs", "fused_update", partial(_score, model, self.long_prompts, packed=True))

    def padded_sampler(self) -> Iterator[Result]:
        settings = SamplerSettings()
        yield self._timed("sampler", "padded", partial(_sample, self.model, self.prompts, settings))
        settings = self.paths.with_left_padding(settings)
        if settings.left_padding or self.model.packed:
            yield self._timed("sampler", "left_padding", partial(_sample, self.model, self.prompts, settings))
        else:  # some recurrent models are affected by their padding
            yield self._skipped("sampler: left_padding", self.paths.failures["left_padding"])

    def paged_sampler(self) -> Iterator[Result]:
        """Try each of the paged sampler's paths on top of those that passed."""
        model = self.model
        settings = SamplerSettings()
        for path in ("paged", *self.paths.gpu_paths(), "cuda_graphs", "compiled"):
            has_foundation = model.packed if path == "paged" else settings.paged
            if not has_foundation:
                yield self._skipped(f"sampler: {path}", "it builds on a path that is not taken")
                continue
            if path != "paged" and not self.on_gpu:
                yield self._skipped(f"sampler: {path}", "it is for GPUs")
                continue
            if path == "decode_kernel":
                yield self._timed("long sampler", "paged", partial(_sample, model, self.long_prompts, settings))
            settings = self.paths.with_path(path, settings)
            yield self._timed("sampler", path, partial(_sample, model, self.prompts, settings))
            if path == "decode_kernel" and settings.decode_kernel:
                yield self._timed("long sampler", path, partial(_sample, model, self.long_prompts, settings))

    def determinism(self) -> Result:
        passed = self.paths.can_be_deterministic()
        note = self.paths.failures.get("deterministic", "")
        return Result("deterministic update", self.precision, "passed" if passed else "FAILED", note=note)

    def _timed(self, kind: str, path: str, work: Callable[[], int]) -> Result:
        """Time `work`, which returns how many tokens it ran, after one warm-up call."""
        check = f"{kind}: {path}"
        if path in self.paths.failures:
            reason = self.paths.failures[path]
            lacks_compiler = path in (*TRITON_PATHS, "compiled") and NO_COMPILER.search(reason)
            return Result(check, self.precision, "skipped" if lacks_compiler else "FAILED", note=reason)
        speed = None
        failure = None
        try:
            work()
            start = time.perf_counter()
            tokens = work()
            speed = tokens / (time.perf_counter() - start)
        except Exception as error:  # the table is for a bug report, so continue
            failure = first_line(error)
        failure = self.world.first(failure)
        return Result(check, self.precision, "FAILED" if failure else "passed", speed, failure or "")

    def _skipped(self, check: str, reason: str) -> Result:
        return Result(check, self.precision, "skipped", note=reason)


@torch.no_grad()
def _score(model: LanguageModel, prompts: list[Ids], *, packed: bool) -> int:
    completions = [prompts[0][start : start + CPU_TOKENS] for start in range(GROUP_SIZE)]
    samples = [Sample(prompt, ids, (True,) * len(ids)) for prompt in prompts for ids in completions]
    with model.using_packs(packed):
        return len(model(samples, 1.0)[0].tolist())


def _sample(model: LanguageModel, prompts: list[Ids], settings: SamplerSettings) -> int:
    tokens = CPU_TOKENS if model.device.type == "cpu" else GPU_TOKENS
    requests = [Request(ids, tokens, (len(ids), index)) for ids in prompts for index in range(GROUP_SIZE)]
    sequences = decode(model, requests, SamplingParams(stop_ids=()), settings)
    return sum(len(sequence.completion_ids) for sequence in sequences)
