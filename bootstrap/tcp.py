"""Pages as bytes on the link's sockets: gathered into a block, checksummed, and scattered by the receiver."""

from array import array
from collections.abc import Callable

import torch
from xxhash import xxh3_64_intdigest

from baton.bootstrap.leases import Leases, lease_holds
from baton.bootstrap.room import TransferError
from baton.bootstrap.transport import Copier
from baton.kernels.pages import gather_pages, scatter_pages
from baton.proto.bootstrap_pb2 import Pages, Welcome

BLOCK_BYTES = 16 << 20
# One socket carries about 3 GB/s, which is far more than a CPU computes and far less than a GPU wants.
GPU_LANES = 6


class TcpTransport:
    name = "tcp"

    def __init__(self, pool: torch.Tensor, leases: Leases) -> None:
        self._pool = pool
        self._leases = leases
        self.lanes = GPU_LANES if pool.is_cuda else 1
        self.block_pages = max(1, BLOCK_BYTES // pool[:, 0].nbytes)

    def packer(self) -> "_Lane":
        return _Lane(self._pool, self._leases, self.block_pages)

    def unpacker(self, welcome: Welcome) -> "_Lane":
        return self.packer()


class _Lane:
    """One connection's staging buffer, at either end."""

    def __init__(self, pool: torch.Tensor, leases: Leases, block_pages: int) -> None:
        self._pool = pool
        self._leases = leases
        self._copier = Copier(pool.device)
        self._page_bytes = pool[:, 0].nbytes
        self._buffer = torch.empty(block_pages * self._page_bytes, dtype=torch.uint8, pin_memory=pool.is_cuda)
        self._bytes = self._buffer.numpy().data

    def pack(self, pages: Pages) -> memoryview:
        with self._copier.copying():
            block = gather_pages(self._pool, self._copier.indices(pages.source_pages))
            self._block(pages).copy_(block, non_blocking=True)
        if not lease_holds(self._leases.table, pages.lease):
            raise TransferError("the room closed before its pages were sent")
        payload = self._bytes[: block.nbytes]
        pages.payload_bytes = len(payload)
        pages.payload_checksum = xxh3_64_intdigest(payload)
        return payload

    def read(self, pages: Pages, read_into: Callable[[memoryview], None]) -> None:
        if not len(pages.source_pages) * self._page_bytes == pages.payload_bytes <= len(self._bytes):
            raise ConnectionError(f"{pages.payload_bytes} bytes do not fit {len(pages.source_pages)} pages")
        read_into(self._bytes[: pages.payload_bytes])

    def land(self, pages: Pages, pool_pages: "array[int]") -> None:
        if xxh3_64_intdigest(self._bytes[: pages.payload_bytes]) != pages.payload_checksum:
            raise TransferError("pages arrived with a wrong checksum")
        with self._copier.copying():
            block = self._block(pages).to(self._pool.device, non_blocking=True)
            scatter_pages(self._pool, self._copier.indices(pool_pages), block)

    def close(self) -> None:
        """The buffer goes with this object."""

    def _block(self, pages: Pages) -> torch.Tensor:
        count = len(pages.source_pages)
        layers, _, *page_shape = self._pool.shape
        return self._buffer[: count * self._page_bytes].view(self._pool.dtype).view(layers, count, *page_shape)
