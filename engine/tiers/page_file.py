"""One page as a file. docs/caching.md gives the format, which every later release must be able to read."""

import os
import stat
import struct
from hashlib import sha256

from xxhash import xxh3_128

from baton.engine.tiers.store import Miss
from baton.proto.cluster_pb2 import Fingerprint

MAGIC = b"BATONKV\n"
VERSION = 1
# Magic, version, the page's bytes, identity, key. The checksum follows, and then the page.
_FIELDS = struct.Struct("<8sIQ32s32s")
HEADER_BYTES = _FIELDS.size + xxh3_128().digest_size


def identity_of(fingerprint: Fingerprint, shard: int, shards: int) -> bytes:
    """Fields that are unset do not count, so that a release which adds one still finds the older pages."""
    lines = [f"{field.name}={value}" for field, value in fingerprint.ListFields()] + [f"shard={shard}/{shards}"]
    return sha256("".join(f"{line}\n" for line in lines).encode()).digest()


def header_of(identity: bytes, key: bytes, page: memoryview) -> bytes:
    fields = _FIELDS.pack(MAGIC, VERSION, len(page), identity, key)
    checksum = xxh3_128(fields)
    checksum.update(page)  # which lets other threads run
    return fields + checksum.digest()


def read_page(path: str, identity: bytes, key: bytes, into: memoryview) -> None:
    """Raises `Miss` unless the file is exactly that page, or `OSError`."""
    header = bytearray(HEADER_BYTES)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Miss("foreign")
        read_bytes = os.readv(descriptor, [header, into])
    finally:
        os.close(descriptor)
    if read_bytes < HEADER_BYTES:
        raise Miss("torn")
    magic, version, *names = _FIELDS.unpack_from(header)
    if magic == MAGIC and version != VERSION:
        raise Miss("version")
    if magic != MAGIC or names != [len(into), identity, key]:
        raise Miss("foreign")
    if not read_bytes == status.st_size == HEADER_BYTES + len(into):
        raise Miss("torn")
    if header != header_of(identity, key, into):
        raise Miss("corrupt")
