"""Lets the step loop keep a link's threads away from the pool, and wait for those that have reached it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    def __init__(self, refusal: str) -> None:
        self.refusal = refusal
        self._changed = threading.Condition()
        self._is_open = True
        self._inside = 0

    def open(self) -> None:
        with self._changed:
            self._is_open = True

    def shut(self) -> None:
        with self._changed:
            self._is_open = False

    def wait_until_empty(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._inside, timeout_s)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Raises `ConnectionError` if it is shut."""
        with self._changed:
            if not self._is_open:
                raise ConnectionError(self.refusal)
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()
