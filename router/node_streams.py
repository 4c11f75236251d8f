"""The router's stream to each node. Membership says whom to call; only a broken stream says that a node is gone."""

import asyncio
import logging
import time

import grpc

from baton.cluster.channels import open_channel
from baton.cluster.membership import Membership
from baton.cluster.outgoing import Outgoing
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.proto.node_pb2 import Job, RouterFrame
from baton.proto.node_pb2_grpc import NodeStub
from baton.router.dispatcher import Dispatcher

REDIAL_DELAY_S = 0.25

log = logging.getLogger(__name__)


class _Link:
    def __init__(self, router_id: str, node_id: str) -> None:
        self.frames = Outgoing(RouterFrame)
        self.frames.message().MergeFrom(RouterFrame(router_id=router_id, node_id=node_id))

    def submit(self, job: Job) -> None:
        self.frames.message(len(job.tokens)).jobs.append(job)

    def cancel(self, attempt: int) -> None:
        self.frames.message().cancels.append(attempt)


class NodeStreams:
    def __init__(self, router_id: str, membership: Membership, dispatcher: Dispatcher) -> None:
        self._router_id = router_id
        self._membership = membership
        self._dispatcher = dispatcher
        self._tasks: dict[str, asyncio.Task[None]] = {}
        membership.subscribe(self._call_newcomers)
        self._call_newcomers()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _call_newcomers(self) -> None:
        for member in self._membership.members.values():
            if member.role in (ROLE_PREFILL, ROLE_DECODE) and member.id not in self._tasks:
                self._tasks[member.id] = asyncio.create_task(self._stay_attached(member.id, member.address))

    async def _stay_attached(self, node_id: str, address: str) -> None:
        try:
            async with open_channel(address) as channel:
                while node_id in self._membership.members:
                    await self._attach(node_id, NodeStub(channel))
                    await asyncio.sleep(REDIAL_DELAY_S)
        finally:
            del self._tasks[node_id]
        self._call_newcomers()  # it may have come back while the channel was closing

    async def _attach(self, node_id: str, stub: NodeStub) -> None:
        link, reason = _Link(self._router_id, node_id), "it closed the stream"
        call = stub.Attach(aiter(link.frames))
        try:
            while (frame := await call.read()) is not grpc.aio.EOF:
                self._dispatcher.on_frame(node_id, link, frame, time.monotonic())
        except grpc.aio.AioRpcError as error:
            reason = error.details()
        except Exception:
            log.exception("dropping the stream to %s", node_id)
        finally:
            call.cancel()
            link.frames.close()
            if node := self._dispatcher.fleet.nodes.get(node_id):
                log.log(logging.WARNING if node.attempts else logging.DEBUG, "lost %s: %s", node_id, reason)
            self._dispatcher.on_node_lost(node_id, time.monotonic())
