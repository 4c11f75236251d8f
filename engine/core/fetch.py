"""Pages that come from somewhere else in place of being computed: a lower tier of the cache, or a peer."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from baton.engine.core.page_pool import PagePool
from baton.engine.core.sequence import Sequence


@dataclass(eq=False)
class Fetch:
    """The full pages that a sequence lacks. It holds a reference to each until `Fetches.end`."""

    sequence: Sequence
    # The index, within the sequence, of the first page here.
    first_page: int
    keys: list[bytes]
    # Where they go in the pool. No step touches these meanwhile.
    pages: "array[int]"
    # Which of the scheduler's sources has it.
    source_index: int = 0
    # The sequence has ended or given its pages up, so the source may stop early.
    abandoned: bool = False


class Source(Protocol):
    # The key of its `TierLoad`.
    name: str

    def begin(self, fetch: Fetch) -> bool:
        """Starts to fill the leading pages, and returns at once. False if it has none, or computing is faster.

        After True, it owes one `Fetches.end`: later, on the step loop's thread, when it writes no more.
        """


class Fetches:
    """The fetches under way in one pool."""

    def __init__(self, pool: PagePool) -> None:
        # In the order in which they are tried.
        self.sources: list[Source] = []
        self.hit_tokens: Counter[str] = Counter()
        self.ended: list[tuple[Fetch, int]] = []
        self._pool = pool
        self._open: dict[Fetch, None] = {}
        # Those that a sequence still waits for, by its attempt and by their first key.
        self._by_attempt: dict[int, Fetch] = {}
        self._by_first_key: dict[bytes, Fetch] = {}

    def begin(self, sequence: Sequence, stop_page: int, first_source: int) -> bool:
        """Whether a source is now filling the sequence's missing pages below `stop_page`."""
        wanted = slice(sequence.computed // self._pool.page_size, stop_page)
        if wanted.start >= stop_page or not self.sources:
            return False
        fetch = Fetch(sequence, wanted.start, sequence.page_keys[wanted], sequence.pages[wanted])
        for fetch.source_index in range(first_source, len(self.sources)):
            if self.sources[fetch.source_index].begin(fetch):
                self._pool.retain(fetch.pages)
                self._open[fetch] = None
                self._by_attempt[sequence.attempt] = self._by_first_key[fetch.keys[0]] = fetch
                return True
        return False

    def end(self, fetch: Fetch, page_count: int) -> None:
        """Its first `page_count` pages are whole in the pool, and nothing more will be written."""
        del self._open[fetch]
        self._pool.release(fetch.pages)
        if not fetch.abandoned:
            self.ended.append((fetch, page_count))

    def take_ended(self) -> list[tuple[Fetch, int]]:
        ended, self.ended = [pair for pair in self.ended if not pair[0].abandoned], []
        for fetch, page_count in ended:
            self._forget(fetch)
            self.hit_tokens[self.sources[fetch.source_index].name] += page_count * self._pool.page_size
        return ended

    def abandon(self, sequence: Sequence) -> None:
        if fetch := self._by_attempt.get(sequence.attempt):
            fetch.abandoned = True
            self._forget(fetch)

    def brings(self, keys: list[bytes]) -> bool:
        """Whether a fetch starts with one of these."""
        return any(key in self._by_first_key for key in keys)

    def held_pages(self) -> Iterator[int]:
        for fetch in self._open:
            yield from fetch.pages

    def _forget(self, fetch: Fetch) -> None:
        del self._by_attempt[fetch.sequence.attempt]
        self._by_first_key.pop(fetch.keys[0], None)
