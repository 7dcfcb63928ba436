"""A vLLM engine in this rank's own process. Only this module and plugin.py import vLLM."""

import gc
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from grpo.config.recipe import RunConfig
from grpo.config.sections import VllmConfig
from grpo.errors import GrpoError, InputError, SamplerError, first_line
from grpo.runtime.hardware import DTYPES, is_out_of_memory
from grpo.runtime.process import environment, on_leaving
from grpo.runtime.world import World
from grpo.sampling.vllm.engine import (
    ENGINE_OPTIONS,
    ENVIRONMENT_DEFAULTS,
    MAX_PROBE_LENGTH,
    VllmOutput,
    VllmRequest,
    Weights,
    version_options,
)
from grpo.sampling.vllm.worker import Checksum, check_statuses

ADVICE = "Set use_vllm to false to train with the built-in sampler."
MAX_SEQUENCES = 1024
BATCHED_TOKENS = 4096


class ColocatedEngine:
    """A `VllmEngine` in this process. All ranks create theirs together, since vLLM's start runs collectives."""

    def __init__(self, model_folder: Path, config: RunConfig, world: World) -> None:
        self.temperature = config.temperature
        self.sleeps = config.vllm_enable_sleep_mode
        self.world = world
        self._load_id = ""
        self._empty_cache()
        advice = f"If memory is the cause, change vllm_gpu_memory_utilization. {ADVICE}"
        with environment(_variables()), _explaining("start", advice):
            options = engine_options(model_folder, config, world) | config.vllm_engine_kwargs
            self._llm = _engine(json.dumps(options))
        self.sleep()

    def load(self, weights: Callable[[], Weights]) -> None:
        checksum = Checksum()
        tensors = checksum.of(weights())

        def load_and_check() -> str:
            try:
                with _explaining("load the weights"):
                    self._wake_up("weights")
                    statuses = self._llm.collective_rpc("grpo_load", args=(tensors, self.temperature))
            finally:
                for _ in tensors:  # if this rank has failed, the others still wait for it in each all-gather
                    pass
            with _explaining("wake up"):
                self._wake_up("kv_cache")
            return check_statuses(statuses, checksum, ADVICE)

        self._load_id = self.world.together(load_and_check)

    def complete(self, requests: Sequence[VllmRequest]) -> list[VllmOutput]:
        from vllm import SamplingParams

        # The salt keeps the prefix cache from serving what older weights computed.
        prompts = [{"prompt_token_ids": list(request.prompt_ids), "cache_salt": self._load_id} for request in requests]
        with _explaining("sample"):
            params = [SamplingParams(**request.options, detokenize="stop" in request.options) for request in requests]
            outputs = [request.outputs[0] for request in self._llm.generate(prompts, params, use_tqdm=False)]
        results = []
        for output in outputs:
            steps = zip(output.token_ids, output.logprobs, strict=True)
            results.append(VllmOutput(list(output.token_ids), [entries[token].logprob for token, entries in steps]))
        return results

    def sleep(self) -> bool:
        @_explaining("go to sleep", "Set vllm_enable_sleep_mode to false.")
        def free_memory() -> None:
            self._llm.sleep(level=2)  # this level keeps no copy on the host

        if self.sleeps:
            self.world.together(free_memory)
        return self.sleeps

    def _wake_up(self, part: str) -> None:
        if self.sleeps:
            self._empty_cache()
            self._llm.wake_up(tags=[part])

    def _empty_cache(self) -> None:
        """Release the memory that torch's allocator keeps for the trainer, since vLLM cannot use it."""
        if self.world.device.type != "cpu":
            torch.accelerator.empty_cache()


def engine_options(model_folder: Path, config: RunConfig, world: World) -> dict[str, Any]:
    """Return the engine's options for this job. vLLM's own limits are for serving, and reserve far more memory."""
    on_gpu = world.device.type != "cpu"
    length = max(config.max_length, MAX_PROBE_LENGTH)
    sequences = math.ceil(config.prompts_per_step / world.size) * config.num_generations + MAX_PROBE_LENGTH
    sequences = min(sequences, MAX_SEQUENCES)
    options = {
        "model": str(model_folder),
        "dtype": str(DTYPES[config.precision]).removeprefix("torch."),
        "max_model_len": length,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": min(BATCHED_TOKENS, sequences * length),
        "gpu_memory_utilization": config.vllm_gpu_memory_utilization,
        "enable_sleep_mode": config.vllm_enable_sleep_mode and on_gpu,  # a CPU's engine refuses it
        "enforce_eager": not (on_gpu and config.cuda_graphs),
        "trust_remote_code": config.trust_remote_code,
        "distributed_executor_backend": "external_launcher",
    }
    return options | version_options() | ENGINE_OPTIONS


def check_engine_kwargs(config: VllmConfig) -> None:
    """Refuse the options that have a setting of their own, or on which the weights' checks depend."""
    settings = {
        "model": "model", "dtype": "precision", "gpu_memory_utilization": "vllm_gpu_memory_utilization",
        "enable_sleep_mode": "vllm_enable_sleep_mode", "trust_remote_code": "trust_remote_code",
    }  # fmt: skip
    fixed = {*ENGINE_OPTIONS, "distributed_executor_backend", "tensor_parallel_size", "pipeline_parallel_size"}
    for key in config.vllm_engine_kwargs:
        if key in settings:
            raise InputError(f"vllm_engine_kwargs cannot set {key}. Use the setting {settings[key]}.")
        if key in fixed or key in ("data_parallel_size", "quantization"):
            raise InputError(f"vllm_engine_kwargs cannot set {key}: each engine must hold its rank's exact weights.")


def import_vllm() -> None:
    """Import vLLM. Call this early: vLLM keeps its optional imports' errors, whose frames pin callers' variables."""
    with environment(_variables()), _explaining("be imported"):
        from vllm import LLM  # noqa: F401


def _variables() -> dict[str, str]:
    # Without OMP_NUM_THREADS, vLLM would leave the process one thread, even for an offloaded optimizer.
    defaults = ENVIRONMENT_DEFAULTS | {"VLLM_LOGGING_LEVEL": "WARNING", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@cache
def _engine(options: str) -> Any:
    """Return an engine that lives as long as the process, so a later run with the same options, as JSON, reuses it."""
    from vllm import LLM

    llm = LLM(**json.loads(options))
    gc.unfreeze()  # vLLM has hidden every object from the GC, which could then never free the trainer's model
    on_leaving(llm.llm_engine.engine_core.shutdown)  # it destroys process groups, which is collective under NCCL
    return llm


@contextmanager
def _explaining(action: str, advice: str = ADVICE) -> Iterator[None]:
    try:
        yield
    except GrpoError:
        raise
    except Exception as error:  # vLLM's errors share no base class
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:600] or first_line(error)
        raise SamplerError(f"vLLM could not {action}: {reason}\n{advice}") from error
