"""Which pages a node owes its store. They wait in host memory for the writer, so a slow store holds no device page."""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from baton.engine.tiers.host_pool import HostPool
from baton.engine.tiers.mover import StoreMover
from baton.engine.tiers.store import Use

# Each page of a sequence counts as used this much earlier than the one before, which it is of no use without.
PAGE_AGE_NS = 1000

log = logging.getLogger(__name__)


class StoreWrites:
    def __init__(
        self, host: HostPool, mover: StoreMover, buffer_pages: int, most_keys: int, clock_ns: Callable[[], int]
    ) -> None:
        """It holds at most `buffer_pages` slots, and remembers at most `most_keys`. The clock gives Unix time."""
        self.misses: Counter[str] = Counter()
        self.written_pages = 0
        # How many of the mover's calls have ended, which tells a slow store from a stuck one.
        self.progress = 0
        self._host = host
        self._mover = mover
        self._room = buffer_pages
        self._most_keys = most_keys
        self._clock_ns = clock_ns
        # Keys that are thought to be in the store or on their way. Their next use costs a touch, and no copy.
        self._known: OrderedDict[bytes, None] = OrderedDict()
        self._touches: dict[bytes, int] = {}
        self._touching: Future[list[Use]] | None = None
        # A page is owed until it gets a slot, staged until that is filled, and then written.
        self._owed: OrderedDict[bytes, int] = OrderedDict()
        self._staged: deque[tuple[Use, int]] = deque()
        self._writing: deque[tuple[Future[list[str]], list[tuple[Use, int]]]] = deque()
        self._clearing: Future[None] | None = None
        # Why the last flush failed, if it did.
        self.clear_error = ""

    @property
    def clearing(self) -> bool:
        return self._clearing is not None

    @property
    def busy(self) -> bool:
        return bool(self._owed or self._staged or self._writing or self._touches or self._touching or self._clearing)

    def offer(self, keys: list[bytes]) -> None:
        """A sequence has let go of these pages."""
        now_ns = self._clock_ns()
        for index, key in enumerate(keys):
            (self._touches if key in self._known else self._owed)[key] = now_ns - index * PAGE_AGE_NS
        while len(self._owed) > self._most_keys:
            self._owed.popitem(last=False)
            self.misses["busy"] += 1
        self._stage()

    def remember(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._known[key] = None
            self._known.move_to_end(key)
        while len(self._known) > self._most_keys:
            self._touches.pop(self._known.popitem(last=False)[0], None)

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def advance(self) -> None:
        self._end_calls()
        self._stage()
        # Touches go first, or a write could push out the pages before its own.
        if self._touches and not self._touching:
            self._touching, self._touches = self._mover.touch([Use(*pair) for pair in self._touches.items()]), {}
        filled = []
        while self._staged and self._staged[0][1] not in self._host.unfilled:
            filled.append(self._staged.popleft())
        for start in range(0, len(filled), self._mover.batch_pages):
            batch = filled[start : start + self._mover.batch_pages]
            self._writing.append((self._mover.write(batch), batch))

    def flush(self) -> None:
        """The store is cleared after the write that is running."""
        self.give_up()
        self._clearing = self._mover.clear()

    def give_up(self) -> None:
        """Owes the store nothing any more."""
        self._release(list(self._staged))
        for future, _ in self._writing:
            future.cancel()
        for entries in (self._known, self._touches, self._owed, self._staged):
            entries.clear()
        self._touching = None

    def held_slots(self) -> Iterator[int]:
        for batch in (self._staged, *(batch for _, batch in self._writing)):
            yield from (slot for _, slot in batch)

    def _stage(self) -> None:
        staged = []
        while self._owed and self._room:
            key, used_ns = next(iter(self._owed.items()))
            if not self._host.can_get(key):
                self.misses["busy"] += 1
            elif (slot := self._host.hold(key)) is None:
                break
            else:
                self._staged.append((Use(key, used_ns), slot))
                self._room -= 1
                staged.append(key)
            del self._owed[key]
        self.remember(staged)

    def _end_calls(self) -> None:
        while self._writing and self._writing[0][0].done():
            future, batch = self._writing.popleft()
            self._release(batch)
            self.progress += 1
            outcomes = [] if future.cancelled() else future.result()
            self.written_pages += outcomes.count("")
            for (use, _), outcome in zip(batch, outcomes, strict=False):
                if outcome not in ("", "present"):
                    self.misses[outcome] += 1
                    self.forget([use.key])
        if self._touching and self._touching.done():
            lacking, self._touching = self._touching.result(), None
            self.progress += 1
            self.forget(use.key for use in lacking)
            self._owed.update(use for use in lacking if self._host.can_get(use.key))
        if self._clearing and self._clearing.done():
            error, self._clearing = self._clearing.exception(), None
            self.clear_error = f"its --kv-store could not be cleared: {error}" if error else ""
            if error:
                self.misses["io"] += 1
                log.error("the KV store could not be flushed, and is not read until it has been: %s", error)

    def _release(self, batch: list[tuple[Use, int]]) -> None:
        self._host.release(slot for _, slot in batch)
        self._room += len(batch)
