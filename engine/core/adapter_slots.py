"""Which adapters are on the device. Each has a slot there, and is known by its digest.

An admitted sequence holds its adapter, and no more adapters are held or pinned than there are slots. A sequence that
finds none free waits here, outside the scheduler's queue. Later ones that need a slot wait behind it, even if their
adapter has one, so that it cannot starve. Those of the base model or of a pinned adapter pass.
"""

from collections import Counter
from collections.abc import Collection

from baton.engine.core.sequence import Sequence

# The adapter of the steps that warm up. No digest looks like this.
BLANK = "blank"


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self.pinned: frozenset[str] = frozenset()
        # How many times an adapter has been given a slot.
        self.paged_in = 0
        # By attempt.
        self.waiting: dict[int, Sequence] = {}
        self._first: Sequence | None = None
        self._changed = False
        self._holders: Counter[str] = Counter()
        # The slot of each adapter that has one, least recently used first.
        self._slots: dict[str, int] = {}
        self._free = list(reversed(range(count)))

    def pin(self, digests: Collection[str]) -> None:
        assert len(set(digests)) < self.count, "one slot stays for the others"
        self.pinned, self._changed = frozenset(digests), True

    def hold(self, digest: str) -> None:
        self._holders[digest] += 1

    def let_go(self, digest: str) -> None:
        self._holders[digest] -= 1
        if not self._holders[digest]:
            del self._holders[digest]
            self._changed = True

    def defer(self, sequence: Sequence) -> bool:
        """Whether the sequence must wait for a slot. It is then one of those `waiting`."""
        digest = sequence.adapter
        behind = self._first is not None and self._first.rank < sequence.rank
        fits = digest in self._holders or len({digest, *self._holders, *self.pinned}) <= self.count
        if fits and (digest in self.pinned or not behind):
            return False
        self.waiting[sequence.attempt] = sequence
        self._first = self._first if behind else sequence
        return True

    def withdraw(self, sequence: Sequence) -> bool:
        """Whether it was waiting here."""
        self._changed |= sequence is self._first
        return self.waiting.pop(sequence.attempt, None) is not None

    def take_waiting(self) -> list[Sequence]:
        """All that wait, once they have reason to try again."""
        if not self._changed:
            return []
        waiting = list(self.waiting.values())
        self.waiting, self._first, self._changed = {}, None, False
        return waiting

    def place(self, digests: Collection[str]) -> tuple[dict[str, int], list[str]]:
        """The slots of one step's adapters, and those adapters that must first be copied into theirs."""
        missing = [digest for digest in digests if digest not in self._slots]
        self.paged_in += len(set(missing) - {BLANK})
        for digest in digests:
            self._slots[digest] = self._slots.pop(digest) if digest in self._slots else self._vacate(digests)
        return {digest: self._slots[digest] for digest in digests}, missing

    def forget(self, digest: str) -> None:
        if digest in self._slots:
            self._free.append(self._slots.pop(digest))

    def _vacate(self, needed: Collection[str]) -> int:
        """A pinned adapter gives way only to sequences that were admitted before the pins left them no room."""
        if self._free:
            return self._free.pop()
        idle = (digest for digest in self._slots if digest not in needed)
        return self._slots.pop(min(idle, key=lambda digest: (digest in self.pinned, digest in self._holders)))
