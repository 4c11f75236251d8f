"""Where arriving pages may be written. This is the only way from a transport's thread into the pool."""

import threading
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from baton.bootstrap.room import TransferError


class Landings:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: dict[int, tuple[range, array[int]]] = {}
        self._writers: Counter[int] = Counter()

    def open(self, attempt: int, wanted_pages: range, pool_pages: "array[int]") -> None:
        with self._changed:
            self._open[attempt] = (wanted_pages, pool_pages)

    def close(self, attempt: int) -> None:
        """Once this returns, no byte of the attempt lands any more. It waits out a local copy, never a peer."""
        with self._changed:
            del self._open[attempt]
            self._changed.wait_for(lambda: not self._writers[attempt])
            del self._writers[attempt]

    @contextmanager
    def writing(self, attempt: int, first_page: int, page_count: int) -> Iterator["array[int] | None"]:
        """Gives the pool's pages for these pages of the sequence, or None if the attempt is unknown."""
        with self._changed:
            landing = self._open.get(attempt)
            if landing:
                self._writers[attempt] += 1
        if not landing:
            yield None
            return
        try:
            wanted, pool_pages = landing
            if not wanted.start <= first_page < first_page + page_count <= wanted.stop:
                raise TransferError(f"{page_count} pages from {first_page} on were not asked for")
            yield pool_pages[first_page - wanted.start :][:page_count]
        finally:
            with self._changed:
                self._writers[attempt] -= 1
                self._changed.notify_all()
