"""Whether a tier is faster than computing, by what its reads have taken."""

from collections.abc import Callable

from baton.engine.core.fetch import TIE_S, Fetch

# The seconds of computing that a fetch's first so many pages would save.
Saving = Callable[[Fetch, int], float]

# What each read leaves of earlier ones' weight.
MEMORY = 0.8
RETRY_INTERVAL_S = 10.0


class Pace:
    def __init__(self) -> None:
        self._spent_s = self._pages = self._retry_at = 0.0

    @property
    def page_s(self) -> float:
        """0 until something has been measured."""
        return self._spent_s / self._pages if self._pages else 0.0

    def record(self, pages: int, duration_s: float, now: float) -> None:
        self._spent_s = MEMORY * self._spent_s + duration_s
        self._pages = MEMORY * self._pages + pages
        self._retry_at = now + RETRY_INTERVAL_S

    def is_worth(self, pages: int, saved_s: float, now: float) -> bool:
        """A tier that has been left alone for a while is measured afresh."""
        if pages * self.page_s <= saved_s + TIE_S:
            return True
        if now >= self._retry_at:
            self._spent_s = self._pages = 0.0
        return now >= self._retry_at
