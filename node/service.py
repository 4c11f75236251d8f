"""A node's gRPC service: one stream for each router, joined to the engine's commands and reports."""

import asyncio
from collections.abc import AsyncIterator, Callable

import grpc

from baton.cluster.outgoing import Outgoing
from baton.proto.cluster_pb2 import Member
from baton.proto.node_pb2 import EngineCommand, EngineReport, NodeFrame, RouterFrame
from baton.proto.node_pb2_grpc import NodeServicer


class NodeService(NodeServicer):
    def __init__(self, member: Member, command: Callable[[EngineCommand], None]) -> None:
        self._member = member
        self._command = command
        self._streams: dict[str, Outgoing[NodeFrame]] = {}

    async def Attach(
        self, frames: AsyncIterator[RouterFrame], context: grpc.aio.ServicerContext
    ) -> AsyncIterator[NodeFrame]:
        greeting = await anext(frames, RouterFrame())
        if not greeting.router_id or greeting.node_id != self._member.id:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first frame must name its router and this node")
        router_id = greeting.router_id
        # A router may know before we do that its last stream is dead.
        if router_id in self._streams:
            self._detach(router_id)
        stream = self._streams[router_id] = Outgoing(NodeFrame)
        stream.message().member.CopyFrom(self._member)
        reader = asyncio.create_task(self._forward(frames, router_id, stream))
        try:
            async for frame in stream:
                yield frame
        finally:
            reader.cancel()
            if self._streams.get(router_id) is stream:
                self._detach(router_id)

    def relay(self, report: EngineReport) -> None:
        for router_id, frame in report.frames.items():
            if (stream := self._streams.get(router_id)) is not None:
                stream.message(len(frame.outputs)).MergeFrom(frame)

    def broadcast_member(self) -> None:
        for stream in self._streams.values():
            stream.message(0).member.CopyFrom(self._member)

    def close(self) -> None:
        """Ends each stream once it has delivered what it holds."""
        for stream in self._streams.values():
            stream.close()

    async def _forward(self, frames: AsyncIterator[RouterFrame], router_id: str, stream: Outgoing[NodeFrame]) -> None:
        async for frame in frames:
            if self._streams.get(router_id) is not stream:
                break
            self._command(EngineCommand(frame=frame))
        stream.close()

    def _detach(self, router_id: str) -> None:
        self._streams.pop(router_id).close()
        self._command(EngineCommand(detach=router_id))
