"""What the sampler needs of vLLM, in this process or behind a server, and what vLLM needs in order to run."""

from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any, NamedTuple, Protocol

import torch
from packaging.version import Version
from torch import Tensor

from grpo.errors import InputError
from grpo.types import Ids

TESTED_VERSION, LEAST_CAPABILITY = "0.32", (7, 5)
ENGINE_OPTIONS = {
    # Random weights to start with: if a sync misses a tensor, the first check shows it.
    "load_format": "dummy",
    # Reloading the embeddings leaves a tied output layer stale, so that is sent as a tensor of its own.
    "hf_overrides": {"tie_word_embeddings": False},
    # Before top-k and top-p, as the trainer's are. The worker has applied the temperature by then.
    "logprobs_mode": "raw_logprobs",
    "worker_extension_cls": "grpo.sampling.vllm.worker.WorkerExtension",
    "generation_config": "vllm",  # not the model's own defaults, such as a repetition penalty
}
ENVIRONMENT_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1"}

Weights = Iterable[tuple[str, Tensor]]  # under their names in the model's files. Walking them is collective


class Job(NamedTuple):
    """One sequence to sample. `options` are vLLM's sampling parameters, whose names its server shares."""

    prompt_ids: Ids
    options: dict[str, Any]


class Drawn(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]  # NaN where the logits were not finite


class VllmEngine(Protocol):
    def load(self, weights: Weights) -> None:
        """All ranks call it together. Raises WrongWeights unless vLLM has read exactly these."""

    def complete(self, jobs: Sequence[Job]) -> list[Drawn]:
        """It holds no collective."""

    def sleep(self) -> bool:
        """All ranks free their device until the next `load`, if the run asks for that. Returns whether they did."""


def check_installation(device: torch.device) -> str | None:
    """Raises if vLLM cannot run here. Returns a warning if it is a version that has not been tested."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < LEAST_CAPABILITY:
        raise InputError(
            f"vLLM does not support the {torch.cuda.get_device_name(device)}: it needs compute capability 7.5, and "
            f"this card has {capability[0]}.{capability[1]}. Set use_vllm to false, or serve from a newer card."
        )
    install = f'Install the tested one with `pip install "vllm=={TESTED_VERSION}.*"`'
    try:
        version = Version(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        raise InputError(f"vLLM is not installed. {install}, or train with the built-in sampler.") from None
    if version < Version(TESTED_VERSION):
        raise InputError(f"vLLM {version} is too old. {install}.")
    if f"{version.major}.{version.minor}" != TESTED_VERSION:
        return (
            f"vLLM {version} has not been tested with this trainer. Every sync is still checked. {install} if it fails."
        )
    return None
