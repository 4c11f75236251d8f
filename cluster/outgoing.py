"""Messages on their way into a stream. What is added while the stream is busy joins one message."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

M = TypeVar("M")

# In tokens, or things of that size. It keeps a message far below the 4 MiB that gRPC clients accept by default.
MESSAGE_WEIGHT = 4096
# For weighing what is not a token. Something heavy joins at most a megabyte, and ends its message.
BYTES_PER_WEIGHT = 256


class Outgoing(Generic[M]):
    def __init__(self, new_message: Callable[[], M]) -> None:
        self._new_message = new_message
        self._messages: deque[M] = deque()
        self._last_weight = 0
        self._closed = False
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._messages)

    def message(self, weight: int = 1) -> M:
        """The message to add something of this weight to, before the next `await`."""
        if not self._messages or self._last_weight >= MESSAGE_WEIGHT:
            self._messages.append(self._new_message())
            self._last_weight = 0
            self._changed.set()
        self._last_weight += weight
        return self._messages[-1]

    def close(self) -> None:
        """Ends the iteration once what is waiting has gone."""
        self._closed = True
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[M]:
        while self._messages or not self._closed:
            if self._messages:
                yield self._messages.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()
