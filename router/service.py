"""The public gRPC API."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc

from baton.cluster.channels import serve_stream
from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.cluster.outgoing import Outgoing
from baton.cluster.traceparent import HEADER, checked
from baton.proto import inference_pb2 as pb
from baton.proto.admin_pb2 import AdminRequest, AdminResponse
from baton.proto.cluster_pb2 import ROLE_PREFILL, STATE_STARTING, Member
from baton.proto.inference_pb2_grpc import InferenceServicer
from baton.proto.model_pb2 import ChangeModelRequest, ChangeModelResponse, GetWeightsRequest, GetWeightsResponse
from baton.router.admin import Admin
from baton.router.admission import Admission
from baton.router.changes.maker import ChangeMaker
from baton.router.flushes import Flushes
from baton.router.multiplex import Multiplexed
from baton.router.peers import Peers
from baton.router.placement import Fleet

STATUS_OF_ERROR = {
    pb.ERROR_CODE_INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_DUPLICATE_REQUEST: grpc.StatusCode.ALREADY_EXISTS,
    pb.ERROR_CODE_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_CODE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_DRAINING: grpc.StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    pb.ERROR_CODE_UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    pb.ERROR_CODE_FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    pb.ERROR_CODE_INTERNAL: grpc.StatusCode.INTERNAL,
    pb.ERROR_CODE_SESSION_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
}
# The trailing metadata in which a failed call carries its `Error`, which says more than a status can.
ERROR_KEY = "baton-error-bin"
# Metadata is limited to a few kilobytes, and the status has the message once more.
MAX_ERROR_BYTES = 1500
FLUSH_TIMEOUT_S = 30.0
ADMIN_TIMEOUT_S = 30.0


class InferenceService(InferenceServicer):
    def __init__(
        self,
        member: Member,
        model_name: str,
        keys: Keys,
        admission: Admission,
        fleet: Fleet,
        peers: Peers,
        flushes: Flushes,
        admin: Admin | None = None,
        maker: ChangeMaker | None = None,
    ) -> None:
        self._maker = maker
        self._admin = admin
        self._member = member
        self._model_name = model_name
        self._admission = admission
        self._fleet = fleet
        self._keys = keys
        self._peers = peers
        self._flushes = flushes
        self._created = int(time.time())
        self._streams: set[Multiplexed] = set()
        self._has_been_ready = False

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[pb.GenerateEvent]:
        await self._authorize(context)
        events = Outgoing(pb.MultiplexResponse)
        if not request.traceparent:
            request.traceparent = checked(dict(context.invocation_metadata() or ()).get(HEADER, ""))
        start = pb.MultiplexRequest.Start(request=request, timeout_s=context.time_remaining())
        opened = self._admission.start(start, events, lambda _: events.close())
        context.add_done_callback(lambda _: opened.end())
        async for message in events:
            for event in message.events:
                if event.HasField("error"):
                    await _fail(context, event.error)
                yield event

    async def Multiplex(self, messages: AsyncIterator[pb.MultiplexRequest], context: grpc.aio.ServicerContext) -> None:
        await self._authorize(context)
        stream = Multiplexed(self._admission)
        self._streams.add(stream)
        try:
            await serve_stream(context, stream.read(messages), stream.events)
        finally:
            self._streams.remove(stream)
            stream.cancel_all()

    async def Abort(self, request: pb.AbortRequest, context: grpc.aio.ServicerContext) -> pb.AbortResponse:
        authorization = await self._authorize(context, admin_call="abort_all" if request.abort_all else "")
        if not (request.rid or request.abort_all):
            await _fail(context, RequestError("give the rid to abort, or abort_all", "rid").to_proto())
        aborted = self._admission.abort(None if request.abort_all else request.rid)
        if not request.this_router_only:
            elsewhere, reached_all = await self._peers.abort(request, authorization)
            aborted += elsewhere
            if not reached_all and (request.abort_all or not aborted):
                await _fail(
                    context, pb.Error(code=pb.ERROR_CODE_UNAVAILABLE, message="the abort did not reach every router")
                )
        return pb.AbortResponse(aborted=aborted)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: grpc.aio.ServicerContext
    ) -> pb.ListModelsResponse:
        await self._authorize(context)
        model = pb.ListModelsResponse.Model(id=self._model_name, created=self._created)
        if limits := self._admission.limits():
            model.context_length, model.vocab_size = limits.max_length, limits.vocab_size
        response = pb.ListModelsResponse(models=[model])
        for name in self._fleet.wanted.adapters:
            adapter = response.models.add()
            adapter.CopyFrom(model)
            adapter.id, adapter.parent = name, self._model_name
        return response

    async def GetCluster(
        self, request: pb.GetClusterRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetClusterResponse:
        await self._authorize(context)
        reason = self.why_not_ready()
        return pb.GetClusterResponse(
            nodes=sorted((node.member for node in self._fleet.nodes.values()), key=lambda node: (node.role, node.id)),
            routers=sorted([self._member, *self._peers.live()], key=lambda router: router.id),
            ready=not reason,
            unready_reason=reason,
            model_state=self._fleet.wanted.state,
        )

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: grpc.aio.ServicerContext) -> pb.ModelInfo:
        await self._authorize(context)
        return self._admission.intake.describe(self._admission.limits())

    async def Tokenize(self, request: pb.TokenizeRequest, context: grpc.aio.ServicerContext) -> pb.TokenizeResponse:
        async with self._serving(context):
            admission, limits = self._admission, self._admission.limits()
            length = limits.max_length if limits else 0
            intake = admission.intake
            intake.media.check(request)
            encoded = await intake.media.prepare(request)
            return await admission.in_thread(
                lambda: pb.TokenizeResponse(token_ids=intake.tokenize(request, encoded), context_length=length)
            )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: grpc.aio.ServicerContext
    ) -> pb.DetokenizeResponse:
        async with self._serving(context):
            detokenize = partial(self._admission.intake.detokenize, request, self._admission.limits())
            return pb.DetokenizeResponse(text=await self._admission.in_thread(detokenize))

    async def OpenSession(
        self, request: pb.OpenSessionRequest, context: grpc.aio.ServicerContext
    ) -> pb.OpenSessionResponse:
        async with self._serving(context):
            self._admission.refuse_if_draining()
            return pb.OpenSessionResponse(session_id=self._admission.sessions.open(request, time.monotonic()))

    async def CloseSession(
        self, request: pb.CloseSessionRequest, context: grpc.aio.ServicerContext
    ) -> pb.CloseSessionResponse:
        async with self._serving(context):
            self._admission.sessions.close(request.session_id, time.monotonic())
            return pb.CloseSessionResponse()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: grpc.aio.ServicerContext
    ) -> pb.FlushCacheResponse:
        async with self._serving(context, admin_call="flush_cache"):
            return await self._flushes.flush(_wait_s(context, FLUSH_TIMEOUT_S))

    async def Admin(self, request: AdminRequest, context: grpc.aio.ServicerContext) -> AdminResponse:
        async with self._serving(context, admin_call=request.WhichOneof("call") or "Admin") as authorization:
            if self._admin is None:
                raise RequestError("this router takes no admin calls", code=pb.ERROR_CODE_FORBIDDEN)
            return await self._admin.call(request, authorization, _wait_s(context, ADMIN_TIMEOUT_S))

    async def ChangeModel(
        self, messages: AsyncIterator[ChangeModelRequest], context: grpc.aio.ServicerContext
    ) -> ChangeModelResponse:
        async with self._serving(context, admin_call="a change of the model") as authorization:
            tell_peers = partial(self._peers.until_known, authorization=authorization)
            return await self._need_maker().change(aiter(messages), tell_peers)

    async def GetWeights(self, request: GetWeightsRequest, context: grpc.aio.ServicerContext) -> GetWeightsResponse:
        async with self._serving(context, admin_call="get_weights_by_name"):
            return await self._need_maker().get_weights(request)

    def should_get_calls(self) -> bool:
        """Also while the cluster is paused or behind, since only a call through a router can end that."""
        return not self.why_not_ready() or bool(self._fleet.wanted.state.generation and self._fleet.started())

    def why_not_ready(self) -> str:
        """Empty if a request would be served."""
        generates = self._admission.expects_decode
        fleet = self._fleet
        if fleet.is_settling and not fleet.wanted.hold:
            return ""  # a request only waits its turn
        placement = fleet.place(1, 3 if generates else 1, time.monotonic())
        if placement is None or fleet.wanted.hold or not fleet.serves(fleet.wanted.weights_id):
            return self._fleet.why_no_placement(generates)
        # At a cluster's start, whoever waits for readiness expects the cluster that they asked for.
        if not (self._has_been_ready or placement.computer.member.role == ROLE_PREFILL):
            members = (node.member for node in self._fleet.nodes.values())
            if any(member.role == ROLE_PREFILL and member.state == STATE_STARTING for member in members):
                return "a prefill node is still starting"
        self._has_been_ready = True
        return ""

    def close(self) -> None:
        """Ends each multiplexed stream once it has delivered what it holds."""
        for stream in self._streams:
            stream.events.close()

    def _need_maker(self) -> ChangeMaker:
        if self._maker is None:
            raise RequestError("this router takes no admin calls", code=pb.ERROR_CODE_FORBIDDEN)
        return self._maker

    @asynccontextmanager
    async def _serving(self, context: grpc.aio.ServicerContext, admin_call: str = "") -> AsyncIterator[str]:
        """Checks the key, and turns a refusal into the call's status."""
        authorization = await self._authorize(context, admin_call)
        try:
            yield authorization
        except RequestError as error:
            await _fail(context, error.to_proto())

    async def _authorize(self, context: grpc.aio.ServicerContext, admin_call: str = "") -> str:
        """Ends the call unless it shows the right key. Returns what it showed."""
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        try:
            self._keys.require_user(authorization)
            if admin_call:
                self._keys.require_admin(authorization, admin_call)
        except RequestError as error:
            await _fail(context, error.to_proto())
        return authorization


def _wait_s(context: grpc.aio.ServicerContext, longest_s: float) -> float:
    """Short of the caller's deadline, so that it hears which nodes were silent."""
    return min(longest_s, 0.9 * (context.time_remaining() or math.inf))


async def _fail(context: grpc.aio.ServicerContext, error: pb.Error) -> None:
    error.message = error.message.encode()[:MAX_ERROR_BYTES].decode(errors="ignore")
    await context.abort(STATUS_OF_ERROR[error.code], error.message, ((ERROR_KEY, error.SerializeToString()),))
