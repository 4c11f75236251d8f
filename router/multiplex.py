"""Many requests on one caller's stream."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from baton.cluster.outgoing import Outgoing
from baton.proto import inference_pb2 as pb
from baton.router.admission import Admission
from baton.router.batches import Batch
from baton.router.open_request import OpenRequest

# A stream with this many unread messages takes no new request, so a caller that never reads holds bounded memory.
MAX_UNREAD_MESSAGES = 64
# Other callers get a turn this often, however much one message holds.
STARTS_PER_TURN = 64
CANCELS_PER_TURN = 1024


class Multiplexed:
    """One caller's stream of many requests. It ends when the caller has no more to send and all have ended."""

    def __init__(self, admission: Admission) -> None:
        self.events = Outgoing(pb.MultiplexResponse)
        self._admission = admission
        self._open: dict[int, OpenRequest] = {}
        # Those whose requests have not all arrived.
        self._batches: dict[int, Batch] = {}
        self._half_closed = False

    async def read(self, messages: AsyncIterator[pb.MultiplexRequest]) -> None:
        async for message in messages:
            for count, start in enumerate(message.starts, 1):
                self._start(start)
                if count % STARTS_PER_TURN == 0:
                    await self._take_turns()
            for count, tag in enumerate(message.cancels, 1):
                self._cancel(tag)
                if count % CANCELS_PER_TURN == 0:
                    await self._take_turns()
            await self._take_turns()
        self._half_closed = True
        self._close_if_done()

    def cancel_all(self) -> None:
        for request in list(self._open.values()):
            request.may_resume = True
            request.end()

    async def _take_turns(self) -> None:
        await asyncio.sleep(0)
        while len(self.events) > MAX_UNREAD_MESSAGES:
            await asyncio.sleep(0.05)

    def _start(self, start: pb.MultiplexRequest.Start) -> None:
        self._cancel(start.tag)  # a tag that is used again must not orphan its first request
        if start.batch and start.batch not in self._batches:
            self._batches[start.batch] = Batch(start.batch_size, partial(self._batches.pop, start.batch))
        request = self._admission.start(start, self.events, self._on_end, self._batches.get(start.batch))
        if not request.ended:
            self._open[start.tag] = request

    def _cancel(self, tag: int) -> None:
        if request := self._open.get(tag):
            request.end()

    def _on_end(self, tag: int) -> None:
        self._open.pop(tag, None)
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._half_closed and not self._open:
            self.events.close()
