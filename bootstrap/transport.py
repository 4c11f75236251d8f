"""How a room's pages get from one pool into another."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Protocol

import torch

from baton.kernels.pages import copy_pages, gather_pages, scatter_pages
from baton.proto.bootstrap_pb2 import Pages, Welcome

# Launching a plain copy costs the host about as much as a lane's socket takes for this many bytes.
LEAST_RUN_BYTES = 256 << 10


class Packer(Protocol):
    """The sending end of one connection, used by that connection's thread alone."""

    def pack(self, pages: Pages) -> memoryview:
        """Completes `pages`, and returns the bytes that follow it on the socket. Raises `TransferError`."""


class Unpacker(Protocol):
    """The receiving end of one connection, used by that connection's thread alone."""

    def read(self, pages: Pages, read_into: Callable[[memoryview], None]) -> None:
        """Takes what follows `pages` off the socket. It touches no pool, since the peer may stall it."""

    def land(self, pages: Pages, pool_pages: "array[int]") -> None:
        """Returns once `pages` are in the pool, whole. Raises `TransferError`."""

    def close(self) -> None: ...


class Transport(Protocol):
    name: str
    # Connections that carry pages, for each peer.
    lanes: int
    # As in `Link`.
    block_pages: int
    early_layer_pages: int

    def packer(self) -> Packer: ...

    def unpacker(self, welcome: Welcome) -> Unpacker:
        """Raises `PairingError` if this transport can never reach that peer's pool, or `OSError` if it cannot now."""


class Copier:
    """Runs a thread's copies beside the model's steps: on a GPU, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def indices(self, pages: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(pages), dtype=torch.int32, device=self._device)

    def gather(self, pool: torch.Tensor, pages: Sequence[int], block: torch.Tensor) -> None:
        """`block[:] = pool[:, pages]`, where the block is in host memory."""
        with self.copying():
            if pieces := _pieces(pool, pages, block):
                for in_pool, in_block in pieces:
                    in_block.copy_(in_pool, non_blocking=True)
            else:
                block.copy_(gather_pages(pool, self.indices(pages)), non_blocking=True)

    def scatter(self, pool: torch.Tensor, pages: Sequence[int], block: torch.Tensor) -> None:
        """`pool[:, pages] = block`, where the block is in host memory."""
        with self.copying():
            if pieces := _pieces(pool, pages, block):
                for in_pool, in_block in pieces:
                    in_pool.copy_(in_block, non_blocking=True)
            else:
                scatter_pages(pool, self.indices(pages), block.to(self._device, non_blocking=True))

    @contextmanager
    def copying(self) -> Iterator[None]:
        """What is started inside has finished at the exit."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()


def _pieces(pool: torch.Tensor, pages: Sequence[int], block: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's runs of adjacent pages, beside their places in the block. Empty if the runs are too short to pay.

    A GPU's copy engines move these while its cores compute. A kernel would take turns with the model's.
    """
    starts = [index for index, page in enumerate(pages) if not index or page != pages[index - 1] + 1]
    if block.nbytes < len(pool) * len(starts) * LEAST_RUN_BYTES:
        return []
    return [
        (pool[layer, pages[start] : pages[start] + stop - start], block[layer, start:stop])
        for layer in range(len(pool))
        for start, stop in pairwise([*starts, len(pages)])
    ]


def warm_up_copies(pool: torch.Tensor) -> None:
    """Compiles the page kernels now, since a connection that waited for a compile would be taken for dead."""
    copier = Copier(pool.device)
    with copier.copying():
        page = copier.indices([0])
        block = gather_pages(pool, page)
        scatter_pages(pool, page, block)
        copy_pages(block, page, pool, page)
