"""A private network whose links can be cut: a namespace for each part, joined by a bridge in a namespace of its own.

A cut drops packets without a word, as a failed switch does. Nothing is added to the host's own network.
"""

import ctypes
import ipaddress
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from baton.cluster.errors import StartError

CLONE_NEWNET = 0x40000000
SUBNET = ipaddress.ip_network("10.0.0.0/16")
# The bridge's own namespace, which is never cut off.
HUB = "hub"


class Network:
    """Places are named by their parts, and those names also name the bridge's ports."""

    def __init__(self, places: Iterable[str]) -> None:
        self.hosts = {place: str(host) for place, host in zip([HUB, *places], SUBNET.hosts(), strict=False)}
        self._prefix = f"baton-{os.getpid()}-{secrets.token_hex(2)}"

    @contextmanager
    def built(self) -> Iterator[None]:
        """Meanwhile the calling thread lives in the hub."""
        if os.geteuid() != 0 or not shutil.which("ip"):
            raise StartError("the faults cut and cut-kv need root and iproute2's `ip`; leave them out of --kinds")
        with ExitStack() as undo:
            for place, host in self.hosts.items():
                _ip("netns", "add", self._namespace(place))
                undo.callback(_ip, "netns", "delete", self._namespace(place))
                self._wire(place, host)
            with self.inside(HUB):
                yield

    @contextmanager
    def inside(self, place: str) -> Iterator[None]:
        """Sockets and children that this thread makes meanwhile belong to `place`."""
        with open("/proc/thread-self/ns/net") as before, open(f"/var/run/netns/{self._namespace(place)}") as there:
            _enter(there.fileno())
            try:
                yield
            finally:
                _enter(before.fileno())

    @contextmanager
    def cut_off(self, place: str) -> Iterator[None]:
        self._link(HUB, f"set dev {place} nomaster")
        yield
        self._link(HUB, f"set dev {place} master eth0")

    @contextmanager
    def cut_between(self, places: list[str]) -> Iterator[None]:
        """They lose each other, and still reach everyone else."""
        for place in places:
            self._link(HUB, f"set dev {place} type bridge_slave isolated on")
        yield
        for place in places:
            self._link(HUB, f"set dev {place} type bridge_slave isolated off")

    def _wire(self, place: str, host: str) -> None:
        if place == HUB:
            # Without an address of its own a bridge borrows a port's, and changes it when that port is cut.
            self._link(HUB, "add name eth0 address 02:00:00:00:00:01 type bridge")
        else:
            self._link(HUB, f"add name {place} type veth peer name eth0 netns {self._namespace(place)}")
            self._link(HUB, f"set dev {place} master eth0 up")
        _ip("-n", self._namespace(place), "address", "add", f"{host}/{SUBNET.prefixlen}", "dev", "eth0")
        self._link(place, "set dev eth0 up")
        self._link(place, "set dev lo up")

    def _link(self, place: str, command: str) -> None:
        _ip("-n", self._namespace(place), "link", *command.split())

    def _namespace(self, place: str) -> str:
        return f"{self._prefix}-{place}"


def _ip(*arguments: str) -> None:
    # In a session of its own, so that Ctrl-C cannot stop it halfway.
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise StartError(
            f"the faults cut and cut-kv need `ip {' '.join(arguments)}`, which said: {done.stderr.strip()}"
        )


def _enter(namespace_fd: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace_fd, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
