"""Where one request's events wait for their reader."""

import asyncio

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb


class RouterLost(Exception):
    """The router went away or is draining. Another one may continue the request."""


class Inbox:
    """Holds at most one event: whatever arrives before the reader returns is merged into it."""

    def __init__(self) -> None:
        self._event: pb.GenerateEvent | None = None
        self._texts: list[str] = []
        self._failure: RequestError | RouterLost | None = None
        # A bare future, since an asyncio.Event would cost as much again for every token.
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, event: pb.GenerateEvent) -> None:
        if self._event is None:
            self._event = event
            self._wake()
            return
        # MergeFrom appends to lists but overwrites strings.
        if not self._texts:
            self._texts.append(self._event.text)
        self._texts.append(event.text)
        self._event.MergeFrom(event)

    def fail(self, failure: RequestError | RouterLost) -> None:
        """`get` raises `failure` once it has returned all that came before."""
        self._failure = failure
        self._wake()

    async def get(self) -> pb.GenerateEvent:
        while self._event is None:
            if self._failure:
                raise self._failure
            self._waiter = self._loop.create_future()
            await self._waiter
        event, self._event = self._event, None
        if self._texts:
            event.text = "".join(self._texts)
            self._texts.clear()
        return event

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
