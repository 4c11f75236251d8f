"""Hosts, ports and listening sockets."""

import ipaddress
import os
import socket

import psutil

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

WILDCARD_HOSTS = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.removeprefix("[").removesuffix("]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """A listening TCP socket. Port 0 picks a free one."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::")
    except (socket.gaierror, UnicodeError) as error:
        raise StartError(f"cannot listen on {host!r}: it is not an address or a known host name") from error
    except OSError as error:
        raise StartError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from error


def advertised_host(settings: Settings) -> str:
    """Where peers reach this process."""
    if settings.advertise_host:
        return settings.advertise_host
    if settings.host not in WILDCARD_HOSTS:
        return settings.host
    if not settings.etcd:
        return "127.0.0.1"  # the run directory joins the processes of one machine
    families = [socket.AF_INET] if settings.host == "0.0.0.0" else [socket.AF_INET6, socket.AF_INET]
    return _outward_host(families)


def _outward_host(families: list[socket.AddressFamily]) -> str:
    """The first address of a running interface that is neither loopback nor link-local."""
    running = {name for name, status in psutil.net_if_stats().items() if status.isup}
    entries = [entry for name, entries in psutil.net_if_addrs().items() if name in running for entry in entries]
    for family in families:
        for entry in entries:
            if entry.family == family and not entry.address.startswith(("127.", "169.254.", "::1", "fe80:")):
                return entry.address
    return "127.0.0.1"
