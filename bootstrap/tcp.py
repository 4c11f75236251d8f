"""Pages as bytes on the link's sockets: gathered into a block, checksummed, and scattered by the receiver."""

from array import array
from collections.abc import Callable

import torch
from xxhash import xxh3_64_intdigest

from baton.bootstrap.connection import Connection
from baton.bootstrap.leases import Leases, lease_holds
from baton.bootstrap.room import LeaseEnded, TransferError, layers_of
from baton.bootstrap.staging import SpreadStaging, Staging
from baton.kernels.pages import SpreadPool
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

    def __init__(self, pool: torch.Tensor | SpreadPool, leases: Leases) -> None:
        self._pool = pool
        self._leases = leases
        whole, on_gpu = (pool, pool.is_cuda) if isinstance(pool, torch.Tensor) else (pool.layout, pool.on_gpu)
        self._layers, self._page_bytes = len(whole), whole[:, 0].nbytes
        self.lanes = GPU_LANES if on_gpu else 1
        self.block_pages = max(1, SENT_BLOCK_BYTES // self._page_bytes)
        self.early_layer_pages = (GPU_EARLY_BYTES if on_gpu else CPU_EARLY_BYTES) // whole[0, 0].nbytes

    def packer(self) -> "_Lane":
        return self._lane(self.block_pages)

    def unpacker(self, welcome: Welcome) -> "_Lane":
        return self._lane(max(1, BLOCK_BYTES // self._page_bytes))

    def _lane(self, block_pages: int) -> "_Lane":
        pool, size_bytes = self._pool, block_pages * self._page_bytes
        staging = Staging(pool, size_bytes) if isinstance(pool, torch.Tensor) else SpreadStaging(pool, size_bytes)
        return _Lane(staging, self._layers, self._leases)


class _Lane:
    """One connection's end."""

    def __init__(self, staging: Staging | SpreadStaging, layers: int, leases: Leases) -> None:
        self._layers = layers
        self._leases = leases
        self._staging = staging
        self._bytes = staging.bytes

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
