"""Pages as bytes on the link's sockets: gathered into a block, checksummed, and scattered by the receiver."""

from array import array
from collections.abc import Callable

import torch
from xxhash import xxh3_64_intdigest

from baton.bootstrap.connection import Connection
from baton.bootstrap.leases import Leases, lease_holds
from baton.bootstrap.room import LeaseEnded, TransferError, layers_of
from baton.bootstrap.staging import Staging
from baton.proto.bootstrap_pb2 import Pages, Welcome

# The most that a receiver takes in one frame.
BLOCK_BYTES = 16 << 20
# Smaller blocks spread the last layer, which nothing hides, over all the lanes.
SENT_BLOCK_BYTES = 4 << 20
GPU_EARLY_BYTES = 4 << 20
CPU_EARLY_BYTES = 128 << 10
# One socket carries about 3 GB/s, which is far more than a CPU computes and far less than a GPU wants.
GPU_LANES = 6


class TcpTransport:
    name = "tcp"

    def __init__(self, pool: torch.Tensor, leases: Leases) -> None:
        self._pool = pool
        self._leases = leases
        self.lanes = GPU_LANES if pool.is_cuda else 1
        self.block_pages = max(1, SENT_BLOCK_BYTES // pool[:, 0].nbytes)
        self.early_layer_pages = (GPU_EARLY_BYTES if pool.is_cuda else CPU_EARLY_BYTES) // pool[0, 0].nbytes

    def packer(self) -> "_Lane":
        return _Lane(self._pool, self._leases, self.block_pages)

    def unpacker(self, welcome: Welcome) -> "_Lane":
        return _Lane(self._pool, self._leases, max(1, BLOCK_BYTES // self._pool[:, 0].nbytes))


class _Lane:
    """One connection's end."""

    def __init__(self, pool: torch.Tensor, leases: Leases, block_pages: int) -> None:
        self._layers = len(pool)
        self._leases = leases
        self._staging = Staging(pool, block_pages * pool[:, 0].nbytes)
        self._bytes = self._staging.bytes

    def open(self, connection: Connection) -> None:
        """The ends have nothing to agree on."""

    def pack(self, pages: Pages) -> memoryview:
        self._staging.gather(layers_of(pages, self._layers), list(pages.source_pages))
        if not lease_holds(self._leases.table, pages.lease):
            raise LeaseEnded("the room closed before its pages were sent")
        payload = self._bytes[: self._size_bytes(pages)]
        pages.payload_bytes = len(payload)
        pages.payload_checksum = xxh3_64_intdigest(payload)
        return payload

    def read(self, pages: Pages, read_into: Callable[[memoryview], None]) -> None:
        if not self._size_bytes(pages) == pages.payload_bytes <= len(self._bytes):
            raise ConnectionError(f"{pages.payload_bytes} bytes do not fit {len(pages.source_pages)} pages")
        read_into(self._bytes[: pages.payload_bytes])

    def land(self, pages: Pages, pool_pages: "array[int]") -> None:
        if xxh3_64_intdigest(self._bytes[: pages.payload_bytes]) != pages.payload_checksum:
            raise TransferError("pages arrived with a wrong checksum")
        self._staging.scatter(layers_of(pages, self._layers), pool_pages)

    def close(self) -> None:
        """The buffer goes with this object."""

    def _size_bytes(self, pages: Pages) -> int:
        return (pages.layer_count or self._layers) * len(pages.source_pages) * self._staging.layer_page_bytes
