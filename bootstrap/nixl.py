"""Pages moved by NIXL: over RDMA, NVLink or TCP. Only their numbers cross the link's sockets.

The sender writes a frame's pages from its pool into a buffer of the receiver's, checks its lease, and then sends the
frame. The receiver lands them from there with a local copy.

- NIXL cannot take a transfer back, so a frozen peer that wakes may still complete one. That is why none aims at a pool.
- The receiver does not read, because over TCP a reader that dies in mid-read makes UCX abort the process it reads from.

A lane's buffer has two halves, which frames take in turn. The receiver answers each frame as it takes it up. The frame
before is done with by then, so the answer lets the sender fill that half again.
"""

from array import array
from collections.abc import Callable
from itertools import pairwise

import torch
from google.protobuf.empty_pb2 import Empty

from baton.bootstrap.connection import MAX_GREETING_BYTES, SILENCE_TIMEOUT_S, Connection
from baton.bootstrap.leases import Leases, lease_holds
from baton.bootstrap.nixl_agent import NixlAgent, Region
from baton.bootstrap.room import LeaseEnded, TransferError, layers_of
from baton.bootstrap.staging import Staging, run_starts
from baton.bootstrap.tcp import BLOCK_BYTES, CPU_EARLY_BYTES, GPU_EARLY_BYTES, SENT_BLOCK_BYTES
from baton.cluster.errors import StartError
from baton.proto.bootstrap_pb2 import NixlBuffer, Pages, Welcome


def _region(tensor: torch.Tensor) -> Region:
    return Region(tensor.data_ptr(), tensor.nbytes, tensor.device.index if tensor.is_cuda else None)


class NixlTransport:
    name = "nixl"
    lanes = 1

    def __init__(self, pool: torch.Tensor, leases: Leases) -> None:
        """After `set_up_nixl`. Raises `StartError`."""
        assert pool.is_contiguous()
        self._pool = pool
        self._leases = leases
        self.block_pages = max(1, (BLOCK_BYTES if pool.is_cuda else SENT_BLOCK_BYTES) // pool[:, 0].nbytes)
        self.early_layer_pages = (GPU_EARLY_BYTES if pool.is_cuda else CPU_EARLY_BYTES) // pool[0, 0].nbytes
        try:
            # One for all receivers, since registering a pool for RDMA is slow.
            self._agent = NixlAgent(_region(pool), receiving=False)
        except OSError as error:
            raise StartError(f"--transport nixl: {error}; check UCX_TLS and UCX_NET_DEVICES") from error

    def packer(self) -> "_Writer":
        return _Writer(self._pool, self._leases, self._agent)

    def unpacker(self, welcome: Welcome) -> "_Buffer":
        return _Buffer(self._pool)


class _Writer:
    def __init__(self, pool: torch.Tensor, leases: Leases, agent: NixlAgent) -> None:
        self._pool = _region(pool)
        self._layers, self._layer_pages, self._layer_page_bytes = len(pool), pool.shape[1], pool[0, 0].nbytes
        self._leases = leases
        self._agent = agent
        self._peer: bytes | None = None
        self._half = 0
        self._awaits_answer = False

    def open(self, connection: Connection) -> None:
        self._connection = connection
        buffer = connection.read(NixlBuffer, MAX_GREETING_BYTES)
        gpu = buffer.gpu if buffer.HasField("gpu") else None
        self._halves = [Region(buffer.address + half * buffer.half_bytes, buffer.half_bytes, gpu) for half in (0, 1)]
        self._peer = self._agent.meet(buffer.agent)

    def pack(self, pages: Pages) -> memoryview:
        assert self._peer
        sources, target = self._sources(pages), self._halves[self._half]
        if sum(source.size_bytes for source in sources) > target.size_bytes:
            raise TransferError(f"{len(pages.source_pages)} pages do not fit the receiver's buffer")
        if self._awaits_answer:
            self._connection.read(Empty, limit_bytes=0)
            self._awaits_answer = False
        self._confirm(pages.lease)  # spares the write
        self._agent.write(sources, self._peer, target, SILENCE_TIMEOUT_S)
        self._confirm(pages.lease)
        self._half, self._awaits_answer = 1 - self._half, True
        return memoryview(b"")

    def close(self) -> None:
        if self._peer:
            self._agent.forget(self._peer)

    def _confirm(self, lease: int) -> None:
        if not lease_holds(self._leases.table, lease):
            raise LeaseEnded("the room closed before its pages were sent")

    def _sources(self, pages: Pages) -> list[Region]:
        """Each layer's runs of adjacent pages."""
        numbers, page_bytes = list(pages.source_pages), self._layer_page_bytes
        assert max(numbers) < self._layer_pages
        runs = [(numbers[start], stop - start) for start, stop in pairwise([*run_starts(numbers), len(numbers)])]
        address, _, gpu = self._pool
        return [
            Region(address + (layer * self._layer_pages + first) * page_bytes, count * page_bytes, gpu)
            for layer in range(self._layers)[layers_of(pages, self._layers)]
            for first, count in runs
        ]


class _Buffer:
    """On the pool's device. It has an agent of its own, whose end is what stops a late write."""

    def __init__(self, pool: torch.Tensor) -> None:
        self._layers = len(pool)
        half_bytes = max(1, BLOCK_BYTES // pool[:, 0].nbytes) * pool[:, 0].nbytes
        self._memory = torch.empty(2, half_bytes, dtype=torch.uint8, device=pool.device)
        self._halves = [Staging(pool, half_bytes, buffer=half) for half in self._memory]
        self._half = 1
        self._agent = NixlAgent(_region(self._memory), receiving=True)

    def open(self, connection: Connection) -> None:
        self._connection = connection
        address, size_bytes, gpu = _region(self._memory)
        connection.write(NixlBuffer(agent=self._agent.metadata(), address=address, half_bytes=size_bytes // 2, gpu=gpu))

    def read(self, pages: Pages, read_into: Callable[[memoryview], None]) -> None:
        self._half = 1 - self._half
        staging = self._halves[self._half]
        size_bytes = (pages.layer_count or self._layers) * len(pages.source_pages) * staging.layer_page_bytes
        if pages.payload_bytes or size_bytes > staging.buffer.nbytes:
            raise ConnectionError(f"{len(pages.source_pages)} pages came in a way that nixl never sends them")
        self._connection.write(Empty())

    def land(self, pages: Pages, pool_pages: "array[int]") -> None:
        self._halves[self._half].scatter(layers_of(pages, self._layers), pool_pages)

    def close(self) -> None:
        """The memory goes later, with this object."""
        self._agent.close()
