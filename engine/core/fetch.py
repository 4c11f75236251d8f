"""Pages that come from somewhere else in place of being computed: a lower tier of the cache, or a peer."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from baton.cluster.costs import CostModel
from baton.engine.core.page_pool import PagePool
from baton.engine.core.sequence import Sequence

# A fetch leaves the device to other requests, so it wins where computing is faster by less than this.
TIE_S = 0.02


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

    def saved_s(self, page_count: int, page_size: int, costs: CostModel, chunk_tokens: int) -> float:
        """The computing that its first so many pages would spare."""
        start, end = self.first_page * page_size, len(self.sequence.tokens)
        rest_s = costs.prompt_s(start + page_count * page_size, end, chunk_tokens)
        return costs.prompt_s(start, end, chunk_tokens) - rest_s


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
        # By attempt: sequences that wait outside the queue for another's fetch, each with that fetch's first key.
        self.followers: dict[int, tuple[Sequence, bytes]] = {}
        self._pool = pool
        self._open: dict[Fetch, None] = {}
        # Those that a sequence still waits for, by its attempt and by their first key.
        self._by_attempt: dict[int, Fetch] = {}
        self._by_first_key: dict[bytes, Fetch] = {}

    @property
    def returning(self) -> bool:
        """Whether a source is about to give back pages that no sequence wants."""
        return any(fetch.abandoned for fetch in self._open)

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

    def follow(self, sequence: Sequence, page: int) -> bool:
        """Whether a fetch starts with this page of the sequence, which is then one of the `followers`."""
        keys = sequence.page_keys
        if follows := page < len(keys) and keys[page] in self._by_first_key:
            self.followers[sequence.attempt] = sequence, keys[page]
        return follows

    def take_followers(self) -> list[Sequence]:
        """Those whose wait is over."""
        done = [attempt for attempt, (_, key) in self.followers.items() if key not in self._by_first_key]
        return [self.followers.pop(attempt)[0] for attempt in done]

    def held_pages(self) -> Iterator[int]:
        for fetch in self._open:
            yield from fetch.pages

    def _forget(self, fetch: Fetch) -> None:
        del self._by_attempt[fetch.sequence.attempt]
        self._by_first_key.pop(fetch.keys[0], None)
