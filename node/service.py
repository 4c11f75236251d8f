"""A node's gRPC service: one stream for each router, joined to the engine's commands and reports."""

import asyncio
from collections.abc import AsyncIterator, Callable

import grpc

from baton.cluster.channels import serve_stream
from baton.cluster.outgoing import Outgoing
from baton.cluster.secret import WRONG_SECRET, Handshake
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.cluster_pb2 import Member, ModelState
from baton.proto.node_pb2 import EngineCommand, EngineReport, NodeFrame, RouterFrame
from baton.proto.node_pb2_grpc import NodeServicer

LARGE_FRAME_BYTES = 1 << 20
BYTES_PER_WEIGHT = 256
GREETING_TIMEOUT_S = 10.0


class NodeService(NodeServicer):
    """`answer` gets each call first, and leaves it to the engine by returning None. `hear` gets each wanted state."""

    def __init__(
        self,
        member: Member,
        secret: str,
        command: Callable[[EngineCommand], None],
        answer: Callable[[AdminRequest], AdminResult | None] = lambda _: None,
        hear: Callable[[ModelState], None] = lambda _: None,
    ) -> None:
        self._hear = hear
        self._answer = answer
        self._member = member
        self._secret = secret
        self._command = command
        self._streams: dict[str, Outgoing[NodeFrame]] = {}
        # Routers that may still have work for this node.
        self.holders: set[str] = set()

    async def Attach(self, frames: AsyncIterator[RouterFrame], context: grpc.aio.ServicerContext) -> None:
        router_id = await self._greet(frames, context)
        # A router may know before we do that its last stream is dead.
        if router_id in self._streams:
            self._detach(router_id)
        stream = self._streams[router_id] = Outgoing(NodeFrame)
        stream.message().member.CopyFrom(self._member)
        self.holders.add(router_id)
        self._command(EngineCommand(frame=RouterFrame(router_id=router_id)))  # from now on, a change waits for it
        try:
            await serve_stream(context, self._forward(frames, router_id, stream), stream)
        finally:
            if self._streams.get(router_id) is stream:
                self._detach(router_id)

    @property
    def routers(self) -> list[str]:
        return sorted(self._streams)

    def relay(self, report: EngineReport) -> None:
        for router_id, frame in report.frames.items():
            if (stream := self._streams.get(router_id)) is None:
                continue
            size = frame.ByteSize()
            if size > LARGE_FRAME_BYTES:  # several prompts' reports together could pass gRPC's limit
                for output in frame.outputs:
                    stream.message(1 + output.ByteSize() // BYTES_PER_WEIGHT).outputs.append(output)
                frame.ClearField("outputs")
                size = 0
            stream.message(max(len(frame.outputs), size // BYTES_PER_WEIGHT)).MergeFrom(frame)

    def broadcast(self, member: Member, only_load_changed: bool = False) -> None:
        self._member = member
        for stream in self._streams.values():
            frame = stream.message()
            if only_load_changed and member.holdings.adapters:  # their list can be a hundred times the rest
                frame.load.CopyFrom(member.load)
            else:
                frame.member.CopyFrom(member)
                frame.ClearField("load")

    def close(self) -> None:
        """Ends each stream once it has delivered what it holds."""
        for stream in self._streams.values():
            stream.close()

    async def _greet(self, frames: AsyncIterator[RouterFrame], context: grpc.aio.ServicerContext) -> str:
        handshake = Handshake(self._secret, self._member.id)
        await context.write(NodeFrame(proof=handshake.challenge()))
        greeting = await asyncio.wait_for(anext(frames, RouterFrame()), GREETING_TIMEOUT_S)
        if not greeting.router_id or greeting.node_id != self._member.id:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the first frame must name its router and this node")
        if not handshake.accepts("caller", greeting.proof):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_SECRET)
        await context.write(NodeFrame(proof=handshake.prove("answerer", greeting.proof)))
        return greeting.router_id

    async def _forward(self, frames: AsyncIterator[RouterFrame], router_id: str, stream: Outgoing[NodeFrame]) -> None:
        async for frame in frames:
            if self._streams.get(router_id) is not stream:
                break
            command = EngineCommand()
            command.frame.CopyFrom(frame)  # twice as quick as the constructor, for a long prompt
            command.frame.router_id = router_id
            if frame.HasField("needs"):
                self._hear(frame.needs.wanted)
            for call in frame.calls:
                if (result := self._answer(call.request)) is not None:
                    command.frame.calls.remove(call)
                    stream.message().answers.add(id=call.id, result=result)
            self._command(command)
            if frame.released:
                self.holders.discard(router_id)
        stream.close()

    def _detach(self, router_id: str) -> None:
        self._streams.pop(router_id).close()
        self.holders.discard(router_id)
        self._command(EngineCommand(detach=router_id))
