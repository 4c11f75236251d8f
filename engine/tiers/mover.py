"""What the tiers' decisions ask of the threads that move bytes."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from baton.engine.tiers.store import Use
from baton.engine.tiers.store_read import StoreRead


class Mover(Protocol):
    """Every call returns at once, and whatever ends wakes the step loop. A slot is a page's place in host memory."""

    def copy_down(self, pages: Sequence[int], slots: Sequence[int]) -> Future[None]:
        """These end in the order of their calls."""

    def copy_up(self, slots: Sequence[int], pages: Sequence[int]) -> Future[float]:
        """Gives the seconds that the copy itself took."""


class StoreMover(Protocol):
    """The same for a store. All but `read` run in the order of their calls, and give what `Store` gives."""

    # How many pages a read or a write should take at once, and how many such reads run side by side.
    batch_pages: int
    readers: int

    @property
    def held_pages(self) -> int: ...

    def read(self, read: StoreRead) -> None: ...

    def write(self, pages: Sequence[tuple[Use, int]]) -> Future[list[str]]: ...

    def touch(self, uses: Sequence[Use]) -> Future[list[Use]]: ...

    def clear(self) -> Future[None]: ...
