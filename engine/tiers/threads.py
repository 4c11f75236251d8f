"""The threads that move pages: one for each way between the pool and host memory, a store's writer and its readers."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from baton.engine.tiers.host_pages import HostPages, SpreadHostPages, host_pages_for
from baton.engine.tiers.store import Miss, Store, Use
from baton.engine.tiers.store_read import StoreRead
from baton.kernels.pages import SpreadPool

BATCH_BYTES = 16 << 20
MOST_BATCH_PAGES = 64

T = TypeVar("T")
log = logging.getLogger(__name__)


class _Lane:
    def __init__(self, name: str, wake: Callable[[], None], threads: int = 1) -> None:
        self._threads = ThreadPoolExecutor(threads, f"baton-{name}")
        self._wake = wake

    def run(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._threads.submit(work, *arguments)
        future.add_done_callback(lambda _: self._wake())
        return future


class CopyThreads:
    def __init__(self, host: HostPages | SpreadHostPages, wake: Callable[[], None]) -> None:
        self._host = host
        self._down, self._down_stream = _Lane("copy-down", wake), host.stream()
        self._up, self._up_stream = _Lane("copy-up", wake), host.stream()

    def copy_down(self, pages: Sequence[int], slots: Sequence[int]) -> Future[None]:
        return self._down.run(self._host.copy_down, pages, slots, self._down_stream)

    def copy_up(self, slots: Sequence[int], pages: Sequence[int]) -> Future[float]:
        def timed() -> float:
            start = time.perf_counter()
            self._host.copy_up(slots, pages, self._up_stream)
            return time.perf_counter() - start

        return self._up.run(timed)


class StoreThreads:
    def __init__(
        self,
        store: Store,
        pool: torch.Tensor | SpreadPool,
        host: HostPages | SpreadHostPages,
        readers: int,
        wake: Callable[[], None],
    ) -> None:
        self.batch_pages = min(max(1, BATCH_BYTES // host.page(0).nbytes), MOST_BATCH_PAGES)
        self.readers = readers
        self._store = store
        self._host = host
        self._writer, self._readers = _Lane("store-write", wake), _Lane("store-read", wake, readers)
        self._staging = host_pages_for(pool, readers * self.batch_pages)
        # For each reader: where its slots start, and its stream.
        self._desks: SimpleQueue[tuple[int, torch.cuda.Stream | None]] = SimpleQueue()
        for reader in range(readers):
            self._desks.put((reader * self.batch_pages, self._staging.stream()))
        self._writer.run(store.write, [])  # so that it sees what it holds

    @property
    def held_pages(self) -> int:
        return self._store.held_pages

    def read(self, read: StoreRead) -> None:
        self._readers.run(self._read_batch, read, time.perf_counter())

    def write(self, pages: Sequence[tuple[Use, int]]) -> Future[list[str]]:
        return self._writer.run(self._store.write, [(use, self._host.page(slot)) for use, slot in pages])

    def touch(self, uses: Sequence[Use]) -> Future[list[Use]]:
        return self._writer.run(self._store.touch, uses)

    def clear(self) -> Future[None]:
        return self._writer.run(self._store.clear)

    def _read_batch(self, read: StoreRead, started_at: float) -> None:
        if not (batch := read.take()):
            return
        first_slot, stream = desk = self._desks.get()
        try:
            batch = range(batch.start, self._stage(read, batch, first_slot, started_at))
            with read.landing(batch) as allowed:
                if allowed:
                    slots = range(first_slot, first_slot + len(batch))
                    self._staging.copy_up(slots, read.pages[batch.start : batch.stop], stream)
                    read.duration_s = time.perf_counter() - started_at
        except Exception:
            log.exception("a read from the KV store failed")
            read.miss(batch.start, "io")
        finally:
            self._desks.put(desk)
            read.finish()
        if read.wants(batch.stop):  # at the back of the queue, so that a long read keeps no short one waiting
            self._readers.run(self._read_batch, read, started_at)

    def _stage(self, read: StoreRead, batch: range, first_slot: int, started_at: float) -> int:
        """Reads the batch's leading pages, and returns the index after them."""
        for slot, index in enumerate(batch, first_slot):
            if not read.wants(index):
                return index
            try:
                if index in read.slots:
                    self._staging.page(slot)[:] = self._host.page(read.slots[index])
                else:
                    self._store.read(read.keys[index], self._staging.page(slot))
            except Miss as miss:
                read.miss(index, miss.cause)
                return index
            read.arrive()
            # Most reads find nothing, so the other readers join only after a first page.
            for _ in range(self.readers - 1) if index == 0 and len(read.keys) > len(batch) else ():
                self._readers.run(self._read_batch, read, started_at)
        return batch.stop
