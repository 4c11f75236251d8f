"""The tier in host memory: which pages it keeps, and when a sequence takes them from there."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count, groupby, takewhile
from operator import itemgetter

from baton.engine.core.fetch import Fetch, Fetches
from baton.engine.core.page_pool import PagePool
from baton.engine.tiers.host_pool import HostPool
from baton.engine.tiers.mover import Mover
from baton.engine.tiers.pace import Pace, Saving


class HostTier:
    """Pages are copied ahead of their eviction, so that no request waits for them to leave."""

    name = "host"

    def __init__(
        self, pool: PagePool, fetches: Fetches, host: HostPool, mover: Mover, pages: int, saving: Saving | None
    ) -> None:
        """With no `saving`, every hit is taken."""
        self.misses: Counter[str] = Counter()
        self.written_pages = 0
        self.pace = Pace()
        self._pool = pool
        self._fetches = fetches
        self._host = host
        self._mover = mover
        self._capacity = pages
        self._saving = saving
        self._now = 0.0
        # By key, least recently used first.
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        pool.log.host_keys = self._slots
        # A tier that is larger than the pool copies every page at once. A smaller one would then hold nothing that the
        # pool lacks, so it copies only those that are within this many evictions.
        self._lead_pages = pool.total_pages if pages > pool.total_pages else max(1, pages // 2)
        # The pages that are not that near yet, each with a number for the sequence that used it last.
        self._later: OrderedDict[bytes, int] = OrderedDict()
        self._numbers = count()
        self._copies: dict[Fetch, tuple[Future[float], list[int]]] = {}
        self._flushed: set[Fetch] = set()

    @property
    def held_pages(self) -> int:
        return len(self._slots)

    @property
    def flushing(self) -> bool:
        return bool(self._flushed)

    @property
    def fetching(self) -> bool:
        return bool(self._copies)

    def offer(self, keys: list[bytes]) -> None:
        """A sequence has let go of these pages."""
        number = next(self._numbers)
        for key in keys:
            self._later[key] = number
            self._later.move_to_end(key)
        self.save()

    def save(self) -> None:
        later = self._later
        while later and self._pool.spare - len(later) < self._lead_pages:
            _, entries = next(groupby(later.items(), itemgetter(1)))
            keys = [key for key, _ in entries]
            for key in keys:
                del later[key]
            self._keep(keys[: self._capacity])

    def begin(self, fetch: Fetch) -> bool:
        keys = list(takewhile(self._is_filled, fetch.keys))
        if not keys:
            self.misses["absent"] += 1
            return False
        if self._saving and not self.pace.is_worth(len(keys), self._saving(fetch, len(keys)), self._now):
            self.misses["slower"] += 1
            return False
        self._touch(keys)
        slots = [slot for key in keys if (slot := self._host.hold(key)) is not None]
        self._copies[fetch] = self._mover.copy_up(slots, fetch.pages[: len(slots)]), slots
        return True

    def tick(self, now: float) -> None:
        self._now = now
        for fetch in [fetch for fetch, (future, _) in self._copies.items() if future.done()]:
            future, slots = self._copies.pop(fetch)
            self.pace.record(len(slots), future.result(), now)
            self._host.release(slots)
            self._fetches.end(fetch, 0 if fetch in self._flushed else len(slots))
            self._flushed.discard(fetch)

    def flush(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._host.release(self._slots.values())
        self._slots.clear()
        self._later.clear()
        self._flushed.update(self._copies)

    def held_slots(self) -> Iterator[int]:
        yield from self._slots.values()
        for _, slots in self._copies.values():
            yield from slots

    def _is_filled(self, key: bytes) -> bool:
        return key in self._slots and self._slots[key] not in self._host.unfilled

    def _keep(self, keys: list[bytes]) -> None:
        self._touch(keys)
        for key in [key for key in keys if key not in self._slots]:
            if not self._host.can_get(key):
                self.misses["evicted"] += 1
                continue
            if len(self._slots) == self._capacity:
                oldest, oldest_slot = self._slots.popitem(last=False)
                self._host.release([oldest_slot])
                self._pool.log.touch(oldest)
            if (slot := self._host.hold(key)) is None:  # even the oldest is still being copied
                self.misses["busy"] += 1
                break
            self._slots[key] = slot
            self._pool.log.touch(key)
            self.written_pages += 1
        self._touch(keys)

    def _touch(self, keys: list[bytes]) -> None:
        """The last first, since a page is of no use without those before it."""
        for key in reversed(keys):
            if key in self._slots:
                self._slots.move_to_end(key)
