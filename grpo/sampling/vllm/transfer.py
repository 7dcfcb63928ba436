"""The two ways in which weights reach the servers. Each is called by all ranks, while the servers are paused."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from torch import Tensor

from grpo.errors import first_line
from grpo.runtime.hardware import is_out_of_memory
from grpo.runtime.network import address_towards
from grpo.runtime.world import World
from grpo.sampling.vllm.client import Client, Unavailable, run, start
from grpo.sampling.vllm.engine import Weights
from grpo.sampling.vllm.link import POLL_SECONDS, Link, Manifest, arrival, hosting
from grpo.sampling.vllm.worker import NO_FOLDER, Checksum, Status

MAX_BUCKET_BYTES = 2**29


class NoLink(Unavailable):
    """A server answers, but its workers and the sending rank cannot form a process group."""


@dataclass
class FolderTransfer:
    """Sends the weights through a new folder, which all ranks write with `publish`, and each server then reads."""

    clients: list[Client]  # of the servers that this rank feeds
    publish: Callable[[Weights], Path]
    temperature: float
    world: World
    interruptible: Callable[[], AbstractContextManager[None]]

    def send(self, weights: Weights, checksum: Checksum) -> None:
        folder = self.publish(weights)

        async def load(client: Client) -> None:
            statuses = await client.ask_workers("grpo_load_folder", folder, self.temperature, checksum)
            # A network file system may show the folder a little later, so this failure is retried.
            if any(status.get("error") == NO_FOLDER for status in statuses):
                raise Unavailable(f"{NO_FOLDER} {folder}. It must see output_dir at the same path")

        def load_all() -> None:
            with self.interruptible():
                for client in self.clients:
                    run(client.retrying(partial(load, client)))

        self.world.together(load_all)


@dataclass
class StreamTransfer:
    """Sends the weights through vLLM's weight-transfer API, a bucket at a time. Any failure raises Unavailable."""

    clients: list[Client]
    block_bytes: int  # no bucket is larger, unless it is a single tensor
    temperature: float
    world: World
    _links: dict[Client, Link] = field(default_factory=dict)

    def send(self, weights: Weights, checksum: Checksum) -> None:
        bucket: dict[str, Tensor] = {}
        size = 0
        self._for_each_server(self._begin)
        for name, tensor in weights:
            if size and size + tensor.nbytes > min(self.block_bytes, MAX_BUCKET_BYTES):
                self._for_each_server(partial(self._send_bucket, bucket))
                bucket = {}
                size = 0
            size += tensor.nbytes
            if self.clients:
                bucket[name] = tensor
        self._for_each_server(partial(self._send_bucket, bucket))
        self._for_each_server(partial(self._finish, checksum))

    def _for_each_server(self, work: Callable[[Client], None]) -> None:
        self.world.together(lambda: list(map(work, self.clients)))

    def _begin(self, client: Client) -> None:
        link = self._links.get(client)
        statuses: list[Status] = run(client.ask_workers("grpo_prepare_stream", link and link.meeting.port))
        if not all(status["is_linked"] for status in statuses):
            self._links[client] = self._connect(client, statuses[0]["device"])
            # Close the old link only now: a gloo broadcast that is under way ends when the workers let go of that link.
            if link:
                link.close()
        run(client.call("/start_weight_update", {}))

    def _send_bucket(self, bucket: dict[str, Tensor], client: Client) -> None:
        link = self._links[client]
        with _explaining(Unavailable):
            sending = link.start_sending(list(bucket.values()))
            try:
                manifest = Manifest.of(bucket, link.meeting.port)
                run(client.call("/update_weights", {"update_info": asdict(manifest)}))
                sending.wait()
            except BaseException:
                if link.meeting.backend == "nccl":  # NCCL's kernel would spin until aborted, and block the device
                    self._links.pop(client).close()
                raise

    def _finish(self, checksum: Checksum, client: Client) -> None:
        run(client.call("/finish_weight_update", {}))
        statuses = run(client.ask_workers("grpo_end_stream", self.temperature, checksum))
        if not all(status["is_linked"] for status in statuses):
            raise Unavailable("a worker has lost its link to the trainer")

    def _connect(self, client: Client, device_type: str) -> Link:
        """Host a meeting on the route to the server, and form the link with its workers there."""
        size = 1 + run(client.call("/get_world_size"))["world_size"]
        backend = "nccl" if device_type == self.world.device.type == "cuda" else "gloo"
        with _explaining(NoLink):
            address = address_towards(urlsplit(client.url).hostname or "")
            with hosting(address, size, backend, client.timeout) as (meeting, store):
                joining = start(client.call("/init_weight_transfer_engine", {"init_info": asdict(meeting)}))
                while not store.check([arrival(rank) for rank in range(1, size)]):
                    if joining.done():
                        joining.result()
                        raise NoLink(f"its workers cannot reach this machine at {address}, port {meeting.port}")
                    time.sleep(POLL_SECONDS)
                link = Link(store, meeting, 0, self.world.device)
                joining.result()
        return link


@contextmanager
def _explaining(kind: type[Unavailable]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:  # as gloo, NCCL and the store report a lost peer
        if is_out_of_memory(error):
            raise
        raise kind(first_line(error).rstrip(".")) from None
