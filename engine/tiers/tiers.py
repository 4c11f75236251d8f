"""A node's lower tiers, as its step loop sees them. All decisions, with no tensor, file or thread."""

import math
import time
from collections.abc import Callable

from baton.engine.core.fetch import Fetch
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step_meter import StepMeter
from baton.engine.tiers.host_pool import HostPool
from baton.engine.tiers.host_tier import HostTier
from baton.engine.tiers.mover import Mover, StoreMover
from baton.engine.tiers.store_tier import STUCK_AFTER_S, StoreTier
from baton.engine.tiers.store_writes import StoreWrites
from baton.proto.cluster_pb2 import Load


class NoTiers:
    """Stands in on a node that has none."""

    deadline = math.inf
    owes_writes = False

    def before_step(self, now: float) -> None: ...

    def after_step(self, now: float, step_in_flight: bool) -> None: ...

    def change_weights(self, is_updated: bool) -> None: ...

    def report(self, load: Load) -> None: ...

    def flush(self, answer: Callable[[str], None]) -> None:
        answer("")


class Tiers:
    def __init__(
        self,
        scheduler: Scheduler,
        meter: StepMeter | None,
        mover: Mover,
        host_pages: int,
        store: StoreMover | None = None,
        buffer_pages: int = 0,
        clock_ns: Callable[[], int] = time.time_ns,
        on_weights: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """With no `meter`, every hit is taken. The mover has `host_pages` slots, and `buffer_pages` for the store.

        `on_weights` hears of each `change_weights`.
        """
        self._on_weights = on_weights
        self._scheduler = scheduler
        self._meter = meter
        pool, fetches, saving = scheduler.pool, scheduler.fetches, self._saved_s if meter else None
        self._host = HostPool(pool, host_pages + buffer_pages, mover)
        self._tiers: list[HostTier | StoreTier] = []
        self._store = None
        if host_pages:
            self._tiers.append(HostTier(pool, fetches, self._host, mover, host_pages, saving))
        if store:
            writes = StoreWrites(self._host, store, buffer_pages, pool.total_pages + self._host.total_slots, clock_ns)
            self._store = StoreTier(fetches, self._host, store, writes, self._store_saved_s if meter else None)
            self._tiers.append(self._store)
        fetches.sources[:0] = self._tiers
        pool.on_retire = self._offer
        self._flush_answers: list[Callable[[str], None]] = []
        self._progress, self._progress_at = 0, 0.0
        # Whether a node that stops should wait for the store.
        self.owes_writes = False

    @property
    def deadline(self) -> float:
        """When a step is due even if nothing wakes the loop."""
        return self._store.deadline if self._store else math.inf

    @property
    def copying(self) -> bool:
        """Whether a thread reads or writes the pool, or is about to."""
        return self._host.copying or any(tier.fetching for tier in self._tiers)

    def before_step(self, now: float) -> None:
        self._host.end_copies()
        for tier in self._tiers:
            tier.tick(now)
        if self._flush_answers and not any(tier.flushing for tier in self._tiers):
            for answer in self._flush_answers:
                answer(self._store.writes.clear_error if self._store else "")
            self._flush_answers.clear()

    def after_step(self, now: float, step_in_flight: bool) -> None:
        for tier in self._tiers:
            tier.save()
        self._host.start_copies(step_in_flight)
        if self._store:
            writes = self._store.writes
            if writes.progress != self._progress or not writes.busy:
                self._progress, self._progress_at = writes.progress, now
            self.owes_writes = writes.busy and now < self._progress_at + STUCK_AFTER_S

    def flush(self, answer: Callable[[str], None]) -> None:
        """Goes with the pool's flush. It answers "" once no tier holds an older page, or else why one may."""
        self._host.flush()
        for tier in self._tiers:
            tier.flush()
        self._flush_answers.append(answer)

    def change_weights(self, is_updated: bool) -> None:
        """Goes with the pool's flush. The store keeps its pages, whose keys name their weights, for other nodes."""
        self._host.flush()
        for tier in self._tiers:
            tier.forget()
        self._on_weights(is_updated)

    def report(self, load: Load) -> None:
        page_size = self._scheduler.pool.page_size
        for tier in self._tiers:
            own = load.tiers[tier.name]
            own.written_tokens, own.held_tokens = tier.written_pages * page_size, tier.held_pages * page_size
            own.token_s = tier.pace.page_s / page_size
            own.misses.update(tier.misses)

    def check(self) -> None:
        """Asserts that the books balance."""
        self._host.check(slot for tier in self._tiers for slot in tier.held_slots())

    def _offer(self, keys: list[bytes]) -> None:
        for tier in self._tiers:
            tier.offer(keys)

    def _saved_s(self, fetch: Fetch, page_count: int) -> float:
        assert self._meter
        scheduler = self._scheduler
        return fetch.saved_s(page_count, scheduler.pool.page_size, self._meter.model(), scheduler.chunk_tokens)

    def _store_saved_s(self, fetch: Fetch, page_count: int) -> float:
        """Before a hand-off it saves only a transfer, and the prefill node would then read the same pages."""
        return 0.0 if fetch.sequence.remote else self._saved_s(fetch, page_count)
