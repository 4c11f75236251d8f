"""When a sequence takes its pages from the store, and when it stops waiting for them.

Reads that overlap share the disk, as their prompts would share the device. So each is judged by what all of them bring.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from baton.engine.core.fetch import Fetch, Fetches
from baton.engine.tiers.host_pool import HostPool
from baton.engine.tiers.mover import StoreMover
from baton.engine.tiers.pace import Pace, Saving
from baton.engine.tiers.store_read import StoreRead
from baton.engine.tiers.store_writes import StoreWrites

# A read is given up once it is behind computing by this share of what it could save, or by this long if that is more.
LAG_SHARE = 0.25
LEAST_LAG_S = 0.1
FIRST_LAG_S = 0.5
# Any read is given up after this long with no page of its own.
STUCK_AFTER_S = 10.0


@dataclass
class _Wait:
    read: StoreRead
    began: float
    # When it will have fallen too far behind computing, and when it will count as stuck, unless more pages come.
    late_at: float
    stuck_at: float
    # The pages that have come for it, and for all reads since it began.
    arrived: int = 0
    all_arrived: int = 0
    # Why it is being stopped before its end.
    stopped_for: str = ""

    @property
    def deadline(self) -> float:
        return min(self.late_at, self.stuck_at)


class StoreTier:
    name = "store"

    def __init__(
        self, fetches: Fetches, host: HostPool, mover: StoreMover, writes: StoreWrites, saving: Saving | None
    ) -> None:
        """With no `saving`, every hit is taken."""
        self.writes = writes
        self.misses: Counter[str] = writes.misses
        self.pace = Pace()
        self._fetches = fetches
        self._host = host
        self._mover = mover
        self._saving = saving
        self._now = 0.0
        self._least_lag_s = FIRST_LAG_S
        self._waits: dict[Fetch, _Wait] = {}
        # Reads that have ended and still occupy a thread, with the time from which that means it is stuck.
        self._lingering: list[tuple[StoreRead, float]] = []

    @property
    def held_pages(self) -> int:
        return self._mover.held_pages

    @property
    def written_pages(self) -> int:
        return self.writes.written_pages

    @property
    def flushing(self) -> bool:
        return self.writes.clearing or any(wait.stopped_for == "flushed" for wait in self._waits.values())

    @property
    def deadline(self) -> float:
        """When a `tick` is due even if nothing wakes the step loop."""
        return min((wait.deadline for wait in self._waits.values() if not wait.stopped_for), default=math.inf)

    def offer(self, keys: list[bytes]) -> None:
        self.writes.offer(keys)

    def save(self) -> None:
        self.writes.advance()

    @property
    def fetching(self) -> bool:
        return bool(self._waits)

    def begin(self, fetch: Fetch) -> bool:
        self._lingering = [(read, stuck_at) for read, stuck_at in self._lingering if read.taken]
        saved_s = self._saving(fetch, len(fetch.keys)) if self._saving else 0.0
        if self.writes.clearing or self.writes.clear_error:
            self.misses["flushed"] += 1
        elif sum(read.taken for read, stuck_at in self._lingering if stuck_at <= self._now) >= self._mover.readers:
            self.misses["stuck"] += 1
        elif self._saving and not self.pace.is_worth(len(fetch.keys), saved_s, self._now):
            self.misses["slower"] += 1
        else:
            held = enumerate(map(self._host.hold_filled, fetch.keys))
            slots = {index: slot for index, slot in held if slot is not None}
            read = StoreRead(fetch.keys, fetch.pages, slots, self._mover.batch_pages)
            lag_s = max(self._least_lag_s, LAG_SHARE * saved_s) if self._saving else math.inf
            self._waits[fetch] = _Wait(read, self._now, self._now + lag_s, self._now + STUCK_AFTER_S)
            self._mover.read(read)
            return True
        return False

    def tick(self, now: float) -> None:
        self._now = now
        self.writes.advance()
        pages, saved_s = self._take_arrivals()
        for fetch, wait in list(self._waits.items()):
            wait.all_arrived += pages
            wait.late_at += saved_s
            if not (wait.stopped_for or wait.read.complete) and now >= wait.deadline:
                wait.stopped_for = "slower" if now >= wait.late_at else "stuck"
            if (wait.stopped_for or wait.read.complete or fetch.abandoned) and wait.read.stop():
                self._end(fetch)

    def flush(self) -> None:
        self.writes.flush()
        for wait in self._waits.values():
            wait.stopped_for = "flushed"

    def forget(self) -> None:
        self.writes.give_up()

    def held_slots(self) -> Iterator[int]:
        yield from self.writes.held_slots()
        for wait in self._waits.values():
            yield from wait.read.slots.values()

    def _take_arrivals(self) -> tuple[int, float]:
        """How many pages have come since the last call, and the computing that they save."""
        pages, saved_s = 0, 0.0
        for fetch, wait in self._waits.items():
            if wait.arrived < (arrived := wait.read.arrived):
                pages += arrived - wait.arrived
                saved_s += self._saving(fetch, arrived) - self._saving(fetch, wait.arrived) if self._saving else 0.0
                wait.arrived, wait.stuck_at = arrived, self._now + STUCK_AFTER_S
        return pages, saved_s

    def _end(self, fetch: Fetch) -> None:
        wait = self._waits.pop(fetch)
        read = wait.read
        page_count = 0 if wait.stopped_for == "flushed" else read.filled
        if wait.stopped_for in ("slower", "stuck"):
            self.pace.record(max(1, wait.all_arrived), self._now - wait.began, self._now)
        elif page_count:
            self.pace.record(max(page_count, wait.all_arrived), read.duration_s, self._now)
        # Where a prompt goes on beyond what was stored, nothing has been missed.
        if cause := wait.stopped_for or ("" if page_count and read.cause == "absent" else read.cause):
            self.misses[cause] += 1
        self.writes.remember(fetch.keys[:page_count])
        if read.cause:
            self.writes.forget(fetch.keys[page_count:])
        if read.taken:
            self._lingering.append((read, self._now + LEAST_LAG_S))
        self._least_lag_s = LEAST_LAG_S
        self._host.release(read.slots.values())
        self._fetches.end(fetch, page_count)
