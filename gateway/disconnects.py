"""Ends the work for a caller that has hung up."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.types import Receive

T = TypeVar("T")


async def until_disconnect(work: Awaitable[T], receive: Receive) -> T | None:
    """`work` runs in the caller's task, so it starts at once. A disconnect cancels it, by way of the timeout.

    The result is then None.
    """

    def cancel_work(_: object) -> None:
        if is_working:
            connection.reschedule(0)

    is_working = True
    try:
        async with asyncio.timeout(None) as connection:
            # The body has been read, so the next message is the disconnect.
            disconnect = asyncio.ensure_future(receive())
            disconnect.add_done_callback(cancel_work)
            return await work
    except TimeoutError:
        if not connection.expired():
            raise
        return None
    finally:
        is_working = False
        disconnect.cancel()
