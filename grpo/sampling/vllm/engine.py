"""What the sampler needs of vLLM, in this process or behind a server, and what vLLM needs in order to run."""

from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from typing import Any, NamedTuple, Protocol

import torch
from packaging.version import Version
from torch import Tensor

from grpo.console import Console
from grpo.errors import InputError
from grpo.types import Ids

TESTED_VERSION = "0.32"
NEWEST_VERSION = "0.36"  # the newest release whose source has been read against this package
MIN_CAPABILITY = (7, 5)
MAX_PROBE_LENGTH = 16  # the most tokens of the text that checks an engine's weights
TRANSFER_BACKEND = "grpo"
ENGINE_OPTIONS = {
    # Random weights to start with: if a sync misses a tensor, the first check shows it.
    "load_format": "dummy",
    # With tied weights, reloading the embeddings leaves the output layer stale, so it is sent as a separate tensor.
    "hf_overrides": {"tie_word_embeddings": False},
    # Log-probs before top-k and top-p, like the trainer's. The worker has applied the temperature by then.
    "logprobs_mode": "raw_logprobs",
    "worker_extension_cls": "grpo.sampling.vllm.plugin.WorkerExtension",
    "generation_config": "vllm",  # not the model's own defaults, such as a repetition penalty
    "language_model_only": True,  # a vision tower would be loaded and profiled for nothing
}
SERVER_OPTIONS = ENGINE_OPTIONS | {
    "weight_transfer_config": {"backend": TRANSFER_BACKEND},
    "scheduling_policy": "priority",  # probes and the oldest groups go first
    "middleware": "grpo.sampling.vllm.plugin.EveryRouteNeedsTheKey",
}
ENVIRONMENT_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1"}

Weights = Iterable[tuple[str, Tensor]]  # named as in the model's files. All ranks must iterate together


class VllmRequest(NamedTuple):
    """One sequence to sample. `options` are vLLM's sampling parameters, whose names its server shares."""

    prompt_ids: Ids
    options: dict[str, Any]
    draw: int = 0


class VllmOutput(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]  # NaN where the logits were not finite


class VllmEngine(Protocol):
    def load(self, weights: Callable[[], Weights]) -> None:
        """Load the weights, on all ranks together. Raise WrongWeights unless vLLM has read exactly these."""

    def complete(self, requests: Sequence[VllmRequest]) -> list[VllmOutput]:
        """Return an output for each request, in order. It runs no collective."""

    def sleep(self) -> bool:
        """Free every rank's device until the next `load`, if the run asks for that. Return whether it was freed."""


def installed_version() -> Version:
    release = Version(metadata.version("vllm")).release
    return Version(".".join(map(str, release[:2])))


def version_options() -> dict[str, Any]:
    """Return the options that only newer releases know."""
    # That cache takes the whole card, which leaves no room for a weight sync, or for a colocated trainer.
    return {"enable_extensible_kv_cache": False} if installed_version() >= Version("0.34") else {}


def check_installation(device: torch.device, console: Console) -> None:
    """Raise if vLLM cannot run here. Warn if it is newer than this trainer knows."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    if capability and capability < MIN_CAPABILITY:
        raise InputError(
            f"vLLM does not support the {torch.cuda.get_device_name(device)}: it needs compute capability 7.5, and "
            f"this card has {capability[0]}.{capability[1]}. Set use_vllm to false, or serve from a newer card."
        )
    install = f'Install one with `pip install "vllm>={TESTED_VERSION},<={NEWEST_VERSION}"`'
    try:
        version = installed_version()
    except metadata.PackageNotFoundError:
        raise InputError(f"vLLM is not installed. {install}, or train with the built-in sampler.") from None
    if version < Version(TESTED_VERSION):
        raise InputError(f"vLLM {version} is too old. {install}.")
    if version > Version(NEWEST_VERSION):
        console.warn(
            f"vLLM {version} is newer than this trainer knows. Every sync is still checked. {install} if it fails."
        )
