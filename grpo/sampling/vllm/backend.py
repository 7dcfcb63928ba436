"""How vLLM joins a run: as an engine on each rank, or as servers."""

from urllib.parse import urlsplit

from grpo.console import Console
from grpo.errors import InputError
from grpo.model.loading import ModelFiles
from grpo.runtime.network import is_loopback
from grpo.runtime.phases import phase
from grpo.runtime.rendezvous import let_nccl_leave_the_machine
from grpo.runtime.world import World
from grpo.sampling.backend import Backend, Policy, SamplerMemory
from grpo.sampling.vllm.client import Client
from grpo.sampling.vllm.colocated import ColocatedEngine, check_engine_kwargs, import_vllm
from grpo.sampling.vllm.engine import check_installation
from grpo.sampling.vllm.sampler import ServerSampler, VllmSampler
from grpo.sampling.vllm.server import ServerEngine, check_server, served_name
from grpo.sampling.vllm.transfer import MAX_BUCKET_BYTES, FolderTransfer, StreamTransfer

COLOCATED_KEYS = ("vllm_engine_kwargs", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode")
SERVER_KEYS = ("vllm_weight_transfer", "max_concurrent_rollouts")


class VllmBackend(Backend):
    """What both ways of running vLLM share."""

    name = "vLLM"
    runs_the_policy = False
    image_refusal = (
        "vLLM cannot be shown images by this trainer. Set use_vllm to false: the built-in sampler takes them."
    )

    def check_model(self, files: ModelFiles) -> None:
        if files.quantization:
            raise InputError(
                f"vLLM would load {files.name} as {files.quantization}, and could not take the trained weights. "
                "Dequantize it with transformers, save that, and give the copy to both the trainer and vLLM."
            )
        if files.is_resized:
            raise InputError(
                f"The adapter {files.name} has added tokens, which the model that vLLM loads lacks. Merge it with "
                "peft, and train from the merged model, or turn use_vllm off."
            )


class ColocatedBackend(VllmBackend):
    """An engine on each rank's own device."""

    def build(self, policy: Policy) -> VllmSampler:
        with phase("starting vLLM"):
            return VllmSampler(ColocatedEngine(policy.files.weights_folder, policy.config, policy.world), policy)

    def describe(self) -> str:
        return f"vLLM on each rank, with {self.config.vllm_gpu_memory_utilization:.0%} of its device's memory"

    def warnings(self) -> list[str]:
        return [f"{key} has no effect without a server." for key in self.config.changed_keys() if key in SERVER_KEYS]

    def check_machine(self, world: World, console: Console) -> None:
        world.together(lambda: check_installation(world.device, console))

    def prepare_machine(self, world: World, console: Console) -> None:
        self.check_machine(world, console)
        world.together(import_vllm)

    def check_model(self, files: ModelFiles) -> None:
        check_engine_kwargs(self.config)
        super().check_model(files)

    def memory(self, device_bytes: float, block_bytes: int, largest_bytes: int, *, is_gpu: bool) -> SamplerMemory:
        engine = self.config.vllm_gpu_memory_utilization * device_bytes
        sync = _sync_bytes(block_bytes, largest_bytes)
        if self.config.vllm_enable_sleep_mode and is_gpu:
            return SamplerMemory(sampling=engine + sync)
        return SamplerMemory(held=engine, sampling=sync)


class ServerBackend(VllmBackend):
    """Servers that `grpo serve` has started, which all ranks share."""

    is_concurrent = True

    def build(self, policy: Policy) -> ServerSampler:
        config, world = policy.config, policy.world
        clients = self._clients(policy.console)
        stream = StreamTransfer(world.shard(clients), policy.block_bytes, config.temperature, world)
        folder = FolderTransfer(world.shard(clients), policy.publish, config.temperature, world, policy.interruptible)
        transfers: list[StreamTransfer | FolderTransfer] = [
            stream if config.vllm_weight_transfer == "stream" else folder
        ]
        if config.falls_back_to_folder:
            transfers.append(folder)
        name = served_name(policy.files.stored_config, config.precision)
        return ServerSampler(ServerEngine(clients, name, transfers, world, policy.interruptible), policy)

    def describe(self) -> str:
        return f"vLLM at {', '.join(self.config.server_urls)}{self.describe_staleness()}"

    def warnings(self) -> list[str]:
        config = self.config
        idle = [key for key in config.changed_keys() if key in COLOCATED_KEYS]
        lines = [f"{key} has no effect with a server. Give vLLM's flags to `grpo serve`." for key in idle]
        return lines + super().warnings()

    def prepare_machine(self, world: World, console: Console) -> None:
        if not all(is_loopback(urlsplit(url).hostname or "") for url in self.config.server_urls):
            let_nccl_leave_the_machine()

    def wait_until_ready(self, files: ModelFiles, console: Console) -> None:
        for client in self._clients(console):
            check_server(client, served_name(files.stored_config, self.config.precision), self.config)

    def memory(self, device_bytes: float, block_bytes: int, largest_bytes: int, *, is_gpu: bool) -> SamplerMemory:
        bucket = max(largest_bytes, min(block_bytes, MAX_BUCKET_BYTES))  # a stream holds two at a time
        return SamplerMemory(sampling=_sync_bytes(block_bytes, largest_bytes) + 2 * bucket)

    def _clients(self, console: Console) -> list[Client]:
        return [Client(url, self.config.vllm_server_timeout, console) for url in self.config.server_urls]


def _sync_bytes(block_bytes: int, largest_bytes: int) -> int:
    """Return what a sync holds on the device: a block, and its copy in the layout of the model's files."""
    return 2 * max(block_bytes, largest_bytes)
