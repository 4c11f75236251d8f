"""The names of KV pages.

A page's key is the digest of its whole prefix, so the same key names the same KV on every node of a cluster. The digest
is cryptographic because a collision would hand one tenant another's KV.
"""

from array import array
from hashlib import sha256
from struct import iter_unpack


def extend_keys(keys: list[bytes], tokens: "array[int]", namespace: str, page_size: int, page_count: int) -> None:
    """Grows `keys` to cover the first `page_count` pages of `tokens`."""
    if page_count <= len(keys):
        return
    data, size = tokens[len(keys) * page_size : page_count * page_size].tobytes(), page_size * tokens.itemsize
    key = keys[-1] if keys else sha256(b"namespace:" + namespace.encode()).digest()
    new_hash = sha256().copy  # quicker than the constructor
    for (page,) in iter_unpack(f"{size}s", data):
        digest = new_hash()
        digest.update(key + page)
        keys.append(key := digest.digest())


def short_key(key: bytes) -> int:
    """What routers know a page by. A collision here only misplaces a request."""
    return int.from_bytes(key[:8], "little")
