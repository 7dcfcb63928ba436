"""The link: a process group of one trainer rank and one server's workers, over which the weights are sent.

A link is separate from both sides' own process groups. It uses NCCL between GPUs, and gloo otherwise.

The two sides find each other in a meeting that no one else can join. torch's TCPStore admits any peer, and lists its
keys to that peer. So each side has a store in its own memory, and the workers exchange entries with the trainer at a
secret path, which the trainer tells them in an authenticated request.
"""

import math
import secrets
import socket
import threading
import xmlrpc.client
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from http.client import HTTPConnection, HTTPException
from socketserver import ThreadingMixIn
from typing import Any, Self
from xmlrpc.server import SimpleXMLRPCRequestHandler, SimpleXMLRPCServer

import torch
import torch.distributed as dist
from torch import Tensor

from grpo.runtime.network import address_towards, family_of
from grpo.runtime.process import environment

# By default, NCCL's watchdog ends the process when a peer is lost. With these, the wait raises.
NCCL_ENVIRONMENT = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

MEETING_SECONDS = 30
POLL_SECONDS = 0.01
FAILURES = (OSError, HTTPException, xmlrpc.client.Error)

Entries = dict[str, bytes]


@dataclass(frozen=True)
class Meeting:
    """Where the workers find the sending rank, which is rank 0 of the group."""

    address: str
    port: int
    size: int
    backend: str
    timeout: float  # the seconds that one bucket may take
    secret: str = field(repr=False)


@contextmanager
def hosting(address: str, size: int, backend: str, timeout: float) -> Iterator[tuple[Meeting, dist.Store]]:
    """Open a meeting on one of this machine's addresses. Nothing listens once the context is left."""
    secret = secrets.token_hex(32)
    store = _new_store()

    def exchange(entries: Entries) -> Entries:
        _write(store, entries)
        return _read(store)

    class Handler(SimpleXMLRPCRequestHandler):
        rpc_paths = (f"/{secret}",)  # a request for any other path gets a 404, before its body is read

        def log_message(self, *_: Any) -> None:
            """Print nothing, since a line would hold the secret."""

    class Server(ThreadingMixIn, SimpleXMLRPCServer):
        address_family = family_of(address)
        request_queue_size = socket.SOMAXCONN
        daemon_threads = True

    with Server((address, 0), Handler, use_builtin_types=True) as server:
        server.register_function(exchange)  # type: ignore[arg-type]
        threading.Thread(target=server.serve_forever, args=[POLL_SECONDS], daemon=True).start()
        try:
            yield Meeting(address, server.socket.getsockname()[1], size, backend, timeout, secret), store
        finally:
            server.shutdown()


@contextmanager
def attending(meeting: Meeting, rank: int) -> Iterator[dist.Store]:
    """Yield a worker's store, which mirrors the host's meanwhile. Raise one of FAILURES if the host is out of reach."""
    store = _new_store()
    has_left = threading.Event()
    seconds = min(MEETING_SECONDS, meeting.timeout / 4)  # so that the trainer hears of a failure

    class Transport(xmlrpc.client.Transport):
        def make_connection(self, host: Any) -> HTTPConnection:
            return HTTPConnection(meeting.address, meeting.port, timeout=seconds)

    host: Any = xmlrpc.client.ServerProxy(f"http://trainer/{meeting.secret}", Transport(use_builtin_types=True))

    def exchange() -> None:
        _write(store, host.exchange(_read(store)))

    def keep_exchanging() -> None:
        while not has_left.wait(POLL_SECONDS):
            with suppress(*FAILURES):  # the wait for an entry then times out
                exchange()

    store.set_timeout(timedelta(seconds=seconds))
    store.set(arrival(rank), "")
    exchange()
    threading.Thread(target=keep_exchanging, daemon=True).start()
    try:
        yield store
    finally:
        has_left.set()


def arrival(rank: int) -> str:
    """Return the entry by which a worker says that it has come."""
    return f"worker {rank}"


def _new_store() -> dist.Store:
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=MEETING_SECONDS))
    return store


def _read(store: dist.Store) -> Entries:
    return {key: store.get(key) for key in store.list_keys()}


def _write(store: dist.Store, entries: Entries) -> None:
    """Add the entries. gloo and NCCL write each only once, so the order of the exchanges does not matter."""
    for key, value in entries.items():
        store.set(key, value)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Manifest:
    """The tensors in one bucket, in order."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    port: int  # the port of the link's meeting, so that a late request cannot take a newer link's bucket

    @classmethod
    def of(cls, bucket: dict[str, Tensor], port: int) -> Self:
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
        return cls(list(bucket), dtypes, [list(tensor.shape) for tensor in bucket.values()], port)


class Link:
    """One end of a link. All ends are created at once. A wait raises RuntimeError after the meeting's timeout."""

    def __init__(self, store: dist.Store, meeting: Meeting, rank: int, device: torch.device) -> None:
        self.meeting = meeting
        self._timeout = timedelta(seconds=meeting.timeout)
        self._device = device if meeting.backend == "nccl" else torch.device("cpu")
        if meeting.backend == "nccl":
            options: Any = dist.ProcessGroupNCCL.Options()
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_towards(meeting.address))]
        options._timeout = self._timeout
        with environment(NCCL_ENVIRONMENT):
            kind: Any = dist.ProcessGroupNCCL if meeting.backend == "nccl" else dist.ProcessGroupGloo
            self._group = kind(store, rank, meeting.size, options)
        self._broadcast(torch.zeros(1, device=self._device)).wait(self._timeout)  # NCCL connects on first use

    def start_sending(self, tensors: Sequence[Tensor]) -> dist.Work:
        return self._broadcast(torch.cat([tensor.to(self._device).reshape(-1).view(torch.uint8) for tensor in tensors]))

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        dtypes = [getattr(torch, name) for name in manifest.dtypes]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(manifest.shapes, dtypes, strict=True)]
        bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._broadcast(bucket).wait(self._timeout)
        parts = zip(manifest.names, bucket.split(sizes), dtypes, manifest.shapes, strict=True)
        # A tensor's copy is aligned, and vLLM may keep that copy without keeping the whole bucket.
        return ((name, part.clone().view(dtype).view(shape)) for name, part, dtype, shape in parts)

    def close(self) -> None:
        self._group.abort()

    def _broadcast(self, tensor: Tensor) -> dist.Work:
        return self._group.broadcast([tensor], dist.BroadcastOptions())
