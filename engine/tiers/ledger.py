"""Keeps a folder that several processes write within its size, by dropping the files that were used longest ago.

The files are the truth: a file's modification time is its last use. A small file holds their total size, so that a
write need not list them all, and its lock guards each change to that total. It is counted again whenever in doubt.
"""

import fcntl
import heapq
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_64_intdigest

# Nothing else in the folder is ever counted or deleted.
OWN_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}\.(page|[0-9a-f]{16}\.part)")
BLOCK_BYTES = 4096
MOST_CANDIDATES = 1 << 16
# A time further ahead than this comes from a wrong clock, and would keep its file for ever.
MOST_SKEW_NS = 60 * 10**9
_TOTAL = struct.Struct("<QQ")


def on_disk(size_bytes: int) -> int:
    return max(1, -(-size_bytes // BLOCK_BYTES)) * BLOCK_BYTES


class Ledger:
    """For one thread. Every other method is called inside `locked`."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes - BLOCK_BYTES  # the total's own file
        self.used_bytes = 0
        # The oldest files at the last count, with their times then. The oldest of all is last.
        self._candidates: list[tuple[int, str]] = []
        self._trusted = False
        # Under this lock, a count has found no file that is older than this.
        self._oldest_ns = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(f"{self._folder}/usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            record = os.pread(descriptor, _TOTAL.size, 0).ljust(_TOTAL.size, b"\0")
            self.used_bytes, checksum = _TOTAL.unpack(record)
            # A process that dies in here leaves no total. On a full disk there may be none, and files can still go.
            with suppress(OSError):
                os.pwrite(descriptor, bytes(_TOTAL.size), 0)
            if not self._trusted or checksum != xxh3_64_intdigest(record[:8]):
                self._count(before_ns=0)
                self._trusted = True
            self._oldest_ns = 0
            yield
            total = max(0, self.used_bytes).to_bytes(8, "little")
            with suppress(OSError):
                os.pwrite(descriptor, total + xxh3_64_intdigest(total).to_bytes(8, "little"), 0)
        finally:
            os.close(descriptor)

    def make_room(self, size_bytes: int, used_ns: int) -> bool:
        """For a file that was last used then. False if only files that were used later could make way."""
        while self.used_bytes + size_bytes > self._limit_bytes:
            if not self._candidates:
                if used_ns <= self._oldest_ns:
                    return False
                self._count(before_ns=used_ns)
                self._oldest_ns = 0 if self._candidates else used_ns
                continue
            listed_ns, name = self._candidates[-1]
            if listed_ns >= used_ns:
                return False
            self._candidates.pop()
            try:
                if _last_use_ns(os.lstat(f"{self._folder}/{name}")) == listed_ns:
                    self.remove(name)
            except FileNotFoundError:
                continue
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            size_bytes = on_disk(os.lstat(f"{self._folder}/{name}").st_size)
            os.unlink(f"{self._folder}/{name}")
            self.used_bytes -= size_bytes

    def rename(self, name: str, new_name: str) -> None:
        """In one step, so that a reader always finds one of the two files."""
        replaced_bytes = 0
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := os.lstat(f"{self._folder}/{new_name}")).st_mode):
                replaced_bytes = on_disk(status.st_size)
        os.rename(f"{self._folder}/{name}", f"{self._folder}/{new_name}")
        self.used_bytes -= replaced_bytes

    def remove_all(self, prefix: str | tuple[str, ...]) -> None:
        for name in [name for name, _ in self._files() if name.startswith(prefix)]:
            self.remove(name)
        self._count(before_ns=0)

    def _count(self, before_ns: int) -> None:
        def aged() -> Iterator[tuple[int, str]]:
            for name, status in self._files():
                self.used_bytes += on_disk(status.st_size)
                if (used_ns := _last_use_ns(status)) < before_ns:
                    yield used_ns, name

        self.used_bytes = 0
        self._candidates = heapq.nsmallest(MOST_CANDIDATES, aged())[::-1]

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        yield entry.name, entry.stat(follow_symlinks=False)


def _last_use_ns(status: os.stat_result) -> int:
    return status.st_mtime_ns if status.st_mtime_ns < time.time_ns() + MOST_SKEW_NS else 0
