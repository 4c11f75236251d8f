"""A buffer between a pool and the network.

Every torch call gives up the interpreter's lock, and a frame's dozens of them, on many lanes, starve the thread that
launches the model. So runs of adjacent pages move by address. On a GPU that also leaves the work to the copy engines,
where a kernel would take turns with the model's.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch

from baton.bootstrap.cuda_ipc import CudaCopies
from baton.bootstrap.transport import Copier
from baton.kernels.pages import SpreadPool, gather_pages, scatter_pages

# With shorter runs than this, one kernel costs less than a copy for each.
LEAST_RUN_BYTES = 32 << 10


def run_starts(pages: Sequence[int]) -> list[int]:
    """The indices at which a run of adjacent pages begins."""
    return [index for index, page in enumerate(pages) if not index or page != pages[index - 1] + 1]


class Staging:
    """Holds [layers, pages, ...] from its start. For one thread. Each move has finished when it returns."""

    def __init__(self, pool: torch.Tensor, size_bytes: int, buffer: torch.Tensor | None = None) -> None:
        """Makes a buffer in host memory, unless it is given one of that size, which may be on the pool's device."""
        assert pool.is_contiguous()
        self._pool = pool
        self._pool_address, self._layer_bytes, self.layer_page_bytes = (
            pool.data_ptr(),
            pool[0].nbytes,
            pool[0, 0].nbytes,
        )
        self.buffer = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=pool.is_cuda) if buffer is None else buffer
        self._copier = Copier(pool.device)
        self._cuda = CudaCopies(pool.device) if pool.is_cuda else None

    @cached_property
    def bytes(self) -> memoryview:
        """Of a buffer in host memory."""
        return self.buffer.numpy().data

    def gather(self, layers: slice, pages: Sequence[int]) -> None:
        if runs := self._runs(layers, pages):
            self._copy([(in_buffer, in_pool, size) for in_pool, in_buffer, size in runs])
            return
        with self._copier.copying():
            block = gather_pages(self._pool[layers], self._copier.indices(pages))
            _block_in(self.buffer, self._pool, layers, pages).copy_(block, non_blocking=True)

    def scatter(self, layers: slice, pages: Sequence[int]) -> None:
        if runs := self._runs(layers, pages):
            self._copy(runs)
            return
        with self._copier.copying():
            block = _block_in(self.buffer, self._pool, layers, pages).to(self._pool.device, non_blocking=True)
            scatter_pages(self._pool[layers], self._copier.indices(pages), block)

    def _runs(self, layers: slice, pages: Sequence[int]) -> list[tuple[int, int, int]]:
        """Each run's address in the pool and in the buffer, and its bytes. Empty if the runs are too short."""
        page_bytes = self.layer_page_bytes
        assert 0 <= layers.start < layers.stop <= self._pool.shape[0]
        assert min(pages) >= 0 and max(pages) < self._pool.shape[1]
        assert (layers.stop - layers.start) * len(pages) * page_bytes <= self.buffer.nbytes
        starts = run_starts(pages)
        if len(pages) * page_bytes < len(starts) * LEAST_RUN_BYTES:
            return []
        runs, in_buffer = [], self.buffer.data_ptr()
        for layer in range(layers.start, layers.stop):
            for start, stop in pairwise([*starts, len(pages)]):
                size = (stop - start) * page_bytes
                runs.append(
                    (self._pool_address + layer * self._layer_bytes + pages[start] * page_bytes, in_buffer, size)
                )
                in_buffer += size
        return runs

    def _copy(self, moves: list[tuple[int, int, int]]) -> None:
        """Each move is a target, a source and a size."""
        if self._cuda:
            self._cuda.copy(moves)
        else:
            for move in moves:
                ctypes.memmove(*move)


class SpreadStaging:
    """The same for a pool that is spread over ranks."""

    def __init__(self, pool: SpreadPool, size_bytes: int) -> None:
        self._pool = pool
        self._buffer = torch.empty(size_bytes, dtype=torch.uint8)
        self.layer_page_bytes = pool.layout[0, 0].nbytes
        self.bytes = self._buffer.numpy().data

    def gather(self, layers: slice, pages: Sequence[int]) -> None:
        self._pool.gather(layers, pages, _block_in(self._buffer, self._pool.layout, layers, pages))

    def scatter(self, layers: slice, pages: Sequence[int]) -> None:
        self._pool.scatter(layers, pages, _block_in(self._buffer, self._pool.layout, layers, pages))


def _block_in(buffer: torch.Tensor, pool: torch.Tensor, layers: slice, pages: Sequence[int]) -> torch.Tensor:
    shape = (layers.stop - layers.start, len(pages), *pool.shape[2:])
    return buffer[: math.prod(shape) * pool.dtype.itemsize].view(pool.dtype).view(shape)
