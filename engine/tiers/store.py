"""What a store of pages must do. One is opened for a single fingerprint and shard, and shows no other's pages."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Miss(Exception):
    """A page cannot be had. `cause` is one word, which becomes a metric's label."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Use(NamedTuple):
    key: bytes
    # Unix time. A store that is full drops the page that was used longest ago.
    used_ns: int


class Store(Protocol):
    """Any call may block. `read` comes from several threads at once, and the rest from one other."""

    @property
    def held_pages(self) -> int:
        """As last seen. This never blocks."""

    def read(self, key: bytes, into: memoryview) -> None:
        """Fills `into` with exactly what was written for `key`, or raises `Miss`."""

    def write(self, pages: Sequence[tuple[Use, memoryview]]) -> list[str]:
        """For each page: "" if it was written, "present" if a good copy was there, or else why it is not kept."""

    def touch(self, uses: Sequence[Use]) -> list[Use]:
        """Notes that these were used again, and returns those that it does not hold."""

    def clear(self) -> None:
        """Drops every page, whoever wrote it. Raises `OSError` if some may be left."""
