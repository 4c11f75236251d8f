"""The other routers."""

import asyncio
import logging

import grpc

from baton.cluster.channels import open_channel
from baton.cluster.membership import Membership
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_ROUTER, Member
from baton.proto.inference_pb2_grpc import InferenceStub

CALL_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, router_id: str, membership: Membership, tls: MutualTls | None) -> None:
        self._router_id = router_id
        self._membership = membership
        self._tls = tls

    def members(self) -> list[Member]:
        members = self._membership.members.values()
        return [member for member in members if member.role == ROLE_ROUTER and member.id != self._router_id]

    async def abort(self, request: pb.AbortRequest, authorization: str) -> int:
        """Passes an abort on with its caller's key, and returns how many requests it ended."""
        request = pb.AbortRequest(rid=request.rid, abort_all=request.abort_all, this_router_only=True)
        return sum(await asyncio.gather(*(self._abort_on(peer, request, authorization) for peer in self.members())))

    async def _abort_on(self, router: Member, request: pb.AbortRequest, authorization: str) -> int:
        try:
            async with open_channel(router.address, self._tls) as channel:
                metadata = [("authorization", authorization)]
                return (await InferenceStub(channel).Abort(request, timeout=CALL_TIMEOUT_S, metadata=metadata)).aborted
        except grpc.aio.AioRpcError as error:
            log.warning("an abort did not reach %s: %s", router.id, error.details())
            return 0
