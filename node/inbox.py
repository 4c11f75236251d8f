"""What other threads have for the step loop, with the time at which each came: a long step keeps it waiting."""

import queue
import time
from collections.abc import Iterator
from contextlib import suppress

from baton.node.worker import Event


class Inbox:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[Event, float]] = queue.SimpleQueue()

    def put(self, event: Event) -> None:
        self._events.put((event, time.monotonic()))

    def take(self, wait_s: float) -> Iterator[tuple[Event, float]]:
        """All that has come. If nothing has, it waits this long for the first."""
        if wait_s:
            with suppress(queue.Empty):
                yield self._events.get(timeout=wait_s)
        for _ in range(self._events.qsize()):
            yield self._events.get()
