"""A radix tree over token prefixes, with one page on each edge.

A node is addressed by the digest of its whole path, so the tree is a flat dictionary, and the same key names the same
KV on every node of a cluster. The digest is cryptographic because a collision would hand one tenant another's KV.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256


def extend_keys(keys: list[bytes], tokens: "array[int]", namespace: str, page_size: int, page_count: int) -> None:
    """Grows `keys` to cover the first `page_count` pages of `tokens`."""
    for index in range(len(keys), page_count):
        parent = keys[-1] if keys else sha256(b"namespace:" + namespace.encode()).digest()
        keys.append(sha256(parent + tokens[index * page_size : (index + 1) * page_size].tobytes()).digest())


class PrefixCache:
    def __init__(self) -> None:
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # Cached pages that nobody holds, least recently used first.
        self.idle: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, page: int) -> bool:
        return page in self._key_of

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

    def evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
