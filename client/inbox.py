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
        self._changed = asyncio.Event()

    def put(self, event: pb.GenerateEvent) -> None:
        if self._event is None:
            self._event = event
            self._changed.set()
            return
        # MergeFrom appends to lists but overwrites strings.
        if not self._texts:
            self._texts.append(self._event.text)
        self._texts.append(event.text)
        self._event.MergeFrom(event)

    def fail(self, failure: RequestError | RouterLost) -> None:
        """`get` raises `failure` once it has returned all that came before."""
        self._failure = failure
        self._changed.set()

    async def get(self) -> pb.GenerateEvent:
        while self._event is None:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        event, self._event = self._event, None
        if self._texts:
            event.text = "".join(self._texts)
            self._texts.clear()
        return event
