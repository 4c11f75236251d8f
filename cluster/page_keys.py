"""The names of KV pages.

A page's key is the digest of its whole prefix, so the same key names the same KV on every node of a cluster. The digest
is cryptographic because a collision would hand one tenant another's KV.
"""

from array import array
from hashlib import sha256


def extend_keys(keys: list[bytes], tokens: "array[int]", namespace: str, page_size: int, page_count: int) -> None:
    """Grows `keys` to cover the first `page_count` pages of `tokens`."""
    for index in range(len(keys), page_count):
        parent = keys[-1] if keys else sha256(b"namespace:" + namespace.encode()).digest()
        keys.append(sha256(parent + tokens[index * page_size : (index + 1) * page_size].tobytes()).digest())


def short_key(key: bytes) -> int:
    """What routers know a page by. A collision here only misplaces a request."""
    return int.from_bytes(key[:8], "little")
