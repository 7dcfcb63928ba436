"""All that a run asks of vLLM before it samples: its checks, its description, its memory and its construction."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from grpo.config.recipe import Config
from grpo.console import Console
from grpo.device.phases import phase
from grpo.distributed.network import is_loopback
from grpo.distributed.rendezvous import let_nccl_leave_the_machine
from grpo.distributed.world import World
from grpo.errors import InputError
from grpo.model.loading import ModelFiles
from grpo.numerics.guard import ForwardGuard
from grpo.sampling.vllm.client import Client
from grpo.sampling.vllm.colocated import ColocatedEngine, check_engine_kwargs, import_vllm
from grpo.sampling.vllm.engine import Weights, check_installation
from grpo.sampling.vllm.sampler import Policy, VllmSampler
from grpo.sampling.vllm.server import ServerEngine, check_server, served_name
from grpo.sampling.vllm.server_sampler import ServerSampler
from grpo.sampling.vllm.transfer import MAX_BUCKET_BYTES, FolderTransfer, StreamTransfer
from grpo.types import Ids

COLOCATED_KEYS = ("vllm_engine_kwargs", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode")
SERVER_KEYS = ("vllm_weight_transfer", "max_concurrent_rollouts")
NO_IMAGES = "vLLM cannot be shown images by this trainer. Set use_vllm to false: the built-in sampler takes them."


def describe(config: Config) -> str:
    """Say which sampler the run has."""
    if config.uses_server:
        ahead = ["", ", one step ahead", f", up to {config.steps_ahead} steps ahead"][min(config.steps_ahead, 2)]
        return f"vLLM at {', '.join(config.server_urls)}{ahead}"
    if config.colocates_vllm:
        return f"vLLM on each rank, with {config.vllm_gpu_memory_utilization:.0%} of its device's memory"
    is_configured = any(key.startswith("vllm_") for key in _changed(config))
    return "built in" + ("; the vllm_ settings have no effect without use_vllm" if is_configured else "")


def warnings(config: Config) -> list[str]:
    idle = {key: "with a server. Give vLLM's flags to `grpo serve`" for key in COLOCATED_KEYS if config.uses_server}
    idle |= {key: "without a server" for key in SERVER_KEYS if not config.uses_server}
    lines = [f"{key} has no effect {idle[key]}." for key in _changed(config) if key in idle]
    is_by_token = config.vllm_importance_sampling_correction and config.vllm_importance_sampling_mode.startswith(
        "token"
    )
    if config.steps_ahead > 1 and not is_by_token:
        lines.append(
            "Rollouts from older weights need a correction for each token, or the long ones are lost or biased. Set "
            "vllm_importance_sampling_mode to token_truncate, with vllm_importance_sampling_correction."
        )
    return lines


def check_model(config: Config, files: ModelFiles) -> None:
    """Raise if vLLM could not hold the model that the run trains."""
    if config.colocates_vllm:
        check_engine_kwargs(config)
    if config.use_vllm and files.quantization:
        raise InputError(
            f"vLLM would load {files.name} as {files.quantization}, and could not take the trained weights. Dequantize "
            "it with transformers, save that, and give the copy to both the trainer and vLLM."
        )
    if config.use_vllm and files.is_resized:
        raise InputError(
            f"The adapter {files.name} has added tokens, which the model that vLLM loads lacks. Merge it with peft, "
            "and train from the merged model, or turn use_vllm off."
        )


def prepare_machine(config: Config, world: World, console: Console) -> None:
    """Raise if the ranks need vLLM and cannot import it. Let them reach a server on another machine."""
    if config.uses_server and not all(is_loopback(urlsplit(url).hostname or "") for url in config.server_urls):
        let_nccl_leave_the_machine()
    if config.colocates_vllm:
        world.together(lambda: check_installation(world.device, console))
        world.together(import_vllm)


def check_servers(config: Config, files: ModelFiles, console: Console) -> None:
    """Wait for the run's servers, and raise if one does not fit it."""
    for client in _clients(config, console) if config.uses_server else ():
        check_server(client, served_name(files.stored_config, config.precision), config)


def sync_bytes(config: Config, block_bytes: int, largest_bytes: int) -> int:
    """Return what a sync holds on the device: a block, its copy in the files' layout, and a stream's bucket twice."""
    bucket = max(largest_bytes, min(block_bytes, MAX_BUCKET_BYTES)) if config.uses_server else 0
    return 2 * max(block_bytes, largest_bytes) + 2 * bucket


def make_sampler(
    config: Config,
    files: ModelFiles,
    policy: Policy,
    weights: Callable[[], Weights],
    guard: ForwardGuard,
    world: World,
    console: Console,
    *,
    probe_ids: Ids,
    block_bytes: int,
    publish: Callable[[Weights], Path],
    interruptible: Callable[[], AbstractContextManager[None]],
) -> VllmSampler:
    parts = (policy, weights, guard, probe_ids, config, world)
    if config.colocates_vllm:
        with phase("starting vLLM"):
            return VllmSampler(ColocatedEngine(files.weights_folder, config, world), *parts)
    clients = _clients(config, console)
    stream = StreamTransfer(world.shard(clients), block_bytes, config.temperature, world)
    folder = FolderTransfer(world.shard(clients), publish, config.temperature, world, interruptible)
    ways: dict[str, list[StreamTransfer | FolderTransfer]]
    ways = {"auto": [stream, folder], "stream": [stream], "folder": [folder]}
    name = served_name(files.stored_config, config.precision)
    return ServerSampler(ServerEngine(clients, name, ways[config.vllm_weight_transfer], world, interruptible), *parts)


def _clients(config: Config, console: Console) -> list[Client]:
    return list(map(partial(Client, timeout=config.vllm_server_timeout, console=console), config.server_urls))


def _changed(config: Config) -> list[str]:
    return [key for key in config.given() if getattr(config, key) != Config.model_fields[key].default]
