"""Who holds which slot of host memory. The host tier and the store share one copy of a page."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from baton.engine.core.page_pool import PagePool
from baton.engine.tiers.mover import Mover


class _Copy(NamedTuple):
    page: int
    slot: int


class HostPool:
    """A page stays pinned on the device until it is in its slot, so no request can evict it first."""

    def __init__(self, pool: PagePool, slots: int, mover: Mover) -> None:
        self.total_slots = slots
        self._pool = pool
        self._mover = mover
        self._slot_of: dict[bytes, int] = {}
        # The keys of the slots that are held, and how often. Slots from `_fresh` on have never been used.
        self._key_of: dict[int, bytes] = {}
        self._references: dict[int, int] = {}
        self._free: list[int] = []
        self._fresh = 0
        self.unfilled: set[int] = set()
        # Copies that may start after this step, and those of pages that the step after it may still write.
        self._due: list[_Copy] = []
        self._early: list[_Copy] = []
        self._running: deque[tuple[Future[None], list[_Copy]]] = deque()

    @property
    def copying(self) -> bool:
        return bool(self._due or self._early or self._running)

    def can_get(self, key: bytes) -> bool:
        return key in self._slot_of or key in self._pool.cache.keys

    def hold(self, key: bytes) -> int | None:
        """The slot that has this page or soon will. None if there is no room, or the page is gone."""
        if (slot := self._slot_of.get(key)) is not None:
            self._references[slot] += 1
            return slot
        cache = self._pool.cache
        if (page := cache.page_of(key)) is None or (not self._free and self._fresh == self.total_slots):
            return None
        slot = self._free.pop() if self._free else self._fresh
        self._fresh += slot == self._fresh
        self._slot_of[key], self._key_of[slot], self._references[slot] = slot, key, 2  # the copy holds it too
        self.unfilled.add(slot)
        cache.pin(page)
        # A page is cached as soon as it is planned, so one that is in use may be unwritten yet.
        (self._due if page in cache.idle else self._early).append(_Copy(page, slot))
        return slot

    def hold_filled(self, key: bytes) -> int | None:
        slot = self._slot_of.get(key)
        return None if slot is None or slot in self.unfilled else self.hold(key)

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._references[slot] -= 1
            if not self._references[slot]:
                del self._references[slot]
                if self._is_current(slot):
                    del self._slot_of[self._key_of[slot]]
                del self._key_of[slot]
                self._free.append(slot)

    def start_copies(self, step_in_flight: bool) -> None:
        """Call it after each step's commit."""
        copies, self._due, self._early = self._due, self._early, []
        if not step_in_flight:
            copies, self._due = copies + self._due, []
        if copies:
            pages, slots = zip(*copies, strict=True)
            self._running.append((self._mover.copy_down(pages, slots), copies))

    def end_copies(self) -> None:
        while self._running and self._running[0][0].done():
            future, copies = self._running.popleft()
            future.result()
            for page, slot in copies:
                if self._is_current(slot):
                    self._pool.cache.unpin(page)
            self._forget(copies)

    def flush(self) -> None:
        """Goes with the pool's flush, which ends the pins. What running copies read from now on is never looked at."""
        self._slot_of.clear()
        self._forget(self._due + self._early)
        self._due, self._early = [], []

    def check(self, held: Iterable[int]) -> None:
        """Asserts that the books balance, given every reference that a tier holds."""
        copies = [*self._due, *self._early, *(copy for _, copies in self._running for copy in copies)]
        slots = sorted([*held, *(copy.slot for copy in copies)])
        assert slots == sorted(slot for slot, count in self._references.items() for _ in range(count))
        assert sorted([*self._free, *self._references]) == list(range(self._fresh))
        assert self._pool.cache.pinned == {copy.page for copy in copies if self._is_current(copy.slot)}

    def _is_current(self, slot: int) -> bool:
        """False for a slot that has been held since before a flush."""
        return self._slot_of.get(self._key_of[slot]) == slot

    def _forget(self, copies: list[_Copy]) -> None:
        slots = [copy.slot for copy in copies]
        self.unfilled.difference_update(slots)
        self.release(slots)
