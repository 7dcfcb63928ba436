"""How a trainer rank and a server's workers find each other, so that no one else can join their link.

torch's TCPStore admits any peer, and lists its keys to it. So each side has a store in its own memory, and the workers
exchange entries with the trainer at a secret path, which the trainer tells them in an authenticated request.
"""

import secrets
import socket
import threading
import xmlrpc.client
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from http.client import HTTPConnection, HTTPException
from socketserver import ThreadingMixIn
from typing import Any
from xmlrpc.server import SimpleXMLRPCRequestHandler, SimpleXMLRPCServer

import torch.distributed as dist

from grpo.runtime.network import family_of

MEETING_SECONDS, POLL_SECONDS = 30, 0.01
FAILURES = (OSError, HTTPException, xmlrpc.client.Error)

Entries = dict[str, bytes]


@dataclass(frozen=True)
class Meeting:
    """Where the workers find the sending rank, which is rank 0 of the group."""

    address: str
    port: int
    size: int
    backend: str
    timeout: float  # of one bucket
    secret: str = field(repr=False)


@contextmanager
def hosting(address: str, size: int, backend: str, timeout: float) -> Iterator[tuple[Meeting, dist.Store]]:
    """Open a meeting on one of this machine's addresses. Nothing listens once the context is left."""
    secret, store = secrets.token_hex(32), _new_store()

    def exchange(entries: Entries) -> Entries:
        _write(store, entries)
        return _read(store)

    class Handler(SimpleXMLRPCRequestHandler):
        rpc_paths = (f"/{secret}",)  # any other gets a 404, before its body is read

        def log_message(self, *_: Any) -> None:
            """Print nothing, since a line would hold the secret."""

    class Server(ThreadingMixIn, SimpleXMLRPCServer):
        address_family, request_queue_size, daemon_threads = family_of(address), socket.SOMAXCONN, True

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
    store, has_left = _new_store(), threading.Event()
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
