"""Requests that one router is to admit as one."""

import asyncio
import secrets
from typing import NamedTuple

# A router takes no larger batch.
MAX_BATCH_SIZE = 4096


class Seat(NamedTuple):
    """As in `MultiplexRequest.Start`."""

    batch: int
    batch_size: int


class Together:
    """Give it to `size` calls of `Client.generate`, and read them all at once. `key` picks their router.

    Each try is one batch, of all the requests that no router has accepted yet.
    """

    def __init__(self, size: int, key: str = "") -> None:
        self.key = key or secrets.token_hex(16)
        self._unaccepted = size
        self._waiting: dict[asyncio.Future[Seat], None] = {}

    async def gather(self) -> Seat:
        """Returns to all in order and in one turn of the event loop, so they see the same routers."""
        seat: asyncio.Future[Seat] = asyncio.get_running_loop().create_future()
        self._waiting[seat] = None
        seat.get_loop().call_soon(self._release_if_whole)  # not at once, or the last would go first
        try:
            return await seat
        finally:
            self._waiting.pop(seat, None)

    def leave(self) -> None:
        """For a request that was accepted, has ended, or must go to another router."""
        self._unaccepted -= 1
        self._release_if_whole()

    def _release_if_whole(self) -> None:
        if not self._waiting or len(self._waiting) < self._unaccepted:
            return
        waiting = [each for each in self._waiting if not each.done()]
        self._waiting.clear()
        seat = Seat(secrets.randbits(63) + 1, len(waiting))
        for each in waiting:
            each.set_result(seat)
