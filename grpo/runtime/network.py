"""Tell loopback from the network, and find the address at which another machine can reach this one."""

import ipaddress
import socket
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def is_loopback(host: str) -> bool:
    """Return whether the host is written as loopback. No name is resolved, since a hostname often resolves to that."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(host: str) -> str:
    """Return this machine's address on the route to a host. Connecting a UDP socket sends nothing."""
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def interface_towards(host: str) -> str | None:
    """Return the name of the network interface on the route to a host, or None if the route is missing or loopback."""
    with suppress(OSError):
        address = address_towards(host)
        if ipaddress.ip_address(address).is_loopback:
            return None
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                return name
    return None
