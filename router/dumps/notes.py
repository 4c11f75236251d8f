"""What a router tells its keeper, and the counters that the two share."""

import mmap
from enum import IntEnum

import msgspec

from baton.cluster.dump_format import Answer, Header, Json

LENGTH_BYTES = 4


class Begin(msgspec.Struct, tag=True):
    """The first note."""

    header: Header
    requests_folder: str | None
    limit_bytes: int
    crash_folder: str | None
    # Keys the digests that stand in for salts and session ids.
    mask_key: bytes


class Opened(msgspec.Struct, tag=True):
    number: int
    arrived_at: float
    request: bytes


class Accepted(msgspec.Struct, tag=True):
    number: int
    seed: int
    max_new_tokens: int


class Ended(msgspec.Struct, tag=True):
    number: int
    outcome: str
    error: str = ""
    first_token_s: float | None = None
    duration_s: float | None = None
    answers: list[Answer] = []
    weight_versions: list[str] = []
    adapter_digest: str = ""


class Nodes(msgspec.Struct, tag=True):
    nodes: list[Json]


class NodeCrashed(msgspec.Struct, tag=True):
    reason: str
    rids: list[str]


class Goodbye(msgspec.Struct, tag=True):
    """The last note. Without `crash`, the router has drained."""

    crash: str = ""


Note = Begin | Opened | Accepted | Ended | Nodes | NodeCrashed | Goodbye


def frame(note: Note) -> bytes:
    data = msgspec.msgpack.encode(note)
    return len(data).to_bytes(LENGTH_BYTES) + data


class Count(IntEnum):
    """Only one thread adds to each."""

    WRITTEN = 0
    # Dropped because the keeper is behind or gone, because the disk is behind, and because a write failed.
    NOT_SENT = 1
    NOT_QUEUED = 2
    NOT_WRITTEN = 3
    CRASHES_WRITTEN = 4
    CRASHES_NOT_QUEUED = 5
    CRASHES_NOT_WRITTEN = 6
    CRASHES_NOT_SENT = 7


COUNTS_BYTES = 8 * len(Count)


def shared_counts(fd: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(fd, COUNTS_BYTES)).cast("Q")
