"""vLLM engines behind one or more servers, which `grpo serve` has started."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import xxhash

from grpo.config.recipe import Config
from grpo.errors import InputError, SamplerError
from grpo.runtime.world import World
from grpo.sampling.protocol import WeightsLost
from grpo.sampling.vllm.client import Client, Unavailable, run
from grpo.sampling.vllm.engine import VllmOutput, VllmRequest, Weights
from grpo.sampling.vllm.transfer import FolderTransfer, NoLink, StreamTransfer
from grpo.sampling.vllm.worker import Checksum, Status, check_statuses

ADVICE = "Restart the server, and see that it serves no other run."
# Two copies of one model may differ in these keys of config.json.
INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")
MIN_ATTEMPTS = 2  # of a transfer, however long each takes to fail


def served_name(model_config: dict[str, Any], precision: str) -> str:
    """Return the name under which a server offers its model, such as `grpo-bf16-5f1c...`. Every request carries it."""
    essentials = {key: value for key, value in model_config.items() if key not in INCIDENTAL_KEYS}
    return f"grpo-{precision}-{xxhash.xxh3_64_hexdigest(json.dumps(essentials, sort_keys=True).encode())}"


def check_server(client: Client, name: str, config: Config) -> None:
    """Wait for the server, and refuse one that cannot serve this run. `name` is the run's `served_name`."""
    models = run(client.retrying(partial(client.call, "/v1/models")))
    card = models["data"][0]
    length = config.max_length
    command = f"grpo serve --model {config.model} --precision {config.precision}"
    if not card["id"].startswith("grpo-"):
        problem = "was not started by `grpo serve`, so it cannot take the trainer's weights"
    elif card["id"].split("-")[-1] != name.split("-")[-1]:
        problem = f"has another model, {card['root']}"
    elif card["id"] != name:
        problem = f"computes in {card['id'].split('-')[1]}, and this run in {config.precision}"
    elif card["max_model_len"] < length:
        problem = f"takes {card['max_model_len']} tokens, and max_prompt_length and max_completion_length make {length}"
        command += f" --max-model-len {length}"
    else:
        return
    raise InputError(f"The server at {client.url} {problem}. Start it as: {command}")


@dataclass
class ServerEngine:
    """A `VllmEngine` on servers. The ranks share the work of sending them weights, and each rank samples from all."""

    clients: list[Client]
    name: str
    transfers: list[StreamTransfer | FolderTransfer]  # a second transfer takes over if the first can never connect
    world: World
    interruptible: Callable[[], AbstractContextManager[None]]
    boot_ids: dict[str, str] = field(default_factory=dict)  # by URL, for the servers that hold the weights
    _load_id: str = ""
    _checksum: Checksum = field(default_factory=Checksum)

    def load(self, weights: Callable[[], Weights]) -> None:
        """Pause the servers, send the weights, and let them go on. Open requests keep their KV cache."""
        with ExitStack() as excuses:
            for client in self.clients:
                excuses.enter_context(client.excusing_silence())
            self._load_patiently(weights)

    def _load_patiently(self, weights: Callable[[], Weights]) -> None:
        give_up_at = 0.0
        attempts = 0
        console = self.clients[0].console
        while failure := self._try_to_load(weights):
            attempts += 1
            give_up_at = give_up_at or time.monotonic() + self.clients[0].timeout
            if isinstance(failure, NoLink) and self.transfers[1:]:
                console.warn(f"The weights cannot be streamed: {failure}. They go through the run folder.")
                del self.transfers[0]
            elif attempts >= MIN_ATTEMPTS and self.world.gather(time.monotonic() > give_up_at)[0]:
                raise SamplerError(
                    f"The weights could not be sent to vLLM in {attempts} attempts: {failure}. See the server's log. "
                    "If it can see output_dir, you can also set vllm_weight_transfer to folder."
                )
            elif attempts == 1:
                console.say(f"A transfer of weights to vLLM broke off: {failure}. It is sent again.")
        del self.transfers[1:]

    async def sample(self, request: VllmRequest, server: int | None = None) -> VllmOutput:
        """Run one request. A group's requests all go to one server, whose prefix cache then holds their prompt once."""
        if server is None:
            server = request.draw % len(self.clients)
        client = self.clients[server]
        is_retry = False

        async def attempt() -> VllmOutput:
            nonlocal is_retry
            if is_retry:
                self._check_boot_id(client, await client.ask_workers("grpo_report"))
            is_retry = True
            # The salt keeps the prefix cache from serving what older weights computed.
            own = {"model": self.name, "cache_salt": self._load_id, "priority": request.draw}
            return await client.complete({"prompt": request.prompt_ids} | request.options | own)

        return await client.retrying(attempt)

    def complete(self, requests: Sequence[VllmRequest], server: int | None = None) -> list[VllmOutput]:
        return run(_all([partial(self.sample, request, server) for request in requests]))

    def check_weights(self) -> None:
        """Raise unless every server has held this run's weights since they were sent."""
        for client in self.clients:
            statuses = run(client.retrying(partial(client.ask_workers, "grpo_report")))
            self._check_boot_id(client, statuses)
            check_statuses(statuses, self._checksum, ADVICE)

    def sleep(self) -> bool:
        return False

    def _try_to_load(self, weights: Callable[[], Weights]) -> Unavailable | None:
        async def pause(client: Client) -> None:
            await client.call("/pause?mode=keep&clear_cache=false", {})

        async def resume(client: Client) -> tuple[str, str, str]:
            """Return the server's URL, its boot id and the id of this load."""
            statuses = await client.ask_workers("grpo_report")
            if "checksum" not in statuses[0] and "error" not in statuses[0]:
                return client.url, "", ""  # the server has just restarted, which the next check finds
            load_id = check_statuses(statuses, self._checksum, ADVICE)
            await client.call("/resume", {})
            return client.url, statuses[0]["life"], load_id

        self._checksum = Checksum()
        self._on_own_servers(pause)
        try:
            self.transfers[0].send(self._checksum.of(weights()), self._checksum)
        except Unavailable as failure:
            return failure
        reports = self.world.merge(self._on_own_servers(resume))
        # A known boot id stays: a server that has restarted since may have drawn tokens from its random weights.
        self.boot_ids = {url: boot_id for url, boot_id, _ in reports} | self.boot_ids
        self._load_id = reports[0][2] or "lost"  # vLLM refuses an empty salt
        return None

    def _on_own_servers(self, work: Callable[[Client], Awaitable[Any]]) -> list[Any]:
        def on_each() -> list[Any]:
            with self.interruptible():
                own = self.world.shard(self.clients)
                return run(_all([partial(client.retrying, partial(work, client)) for client in own]))

        return self.world.together(on_each)

    def _check_boot_id(self, client: Client, statuses: list[Status]) -> None:
        boot_id = statuses[0]["life"]
        if boot_id != self.boot_ids.get(client.url, boot_id):
            raise WeightsLost(f"The vLLM server at {client.url} has restarted")


async def _all(works: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the coroutine functions concurrently. If one fails, cancel the others."""
    tasks = [asyncio.ensure_future(work()) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
