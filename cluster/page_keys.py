"""The names of KV pages.

A page's key is the digest of its whole prefix, so the same key names the same KV on every node of a cluster. The digest
is cryptographic because a collision would hand one tenant another's KV.
"""

from array import array
from hashlib import sha256
from struct import iter_unpack

from baton.proto.node_pb2 import Job


def model_of(job: Job) -> str:
    """What a job's KV depends on besides its tokens and namespace. Empty for the model as the nodes started it."""
    return f"{job.weights}/{job.adapter}" if job.weights or job.adapter else ""


def extend_keys(
    keys: list[bytes], tokens: "array[int]", namespace: str, page_size: int, page_count: int, model: str = ""
) -> None:
    """Grows `keys` to cover the first `page_count` pages of `tokens`. `model` is from `model_of`."""
    if page_count <= len(keys):
        return
    data, size = tokens[len(keys) * page_size : page_count * page_size].tobytes(), page_size * tokens.itemsize
    # The namespace is a caller's text, so it comes last, where it cannot pass for a model.
    key = keys[-1] if keys else sha256(f"{model}namespace:{namespace}".encode()).digest()
    new_hash = sha256().copy  # quicker than the constructor
    for (page,) in iter_unpack(f"{size}s", data):
        digest = new_hash()
        digest.update(key + page)
        keys.append(key := digest.digest())


def short_key(key: bytes) -> int:
    """What routers know a page by. A collision here only misplaces a request."""
    return int.from_bytes(key[:8], "little")
