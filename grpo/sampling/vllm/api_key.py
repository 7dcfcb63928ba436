"""A server's API key, for the server and for the trainer. Whoever has the key can run code on the server.

The user sets it as VLLM_API_KEY. Failing that, a server on loopback makes a new one each time it starts, and the
trainer reads it from a file that only the user can read.
"""

import hmac
import os
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from grpo.errors import InputError
from grpo.keys import make_key, read_key
from grpo.runtime.network import family_of, is_loopback

VARIABLE = "VLLM_API_KEY"


def server_key(host: str, port: int, given: str | None = None) -> str:
    """Return the key that a server on this address must require."""
    key = (given or "").strip() or _from_environment()
    if key:
        return key
    if not is_loopback(host):
        raise InputError(
            f"Anyone who can reach {host} could run code on this machine, so the server needs a key. Set {VARIABLE} "
            "to a long random text, here and for the trainer. Or leave out --host, to listen on loopback."
        )
    try:
        socket.create_server((host, port), family=family_of(host)).close()
    except OSError as error:  # a server that already runs there must keep its key
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None
    return make_key(_name(port), replaces=True)


def client_key(url: str) -> str | None:
    """Return the key to send to a server. A key that a local server has made is sent only to loopback."""
    address = urlsplit(url)
    key = _from_environment()
    if key:
        return key
    return read_key(_name(address.port or 80)) if is_loopback(address.hostname or "") else None


def is_admitted(path: str, authorization: str | None, keys: Iterable[str | None]) -> bool:
    """Return whether a server may answer a request. A server without a key answers only `/health`."""
    sent = (authorization or "").encode()
    return path == "/health" or any(hmac.compare_digest(sent, f"Bearer {key}".encode()) for key in keys if key)


def _from_environment() -> str:
    return os.environ.get(VARIABLE, "").strip()


def _name(port: int) -> str:
    return f"server-{socket.gethostname()}-{port}"  # a cluster's machines share the user's home
