"""Where one request's events wait for their reader."""

import asyncio
from collections import deque

from baton.client.merge import Merge
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb


class RouterLost(Exception):
    """The router went away or is draining. Another one may continue the request."""


class Inbox:
    """Holds one event for each choice and weight version: what arrives before the reader returns is merged into it."""

    def __init__(self, choices: int = 1) -> None:
        # For whoever puts events: how many finishes are still to come.
        self.open_choices = choices
        self._events: dict[int, pb.GenerateEvent] = {}
        self._merges: dict[int, Merge] = {}
        # Events that take no more, since the weights changed after them.
        self._closed: deque[pb.GenerateEvent] = deque()
        self._failure: RequestError | RouterLost | None = None
        # A bare future, since an asyncio.Event would cost as much again for every token.
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, event: pb.GenerateEvent) -> None:
        choice = event.choice
        first = self._events.setdefault(choice, event)
        if first is event:
            self._wake()
            return
        if first.token_ids and event.weight_version not in ("", first.weight_version):
            self._closed.append(self._take(choice))
            self._events[choice] = event
            return
        if choice not in self._merges:
            self._merges[choice] = Merge(first)
        self._merges[choice].add(event)

    def fail(self, failure: RequestError | RouterLost) -> None:
        """`get` raises `failure` once it has returned all that came before."""
        self._failure = failure
        self._wake()

    async def get(self) -> pb.GenerateEvent:
        """The event of the choice that has waited longest."""
        while not self._events:
            if self._failure:
                raise self._failure
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._closed.popleft() if self._closed else self._take(next(iter(self._events)))

    def _take(self, choice: int) -> pb.GenerateEvent:
        event = self._events.pop(choice)
        return self._merges.pop(choice).event() if choice in self._merges else event

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
