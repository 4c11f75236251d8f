"""The names of KV pages.

A page's key is the digest of its whole prefix, so the same key names the same KV on every node of a cluster. The digest
is cryptographic because a collision would hand one tenant another's KV.
"""

from array import array
from collections.abc import Mapping
from hashlib import sha256
from struct import iter_unpack, pack

from baton.proto.node_pb2 import Job


def model_of(job: Job) -> str:
    """What a job's KV depends on besides its tokens and namespace. Empty for the model as the nodes started it."""
    return f"{job.weights}/{job.adapter}" if job.weights or job.adapter else ""


def media_marks(job: Job, page_size: int, first_page: int = 0) -> dict[int, bytes]:
    """What the tokens do not say about the pages in which images or clips begin, by index from `first_page`."""
    marks: dict[int, bytes] = {}
    for media in job.media:
        page = media.runs[0].start // page_size - first_page
        runs = b"".join(pack("<II", run.start, run.length) for run in media.runs)
        marks[page] = marks.get(page, b"") + sha256(media.digest + runs).digest()
    return marks


def extend_keys(
    keys: list[bytes],
    tokens: "array[int]",
    namespace: str,
    page_size: int,
    page_count: int,
    model: str = "",
    marks: Mapping[int, bytes] | None = None,
) -> None:
    """Grows `keys` to cover the first `page_count` pages of `tokens`. See `model_of` and `media_marks`."""
    if page_count <= len(keys):
        return
    data, size = tokens[len(keys) * page_size : page_count * page_size].tobytes(), page_size * tokens.itemsize
    # The namespace is a caller's text, so it comes last, where it cannot pass for a model.
    key = keys[-1] if keys else sha256(f"{model}namespace:{namespace}".encode()).digest()
    new_hash = sha256().copy  # quicker than the constructor
    for (page,) in iter_unpack(f"{size}s", data):
        digest = new_hash()
        digest.update(key + page)
        if marks:
            digest.update(marks.get(len(keys), b""))
        keys.append(key := digest.digest())


def short_key(key: bytes) -> int:
    """What routers know a page by. A collision here only misplaces a request."""
    return int.from_bytes(key[:8], "little")
