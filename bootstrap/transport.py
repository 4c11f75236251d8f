"""How a room's pages get from one pool into another."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from baton.bootstrap.connection import Connection
from baton.kernels.pages import copy_pages, gather_pages, scatter_pages
from baton.proto.bootstrap_pb2 import Pages, Welcome


class Packer(Protocol):
    """The sending end of one connection, used by that connection's thread alone."""

    def open(self, connection: Connection) -> None:
        """Before the first frame. It may read, then or in `pack`, what the peer's `Unpacker` writes."""

    def pack(self, pages: Pages) -> memoryview:
        """Completes `pages`, and returns the bytes that follow it on the socket. Raises `TransferError`."""

    def close(self) -> None: ...


class Unpacker(Protocol):
    """The receiving end of one connection, used by that connection's thread alone."""

    def open(self, connection: Connection) -> None:
        """Before the first frame."""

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


def warm_up_copies(pool: torch.Tensor) -> None:
    """Compiles the page kernels now, since a connection that waited for a compile would be taken for dead."""
    copier = Copier(pool.device)
    with copier.copying():
        page = copier.indices([0])
        block = gather_pages(pool, page)
        scatter_pages(pool, page, block)
        copy_pages(block, page, pool, page)
