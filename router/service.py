"""The public gRPC API."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from baton.cluster.channels import open_channel
from baton.cluster.membership import Membership
from baton.cluster.outgoing import Outgoing
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_PREFILL, ROLE_ROUTER, STATE_STARTING, Member
from baton.proto.inference_pb2_grpc import InferenceServicer, InferenceStub
from baton.router.admission import Admission
from baton.router.open_request import OpenRequest
from baton.router.placement import Fleet

# A stream with this many unread messages takes no new request, so a caller that never reads holds bounded memory.
MAX_UNREAD_MESSAGES = 64
PEER_TIMEOUT_S = 2.0

STATUS_OF_ERROR = {
    pb.ERROR_CODE_INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_DUPLICATE_REQUEST: grpc.StatusCode.ALREADY_EXISTS,
    pb.ERROR_CODE_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_CODE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_DRAINING: grpc.StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    pb.ERROR_CODE_INTERNAL: grpc.StatusCode.INTERNAL,
}

log = logging.getLogger(__name__)


class _Multiplexed:
    """One caller's stream of many requests. It ends when the caller has no more to send and all have ended."""

    def __init__(self, admission: Admission) -> None:
        self.events = Outgoing(pb.MultiplexResponse)
        self._admission = admission
        self._open: dict[int, OpenRequest] = {}
        self._half_closed = False

    async def read(self, messages: AsyncIterator[pb.MultiplexRequest]) -> None:
        async for message in messages:
            for start in message.starts:
                self._cancel(start.tag)  # a tag that is used again must not orphan its first request
                request = self._admission.start(start, self.events, self._on_end)
                if not request.ended:
                    self._open[start.tag] = request
            for tag in message.cancels:
                self._cancel(tag)
            while len(self.events) > MAX_UNREAD_MESSAGES:
                await asyncio.sleep(0.05)
        self._half_closed = True
        self._close_if_done()

    def cancel_all(self) -> None:
        for tag in list(self._open):
            self._cancel(tag)

    def _cancel(self, tag: int) -> None:
        if request := self._open.get(tag):
            request.end()

    def _on_end(self, tag: int) -> None:
        self._open.pop(tag, None)
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._half_closed and not self._open:
            self.events.close()


class InferenceService(InferenceServicer):
    def __init__(
        self, member: Member, model_name: str, admission: Admission, fleet: Fleet, membership: Membership
    ) -> None:
        self._member = member
        self._model_name = model_name
        self._admission = admission
        self._fleet = fleet
        self._membership = membership
        self._created = int(time.time())
        self._streams: set[_Multiplexed] = set()
        self._has_been_ready = False

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[pb.GenerateEvent]:
        events = Outgoing(pb.MultiplexResponse)
        start = pb.MultiplexRequest.Start(request=request, timeout_s=context.time_remaining())
        opened = self._admission.start(start, events, lambda _: events.close())
        context.add_done_callback(lambda _: opened.end())
        async for message in events:
            for event in message.events:
                if event.HasField("error"):
                    await context.abort(STATUS_OF_ERROR[event.error.code], event.error.message)
                yield event

    async def Multiplex(self, messages: AsyncIterator[pb.MultiplexRequest], context: grpc.aio.ServicerContext) -> None:
        stream = _Multiplexed(self._admission)
        self._streams.add(stream)
        reader = asyncio.create_task(stream.read(messages))
        try:
            await context.send_initial_metadata(())  # tells the caller that the stream is up
            async for message in stream.events:
                await context.write(message)
        finally:
            self._streams.remove(stream)
            reader.cancel()
            stream.cancel_all()

    async def Abort(self, request: pb.AbortRequest, context: grpc.aio.ServicerContext) -> pb.AbortResponse:
        if request.abort_all:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "abort_all is an admin call, and those are off")
        if not request.rid:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "give the rid to abort")
        aborted = self._admission.abort(request.rid)
        if not request.this_router_only:
            request.this_router_only = True
            aborted += sum(await asyncio.gather(*(_abort_on(peer, request) for peer in self._peers())))
        return pb.AbortResponse(aborted=aborted)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: grpc.aio.ServicerContext
    ) -> pb.ListModelsResponse:
        model = pb.ListModelsResponse.Model(id=self._model_name, created=self._created)
        if limits := self._admission.limits():
            model.context_length, model.vocab_size = limits.context_length, limits.vocab_size
        return pb.ListModelsResponse(models=[model])

    async def GetCluster(
        self, request: pb.GetClusterRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetClusterResponse:
        reason = self.why_not_ready()
        return pb.GetClusterResponse(
            nodes=sorted((node.member for node in self._fleet.nodes.values()), key=lambda node: (node.role, node.id)),
            routers=sorted([self._member, *self._peers()], key=lambda router: router.id),
            ready=not reason,
            unready_reason=reason,
        )

    def why_not_ready(self) -> str:
        """Empty if a request would be served."""
        placement = self._fleet.place(1, 3, time.monotonic())
        if placement is None:
            return self._fleet.why_no_placement()
        # At a cluster's start, whoever waits for readiness expects the cluster that they asked for.
        if not (self._has_been_ready or placement.prefill):
            members = (node.member for node in self._fleet.nodes.values())
            if any(member.role == ROLE_PREFILL and member.state == STATE_STARTING for member in members):
                return "a prefill node is still starting"
        self._has_been_ready = True
        return ""

    def close(self) -> None:
        """Ends each multiplexed stream once it has delivered what it holds."""
        for stream in self._streams:
            stream.events.close()

    def _peers(self) -> list[Member]:
        members = self._membership.members.values()
        return [member for member in members if member.role == ROLE_ROUTER and member.id != self._member.id]


async def _abort_on(router: Member, request: pb.AbortRequest) -> int:
    try:
        async with open_channel(router.address) as channel:
            return (await InferenceStub(channel).Abort(request, timeout=PEER_TIMEOUT_S)).aborted
    except grpc.aio.AioRpcError as error:
        log.warning("an abort did not reach %s: %s", router.id, error.details())
        return 0
