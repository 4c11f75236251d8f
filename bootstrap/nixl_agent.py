"""What Baton uses of NVIDIA's NIXL: registered memory, and writes into a peer's."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from baton.cluster.addresses import WILDCARD_HOSTS, is_loopback
from baton.cluster.errors import StartError

RDMA_DEVICES = Path("/sys/class/infiniband")
# A receiving thread wakes for traffic, and otherwise this often. NIXL's own Python class sets 0, and spins on a core.
IDLE_WAKE_US = 100_000
# NIXL has no call that waits for a write.
POLL_INTERVAL_S = 50e-6


class Region(NamedTuple):
    address: int
    size_bytes: int
    # The GPU's number in the process that owns the memory, or None for host memory.
    gpu: int | None = None


def set_up_nixl(host: str) -> None:
    """Sets the variables that NIXL reads, for this whole process. Raises `StartError` if it is not installed."""
    if host not in WILDCARD_HOSTS and "UCX_NET_DEVICES" not in os.environ:
        os.environ["UCX_NET_DEVICES"] = ",".join(network_devices(host))
    os.environ.setdefault("UCX_TCP_CONN_NB", "y")  # or dialling a host that is gone would stall every other peer
    # Peers meet through the bootstrap service alone, whatever another program's set-up has left here.
    for name in ("NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT"):
        os.environ.pop(name, None)
    os.environ.update(NIXL_TELEMETRY_ENABLE="n", NIXL_CONFIG_FILE=os.devnull)
    try:
        import nixl  # noqa: F401
    except ImportError as error:
        raise StartError(f"--transport nixl needs an extra: pip install 'baton-serve[nixl]' ({error})") from error


def network_devices(host: str) -> list[str]:
    """UCX listens on every interface unless it is given a list, and uses no RDMA port that the list lacks."""
    if is_loopback(host):
        return ["lo"]
    addresses = {found[4][0] for found in socket.getaddrinfo(host, None)}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address in addresses for entry in entries):
            ports = sorted(RDMA_DEVICES.glob("*/ports/*"))
            return [name, *(f"{port.parent.parent.name}:{port.name}" for port in ports if name != "lo")]
    raise StartError(f"--transport nixl finds no interface with the address of --host {host}: set UCX_NET_DEVICES")


class NixlAgent:
    """For any thread, after `set_up_nixl`. Every failure is an `OSError`. `memory` must outlive `close`."""

    def __init__(self, memory: Region, receiving: bool) -> None:
        """A `receiving` agent has a thread of NIXL's, since over TCP a write needs its target's help."""
        import nixl

        self._nixl = nixl
        # Not NIXL's own, for which some of its calls would wait while they hold the interpreter's lock.
        self._lock = threading.Lock()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = receiving, IDLE_WAKE_US
        config.useListenThread = config.captureTelemetry = False
        with _as_os_error("start"):
            self._agent = nixl.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
            # A polite close would wait for a frozen peer.
            self._agent.createBackend("UCX", {"ucx_ep_close_force": "true"})
            entry = (memory.address, memory.size_bytes, memory.gpu or 0, "")
            self._agent.registerMem(nixl.nixlRegDList(self._kind(memory), [entry]), [])

    def metadata(self) -> bytes:
        """What a peer needs to reach this agent and its memory."""
        with self._lock:
            return bytes(self._agent.getLocalMD())

    def meet(self, metadata: bytes) -> bytes:
        """Returns the peer's name."""
        with self._lock, _as_os_error("reach the peer"):
            return bytes(self._agent.loadRemoteMD(metadata))

    def forget(self, peer: bytes) -> None:
        """Drops the peer's metadata. UCX keeps a socket until the peer closes it, which a later write notices."""
        with self._lock, suppress(self._nixl.nixlNotFoundError):  # NIXL forgets a peer that it saw die
            self._agent.invalidateRemoteMD(peer)

    def write(self, sources: list[Region], peer: bytes, target: Region, timeout_s: float) -> None:
        """Puts `sources` end to end in the peer's `target`. After a failure they may still arrive there."""
        targets, address = [], target.address
        for source in sources:
            targets.append(Region(address, source.size_bytes, target.gpu))
            address += source.size_bytes
        assert address <= target.address + target.size_bytes
        nixl, agent, deadline = self._nixl, self._agent, time.monotonic() + timeout_s
        with _as_os_error("write"):
            with self._lock:
                request = agent.createXferReq(nixl.NIXL_WRITE, self._list(sources), self._list(targets), peer)
            try:
                with self._lock:
                    agent.postXferReq(request)
                while not self._has_arrived(request):
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    time.sleep(POLL_INTERVAL_S)
            finally:
                with self._lock:
                    agent.releaseXferReq(request)

    def close(self) -> None:
        """Ends the thread, the connections and the registration, so that no peer reaches the memory any more."""
        del self._agent

    def _has_arrived(self, request: int) -> bool:
        with self._lock:
            return bool(self._agent.getXferStatus(request) == self._nixl.NIXL_SUCCESS)

    def _list(self, regions: list[Region]) -> Any:
        entries = [(address, size_bytes, gpu or 0) for address, size_bytes, gpu in regions]
        return self._nixl.nixlXferDList(self._kind(regions[0]), entries)

    def _kind(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG


@contextmanager
def _as_os_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no other base
        raise ConnectionError(f"NIXL could not {action}: {error}") from error
