"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        heappush(self._events, (time_s, next(self._order), action))

    def every(self, interval_s: float, hook: Callable[[float], object]) -> None:
        def call() -> None:
            hook(self.now)
            self.at(self.now + interval_s, call)

        self.at(self.now + interval_s, call)

    def advance(self) -> None:
        """Runs the next event."""
        self.now, _, action = heappop(self._events)
        action()
