"""A radix tree over token prefixes, with one page on each edge.

A node is addressed by the digest of its whole path (`cluster/page_keys.py`), so the tree is a flat dictionary.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, KeysView
from itertools import chain, filterfalse

from baton.cluster.page_keys import extend_keys as extend_keys

# A router's id, and its name for the session.
SessionKey = tuple[str, str]


class PrefixCache:
    def __init__(self, on_change: Callable[[bytes], None] = lambda _: None) -> None:
        """`on_change` hears of each key that comes or goes."""
        self._on_change = on_change
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # Cached pages that nobody holds, least recently used first.
        self.idle: OrderedDict[int, None] = OrderedDict()
        # Those of them that no session keeps, which are evicted first.
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._keepers: dict[int, set[SessionKey]] = {}
        self.kept: dict[SessionKey, set[int]] = {}
        # Pages that a lower tier is copying. They keep their place in line, but are not evicted.
        self.pinned: set[int] = set()
        self.pinned_idle = 0

    def __contains__(self, page: int) -> bool:
        return page in self._key_of

    @property
    def keys(self) -> KeysView[bytes]:
        return self._page_of.keys()

    @property
    def spare_pages(self) -> int:
        return len(self._spare)

    def page_of(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def keys_of(self, pages: Iterable[int]) -> list[bytes]:
        """Of those that are cached."""
        return [self._key_of[page] for page in pages if page in self._key_of]

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def insert(self, key: bytes, page: int) -> None:
        """If another page already holds this prefix, that one stays."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self._on_change(key)

    def park(self, page: int) -> None:
        """Its last holder has let it go."""
        self.idle[page] = None
        self.pinned_idle += page in self.pinned
        if page not in self._keepers:
            self._spare[page] = None

    def unpark(self, page: int) -> None:
        del self.idle[page]
        self.pinned_idle -= page in self.pinned
        self._spare.pop(page, None)

    def pin(self, page: int) -> None:
        assert page not in self.pinned
        self.pinned.add(page)
        self.pinned_idle += page in self.idle

    def unpin(self, page: int) -> None:
        self.pinned.remove(page)
        self.pinned_idle -= page in self.idle

    def evict(self) -> int:
        page = next(filterfalse(self.pinned.__contains__, chain(self._spare, self.idle)))
        self.unpark(page)
        key = self._key_of.pop(page)
        del self._page_of[key]
        self._on_change(key)
        for session in self._keepers.pop(page, ()):
            self.kept[session].remove(page)
            if not self.kept[session]:
                del self.kept[session]
        return page

    def keep(self, session: SessionKey, pages: Iterable[int]) -> None:
        """These cached pages are evicted only when no other is left."""
        for page in pages:
            self.kept.setdefault(session, set()).add(page)
            self._keepers.setdefault(page, set()).add(session)
            self._spare.pop(page, None)

    def stop_keeping(self, session: SessionKey) -> None:
        for page in sorted(self.kept.pop(session, ()), reverse=True):
            self._keepers[page].remove(session)
            if not self._keepers[page]:
                del self._keepers[page]
                if page in self.idle:
                    self._spare[page] = None
