"""Pages pulled straight out of a pool on the same host: shared memory on a CPU, CUDA IPC on a GPU.

Only page numbers cross the socket.
"""

from array import array
from collections.abc import Callable

import torch

from baton.bootstrap.connection import Connection
from baton.bootstrap.cuda_ipc import CudaMapping
from baton.bootstrap.leases import LEASE_TABLE_BYTES, lease_holds
from baton.bootstrap.room import LeaseEnded, PairingError, TransferError, layers_of
from baton.bootstrap.shared_memory import host_identity, map_peer_file
from baton.bootstrap.transport import Copier
from baton.kernels.pages import copy_pages
from baton.proto.bootstrap_pb2 import Pages, SharedPool, Welcome

# An abort waits for the copy in progress, so one copy should take milliseconds.
GPU_BLOCK_BYTES = 2 << 30
CPU_BLOCK_BYTES = 32 << 20
# A GPU pulls a gibibyte in a millisecond, and if it is the sender's too, each early pull costs the prefill more.
GPU_EARLY_BYTES = GPU_BLOCK_BYTES
CPU_EARLY_BYTES = 2 << 20


class IpcTransport:
    name = "ipc"
    lanes = 1

    def __init__(self, pool: torch.Tensor) -> None:
        self._pool = pool
        self.block_pages = max(1, (GPU_BLOCK_BYTES if pool.is_cuda else CPU_BLOCK_BYTES) // pool[:, 0].nbytes)
        self.early_layer_pages = (GPU_EARLY_BYTES if pool.is_cuda else CPU_EARLY_BYTES) // pool[0, 0].nbytes

    def packer(self) -> "IpcTransport":
        return self

    def open(self, connection: Connection) -> None:
        """The ends have nothing to agree on."""

    def pack(self, pages: Pages) -> memoryview:
        return memoryview(b"")

    def close(self) -> None:
        """A packer holds nothing."""

    def unpacker(self, welcome: Welcome) -> "_PeerPool":
        if welcome.pool.host != host_identity():
            raise PairingError("the peer runs on another host, in another container or as another user")
        if welcome.pool.HasField("cuda") != self._pool.is_cuda:
            raise PairingError("the peer's pool is on another kind of device")
        return _PeerPool(self._pool, welcome.pool)


class _PeerPool:
    def __init__(self, pool: torch.Tensor, shared: SharedPool) -> None:
        self._pool = pool
        self._copier = Copier(pool.device)
        self._leases = memoryview(map_peer_file(shared.leases_path, LEASE_TABLE_BYTES)).cast("Q")
        size_bytes = shared.pages * pool[:, 0].nbytes
        self._cuda = CudaMapping(shared.cuda, size_bytes, pool.device) if pool.is_cuda else None
        if self._cuda:
            raw = self._cuda.bytes
        else:
            raw = torch.frombuffer(map_peer_file(shared.path, size_bytes), dtype=torch.uint8)
        self._source = raw.view(pool.dtype).view(pool.shape[0], shared.pages, *pool.shape[2:])

    def open(self, connection: Connection) -> None:
        """The ends have nothing to agree on."""

    def read(self, pages: Pages, read_into: Callable[[memoryview], None]) -> None:
        if pages.payload_bytes:
            raise ConnectionError("pages came with a payload, which ipc never sends")

    def land(self, pages: Pages, pool_pages: "array[int]") -> None:
        if max(pages.source_pages) >= self._source.shape[1]:
            raise TransferError("pages were offered from outside the peer's pool")
        layers = layers_of(pages, len(self._pool))
        with self._copier.copying():
            source_ids, pool_ids = self._copier.indices(pages.source_pages), self._copier.indices(pool_pages)
            copy_pages(self._source[layers], source_ids, self._pool[layers], pool_ids)
        if not lease_holds(self._leases, pages.lease):
            raise LeaseEnded("the lease on the pages ended while they were copied")

    def close(self) -> None:
        """Lets a dead peer's memory go."""
        del self._source, self._leases
        if self._cuda:
            self._cuda.close()
