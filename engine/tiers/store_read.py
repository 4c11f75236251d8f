"""One fetch from a store, shared by the threads that read it and the step loop, which may stop it at any time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StoreRead:
    """Threads take batches in order, read each into memory of their own, and only then land it in the pool.

    So a thread that hangs on a disk holds nothing that a request needs.
    """

    def __init__(self, keys: list[bytes], pages: Sequence[int], slots: dict[int, int], batch_pages: int) -> None:
        self.keys = keys
        self.pages = pages
        # By index: the host slots of pages that may not have reached the store yet.
        self.slots = slots
        # The leading pages that are in the pool, how long they took, and why the next cannot be had.
        self.filled = 0
        self.duration_s = 0.0
        self.cause = ""
        # Pages that have come from the store, in any order.
        self.arrived = 0
        # Batches that a thread has taken and not finished.
        self.taken = 0
        self._batch_pages = batch_pages
        self._lock = threading.Lock()
        self._next = 0
        self._end = len(keys)
        self._landed: dict[int, int] = {}
        self._landing = 0
        self._stopped = False

    @property
    def complete(self) -> bool:
        return self.filled == self._end

    def wants(self, index: int) -> bool:
        return index < self._end and not self._stopped

    def take(self) -> range:
        """The next batch, which is owed a `finish` unless it is empty."""
        with self._lock:
            if not self.wants(self._next):
                return range(0)
            batch = range(self._next, min(self._next + self._batch_pages, self._end))
            self._next = batch.stop
            self.taken += 1
            return batch

    def arrive(self) -> None:
        with self._lock:
            self.arrived += 1

    def miss(self, index: int, cause: str) -> None:
        with self._lock:
            if index < self._end:
                self._end, self.cause = index, cause

    @contextmanager
    def landing(self, batch: range) -> Iterator[bool]:
        """Whether the batch may be written to the pool, inside this block."""
        with self._lock:
            allowed = bool(batch) and self.wants(batch.start)
            self._landing += allowed
        try:
            yield allowed
            with self._lock:
                if allowed:
                    self._landed[batch.start] = batch.stop
                while self.filled in self._landed:
                    self.filled = self._landed.pop(self.filled)
        finally:
            with self._lock:
                self._landing -= allowed

    def finish(self) -> None:
        with self._lock:
            self.taken -= 1

    def stop(self) -> bool:
        """No more batches start to land. True once none is landing either."""
        with self._lock:
            self._stopped = True
            return not self._landing
