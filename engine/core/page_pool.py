"""Who holds which KV page. A page is free, cached (kept for reuse, and evictable) or in use."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from baton.engine.core.cache_log import CacheLog
from baton.engine.core.prefix_cache import PrefixCache
from baton.proto.cluster_pb2 import PageCounts


class PagePool:
    def __init__(self, total_pages: int, page_size: int) -> None:
        self.total_pages = total_pages
        self.page_size = page_size
        self.log = CacheLog()
        self.cache = PrefixCache(self.log.touch)
        # Hears the keys of each sequence's cached pages, in order, when it has let them go.
        self.on_retire: Callable[[list[bytes]], None] | None = None
        self._references = [0] * total_pages
        # A stack, so that memory which is already resident is used again first.
        self._free = list(reversed(range(total_pages)))

    @property
    def available(self) -> int:
        return len(self._free) + len(self.cache.idle) - self.cache.pinned_idle

    @property
    def returning(self) -> int:
        """Pages that will be available once a lower tier has copied them."""
        return self.cache.pinned_idle

    @property
    def spare(self) -> int:
        """Pages that are free, or that neither a request nor a session keeps."""
        return len(self._free) + self.cache.spare_pages

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def counts(self) -> PageCounts:
        in_use = self.total_pages - len(self._free) - len(self.cache.idle)
        return PageCounts(total=self.total_pages, free=len(self._free), cached=len(self.cache.idle), in_use=in_use)

    def available_beside(self, pages: Iterable[int]) -> int:
        """What could still be allocated after retaining these cached pages."""
        return self.available - sum(page in self.cache.idle and page not in self.cache.pinned for page in pages)

    def allocate(self) -> int:
        page = self._free.pop() if self._free else self.cache.evict()
        self._references[page] = 1
        return page

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                self.cache.unpark(page)
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """The one way to give pages back. The last goes first, so that leaves are evicted before their parents."""
        for page in reversed(pages):
            assert self._references[page] > 0, f"page {page} was released twice"
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self.cache:
                self.cache.park(page)
            else:
                self._free.append(page)

    def retire(self, pages: Sequence[int]) -> None:
        """Releases all of a sequence's pages."""
        self.release(pages)
        if self.on_retire:
            self.on_retire(self.cache.keys_of(pages))

    def flush(self) -> int:
        """Forgets every prefix, and returns how many pages that frees. Pages in use stay with their holders."""
        idle, self.cache = self.cache.idle, PrefixCache(self.log.touch)
        self.log.start_over()
        self._free += sorted(idle, reverse=True)
        return len(idle)

    def check(self, held: Iterable[int]) -> None:
        """Asserts that the books balance, given every reference that anybody holds."""
        expected = Counter(held)
        assert self._references == [expected[page] for page in range(self.total_pages)], (
            "a page leaked or lost its owner"
        )
        assert sorted([*self._free, *self.cache.idle, *expected]) == list(range(self.total_pages))
        assert not any(page in self.cache for page in self._free)
        assert self.cache.pinned_idle == sum(page in self.cache.idle for page in self.cache.pinned)
