"""Pages in host memory, and copies between them and the pool.

The pool keeps a layer's pages together. Here a page's layers are together, so that a page is one run of bytes for a
file or a copy engine. Numbers are never looked at, so every dtype moves as 32-bit words.
"""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from baton.kernels.pages import SpreadPool, gather_pages, scatter_pages

# On a GPU, pages are reordered in blocks of this size.
BLOCK_BYTES = 32 << 20


class HostPages:
    """Several threads may copy at once, each with a `stream` of its own. A copy has finished when it returns."""

    def __init__(self, pool: torch.Tensor, slots: int) -> None:
        self._pool = pool.flatten(2).view(torch.uint8).view(torch.int32)
        self._page_bytes = pool[:, 0].nbytes
        self._block_pages = max(1, BLOCK_BYTES // self._page_bytes)
        memory = mmap.mmap(-1, slots * self._page_bytes, flags=mmap.MAP_PRIVATE)
        self._bytes = memoryview(memory)
        self._slots = torch.frombuffer(memory, dtype=torch.int32).view(slots, len(pool), -1)
        if pool.is_cuda:
            # torch's own pinned memory is rounded up to a power of two.
            runtime, address = torch.cuda.cudart(), self._slots.data_ptr()
            if int(runtime.cudaHostRegister(address, len(memory), 0)):
                raise MemoryError(f"the driver cannot pin {len(memory)} bytes")
            weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), self._slots).atexit = False

    def stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.Stream(self._pool.device, priority=-1) if self._pool.is_cuda else None

    def page(self, slot: int) -> memoryview:
        return self._bytes[slot * self._page_bytes : (slot + 1) * self._page_bytes]

    def copy_down(self, pages: Sequence[int], slots: Sequence[int], stream: torch.cuda.Stream | None) -> None:
        if stream is None:
            pool, host = self._pool.numpy(), self._slots.numpy()
            for page, slot in zip(pages, slots, strict=True):
                np.copyto(host[slot], pool[:, page])
            return
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            for ids, runs in self._blocks(pages, slots):
                block = gather_pages(self._pool, ids).transpose(0, 1).contiguous()
                for in_block, in_host in runs:
                    self._slots[in_host].copy_(block[in_block], non_blocking=True)
            _wait()

    def copy_up(self, slots: Sequence[int], pages: Sequence[int], stream: torch.cuda.Stream | None) -> None:
        if stream is None:
            pool, host = self._pool.numpy(), self._slots.numpy()
            for page, slot in zip(pages, slots, strict=True):
                np.copyto(pool[:, page], host[slot])
            return
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            for ids, runs in self._blocks(pages, slots):
                block = self._pool.new_empty((len(ids), *self._slots.shape[1:]))
                for in_block, in_host in runs:
                    block[in_block].copy_(self._slots[in_host], non_blocking=True)
                scatter_pages(self._pool, ids, block.transpose(0, 1).contiguous())
            _wait()

    def _blocks(
        self, pages: Sequence[int], slots: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, list[tuple[slice, slice]]]]:
        """Each block's page ids, and where its runs of adjacent slots lie in the block and in host memory."""
        pairs = sorted(zip(slots, pages, strict=True))
        ids = torch.tensor([page for _, page in pairs], dtype=torch.int32, device=self._pool.device)
        for first in range(0, len(pairs), self._block_pages):
            own = [slot for slot, _ in pairs[first : first + self._block_pages]]
            yield ids[first : first + len(own)], _adjacent(own)


class SpreadHostPages:
    """The same for a pool that is spread over ranks. Its pages are whole here, so any layout can read them."""

    def __init__(self, pool: SpreadPool, slots: int) -> None:
        self._pool = pool
        page = pool.layout[:, 0]
        self._layers, self._page_bytes = slice(0, len(page)), page.nbytes
        self._block_pages = max(1, BLOCK_BYTES // page.nbytes)
        memory = mmap.mmap(-1, slots * page.nbytes, flags=mmap.MAP_PRIVATE)
        self._bytes = memoryview(memory)
        self._slots = torch.frombuffer(memory, dtype=page.dtype).view(slots, *page.shape)

    def stream(self) -> None:
        """Each rank copies on a stream of its own."""

    def page(self, slot: int) -> memoryview:
        return self._bytes[slot * self._page_bytes : (slot + 1) * self._page_bytes]

    def copy_down(self, pages: Sequence[int], slots: Sequence[int], stream: torch.cuda.Stream | None) -> None:
        for run, block in self._runs(pages, slots):
            self._pool.gather(self._layers, run, block)

    def copy_up(self, slots: Sequence[int], pages: Sequence[int], stream: torch.cuda.Stream | None) -> None:
        for run, block in self._runs(pages, slots):
            self._pool.scatter(self._layers, run, block)

    def _runs(self, pages: Sequence[int], slots: Sequence[int]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """The pages of each run of adjacent slots, and those slots seen as a block."""
        pairs = sorted(zip(slots, pages, strict=True))
        for first in range(0, len(pairs), self._block_pages):
            own = pairs[first : first + self._block_pages]
            for in_block, in_host in _adjacent([slot for slot, _ in own]):
                yield [page for _, page in own[in_block]], self._slots[in_host].transpose(0, 1)


def host_pages_for(pool: torch.Tensor | SpreadPool, slots: int) -> HostPages | SpreadHostPages:
    return HostPages(pool, slots) if isinstance(pool, torch.Tensor) else SpreadHostPages(pool, slots)


def _adjacent(slots: list[int]) -> list[tuple[slice, slice]]:
    """Where each run of adjacent slots lies in the list and in host memory."""
    starts = [index for index, slot in enumerate(slots) if not index or slot != slots[index - 1] + 1]
    return [(slice(a, b), slice(slots[a], slots[a] + b - a)) for a, b in pairwise([*starts, len(slots)])]


def _wait() -> None:
    event = torch.cuda.Event(blocking=True)  # or the wait would spin on a core
    event.record()
    event.synchronize()
