"""Where the ranks meet. Ranks exchange pickles, so when all are on one machine they listen only on loopback."""

import errno
import os
import socket
from datetime import timedelta

import torch.distributed as dist

from grpo.errors import InputError
from grpo.runtime.network import LOOPBACK, LOOPBACK_INTERFACES, is_loopback

NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
# This variable marks that the trainer has set NCCL_INTERFACE, and not the user.
KEEPS_NCCL_LOCAL = "GRPO_KEEPS_NCCL_LOCAL"


def is_on_one_machine() -> bool:
    """Return whether all ranks run here. Without a launcher there is one rank."""
    size = os.environ.get("WORLD_SIZE", "1")
    local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    if size == "1" or local_size:
        return size in ("1", local_size)
    return is_loopback(os.environ.get("MASTER_ADDR", ""))


def loopback_variables() -> dict[str, str]:
    """Return the variables that keep gloo and NCCL on loopback, except for those that the user has set."""
    if not is_on_one_machine():
        return {}
    variables = {name: value for name, value in LOOPBACK_INTERFACES.items() if name not in os.environ}
    if NCCL_INTERFACE in variables:
        variables[KEEPS_NCCL_LOCAL] = "1"
    return variables


def let_nccl_leave_the_machine() -> None:
    """Let NCCL reach a server elsewhere. Call this before its first collective, since it chooses an interface once."""
    if os.environ.pop(KEEPS_NCCL_LOCAL, None):
        del os.environ[NCCL_INTERFACE]


def make_store(rank: int, size: int, timeout: timedelta) -> dist.Store | None:
    """Return the store in which the ranks find each other, or None to use the launcher's address as torch does."""
    if size == 1:
        return dist.HashStore()
    if not is_on_one_machine() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    port = int(os.environ["MASTER_PORT"])
    if rank > 0:
        return dist.TCPStore(LOOPBACK, port, size, timeout=timeout)
    try:
        listener = socket.create_server((LOOPBACK, port))  # torch's own socket would listen on every interface
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise port_in_use() from None
    return dist.TCPStore(LOOPBACK, port, size, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


def port_in_use() -> InputError:
    port = int(os.environ["MASTER_PORT"])
    return InputError(
        f"Port {port}, on which the ranks meet, is in use, perhaps by another run. Give the launcher another one, "
        f"before the script's name: --master_port {port + 1}"
    )
