"""The router's stream to each node. Membership says whom to call; only a broken stream says that a node is gone."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc

from baton.cluster.channels import MAX_JOBS_MESSAGE_BYTES, open_channel
from baton.cluster.membership import Membership
from baton.cluster.outgoing import MESSAGE_WEIGHT, Outgoing
from baton.cluster.secret import Handshake
from baton.cluster.tls import MutualTls
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.proto.node_pb2 import Job, Needs, NodeFrame, RouterFrame
from baton.proto.node_pb2_grpc import NodeStub
from baton.router.dispatcher import Dispatcher
from baton.router.flushes import Flushes
from baton.router.node_calls import NodeCalls
from baton.router.node_view import NodeView

REDIAL_DELAY_S = 0.25
# Jobs that are placed in one turn of the loop, as a batch's are, share a frame up to this size.
FRAME_BYTES = 8 << 20
LONG_JOB_TOKENS = 4096

log = logging.getLogger(__name__)


class _Link:
    def __init__(self) -> None:
        self.frames = Outgoing(RouterFrame)

    def submit(self, job: Job) -> None:
        # Sizing a job costs as much as serialising it.
        if job.media:
            size = FRAME_BYTES
        elif len(job.tokens) >= LONG_JOB_TOKENS:
            size = 4 * len(job.tokens) + len(job.input_embeds) + job.sampling.ByteSize()
        else:
            size = job.ByteSize()
        self.frames.message(1 + size * MESSAGE_WEIGHT // FRAME_BYTES).jobs.add().CopyFrom(job)

    def cancel(self, attempt: int) -> None:
        self.frames.message().cancels.append(attempt)

    def release(self) -> None:
        self.frames.message().released = True

    def close_session(self, name: str) -> None:
        self.frames.message().closed_sessions.append(name)

    def flush(self, flush_id: int) -> None:
        self.frames.message().flushes.append(flush_id)

    def want_cache(self) -> None:
        self.frames.message().wants_cache = True


class NodeStreams:
    def __init__(
        self, router_id: str, membership: Membership, dispatcher: Dispatcher, secret: str, tls: MutualTls | None
    ) -> None:
        self.flushes = Flushes(dispatcher.fleet)
        self.calls = NodeCalls()
        # Each hears of a broken stream and its reason, while the node still has its requests.
        self.on_lost: list[Callable[[NodeView, str], None]] = []
        self._secret = secret
        self._tls = tls
        self._router_id = router_id
        self._membership = membership
        self._dispatcher = dispatcher
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._links: dict[str, _Link] = {}
        dispatcher.follower.send = self._send_needs
        membership.subscribe(self._call_newcomers)
        self._call_newcomers()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _send_needs(self, node_id: str, needs: Needs) -> None:
        if link := self._links.get(node_id):
            link.frames.message().needs.CopyFrom(needs)

    def _call_newcomers(self) -> None:
        for member in self._membership.members.values():
            if member.role in (ROLE_PREFILL, ROLE_DECODE) and member.id not in self._tasks:
                self._tasks[member.id] = asyncio.create_task(self._stay_attached(member.id, member.address))

    async def _stay_attached(self, node_id: str, address: str) -> None:
        try:
            async with open_channel(address, self._tls, message_bytes=MAX_JOBS_MESSAGE_BYTES) as channel:
                level = logging.WARNING
                while node_id in self._membership.members:
                    reason = await self._attach(node_id, NodeStub(channel))
                    if node := self._dispatcher.fleet.nodes.get(node_id):
                        level = logging.INFO if node.released else logging.WARNING
                        for listener in self.on_lost:
                            listener(node, reason)
                    log.log(level, "no stream to %s: %s", node_id, reason)
                    level = logging.DEBUG  # once is enough
                    self._dispatcher.on_node_lost(node_id, time.monotonic())
                    self.flushes.on_node_lost(node_id)
                    self.calls.on_node_lost(node_id)
                    await asyncio.sleep(REDIAL_DELAY_S)
        finally:
            del self._tasks[node_id]
        self._call_newcomers()  # it may have come back while the channel was closing

    async def _attach(self, node_id: str, stub: NodeStub) -> str:
        """Serves one stream, and says why it ended."""
        link, handshake = _Link(), Handshake(self._secret, node_id)
        call = stub.Attach(aiter(link.frames))
        frames = aiter(call)
        try:
            proof = handshake.prove("caller", (await anext(frames, NodeFrame())).proof)
            link.frames.message().MergeFrom(RouterFrame(router_id=self._router_id, node_id=node_id, proof=proof))
            if not handshake.accepts("answerer", (await anext(frames, NodeFrame())).proof):
                return "it did not prove the cluster's secret"
            self._links[node_id] = link
            self.calls.on_attached(node_id, link.frames)
            async for frame in frames:
                self._dispatcher.on_frame(node_id, link, frame, time.monotonic())
                self.flushes.on_answers(node_id, frame.flushed)
                self.calls.on_answers(node_id, frame.answers)
            return "it closed the stream"
        except grpc.aio.AioRpcError as error:
            return str(error.details())
        except Exception:
            log.exception("cannot handle a frame from %s", node_id)
            return "the router dropped it"
        finally:
            self._links.pop(node_id, None)
            call.cancel()
            link.frames.close()
