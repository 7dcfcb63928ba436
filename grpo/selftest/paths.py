"""Compare each fast path with the simple one, by the checks that every run makes at its start, and time it."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from grpo.errors import first_line
from grpo.fast_paths.choose import PathChooser
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles, cast_weights
from grpo.model.packed import flash_attention
from grpo.runtime.hardware import DTYPES
from grpo.runtime.world import World
from grpo.sampling.builtin.sampler import decode
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.selftest.result import Result
from grpo.types import Ids, Request, Sample, SamplingParams

GROUPS, GROUP_SIZE, CPU_TOKENS, GPU_TOKENS = 4, 8, 16, 128
CPU_LONG_TOKENS, GPU_LONG_TOKENS = 480, 4096  # of a prompt, where the paths for long sequences are timed
NO_COMPILER = re.compile(r"C(\+\+)? compiler|[Tt]riton install|named 'triton'|too old")


def check_paths(files: ModelFiles, precision: str, world: World) -> Iterator[Result]:
    model = world.together(files.load)
    paths, on_gpu = PathChooser(model, files.tokenizer, world), world.device.type != "cpu"
    paths.on_host(max_length=0)
    cast_weights(model, DTYPES[precision], world.device)
    prompts = [paths.ids * 4 + paths.ids[:length] for length in range(1, GROUPS + 1)]
    long_tokens = min(GPU_LONG_TOKENS if on_gpu else CPU_LONG_TOKENS, (files.max_positions or 2**20) - GPU_TOKENS)
    long_prompts = [paths.ids * (long_tokens // len(paths.ids))]

    def timed(kind: str, path: str, work: Callable[[], int]) -> Result:
        """Time `work`, which returns how many tokens it ran, after one warm-up call."""
        check = f"{kind}: {path}"
        if path in paths.failures:
            return Result(check, precision, "FAILED", note=paths.failures[path])
        speed, failure = None, None
        try:
            work()
            start = time.perf_counter()
            speed = work() / (time.perf_counter() - start)
        except Exception as error:  # the table is for a bug report, so continue
            failure = first_line(error)
        failure = world.first(failure)
        return Result(check, precision, "FAILED" if failure else "passed", speed, failure or "")

    yield timed("log-probs", "plain", partial(_score, model, prompts, packed=False))
    if model.packed:
        paths.check_packs()
        yield timed("log-probs", "packs", partial(_score, model, prompts, packed=True))
    else:  # the model is of a kind that packs do not serve
        yield Result("log-probs: packs", precision, "skipped", note=paths.failures["packs"])

    if model.packed and flash_attention.has_flash(world.device):
        yield timed("long log-probs", "tiles", partial(_score, model, long_prompts, packed=True))
        paths.check_flash()
        yield timed("long log-probs", "flash", partial(_score, model, long_prompts, packed=True))

    settings = SamplerSettings()
    yield timed("sampler", "padded", partial(_sample, model, prompts, settings))
    padded = paths.with_left_padding(settings)
    if padded.left_padding or model.packed:
        yield timed("sampler", "left_padding", partial(_sample, model, prompts, padded))
    else:  # some recurrent models are affected by their padding
        yield Result("sampler: left_padding", precision, "skipped", note=paths.failures["left_padding"])
    for path in (
        "paged",
        "decode_kernel",
        "fused_norms",
        "cuda_graphs",
        "compiled",
    ):  # each on top of those that passed
        if not (model.packed if path == "paged" else settings.paged):
            yield Result(f"sampler: {path}", precision, "skipped", note="it builds on a path that is not taken")
        elif path != "paged" and not on_gpu:
            yield Result(f"sampler: {path}", precision, "skipped", note="it is for GPUs")
        else:
            if path == "decode_kernel":
                yield timed("long sampler", "paged", partial(_sample, model, long_prompts, settings))
            settings = paths.with_path(path, settings)
            result = timed("sampler", path, partial(_sample, model, prompts, settings))
            lacks_compiler = path in ("decode_kernel", "compiled") and NO_COMPILER.search(result.note)
            yield result._replace(outcome="skipped") if lacks_compiler else result
            if path == "decode_kernel" and settings.decode_kernel:
                yield timed("long sampler", path, partial(_sample, model, long_prompts, settings))
    if on_gpu:
        passed = paths.can_be_deterministic()
        note = paths.failures.get("deterministic", "")
        yield Result("deterministic update", precision, "passed" if passed else "FAILED", note=note)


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
