"""The other routers."""

import asyncio
import logging

import grpc

from baton.cluster.admin_results import refused, unanswered
from baton.cluster.channels import open_channel
from baton.cluster.membership import Membership
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.cluster_pb2 import ROLE_ROUTER, Member
from baton.proto.inference_pb2_grpc import InferenceStub
from baton.router.placement import Fleet

CALL_TIMEOUT_S = 2.0
POLL_S = 0.01

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, router_id: str, membership: Membership, fleet: Fleet, tls: MutualTls | None) -> None:
        self._router_id = router_id
        self._membership = membership
        self._fleet = fleet
        self._tls = tls

    def _listed(self) -> list[Member]:
        members = self._membership.members.values()
        return [member for member in members if member.role == ROLE_ROUTER and member.id != self._router_id]

    def live(self) -> list[Member]:
        """A dead router keeps its lease for a while, but its streams to the nodes end at once."""
        attached = {router for node in self._fleet.nodes.values() for router in node.member.routers}
        return [peer for peer in self._listed() if peer.id in attached or not attached]

    async def abort(self, request: pb.AbortRequest, authorization: str) -> tuple[int, bool]:
        """Passes an abort on with its caller's key. Says how many it ended, and whether it reached all that live."""
        request = pb.AbortRequest(rid=request.rid, abort_all=request.abort_all, this_router_only=True)
        peers = self._listed()
        counts = await asyncio.gather(*(self._abort_on(peer, request, authorization) for peer in peers))
        missed = [peer for peer, count in zip(peers, counts, strict=True) if count is None]
        return sum(filter(None, counts)), not any(peer in missed for peer in self.live())

    async def admin(self, router: Member, request: AdminRequest, authorization: str) -> AdminResult:
        """Passes an admin call on with its caller's key."""
        passed = AdminRequest(this_router_only=True)
        passed.MergeFrom(request)
        try:
            async with open_channel(router.address, self._tls) as channel:
                metadata = [("authorization", authorization)]
                response = await InferenceStub(channel).Admin(passed, timeout=CALL_TIMEOUT_S, metadata=metadata)
                return response.results[0]
        except grpc.aio.AioRpcError as error:
            is_silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
            return (unanswered if is_silent else refused)(router.id, str(error.details()))

    async def until_known(self, generation: int, authorization: str) -> None:
        """Returns once each router that answers has heard of this generation, as it soon does from the nodes."""
        await asyncio.gather(*(self._until_known_on(peer, generation, authorization) for peer in self.live()))

    async def _until_known_on(self, router: Member, generation: int, authorization: str) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S), open_channel(router.address, self._tls) as channel:
                ask, metadata = InferenceStub(channel).GetCluster, [("authorization", authorization)]
                while (await ask(pb.GetClusterRequest(), metadata=metadata)).model_state.generation < generation:
                    await asyncio.sleep(POLL_S)
        except (grpc.aio.AioRpcError, TimeoutError):
            log.warning("%s did not confirm change %d", router.id, generation)

    async def _abort_on(self, router: Member, request: pb.AbortRequest, authorization: str) -> int | None:
        try:
            async with open_channel(router.address, self._tls) as channel:
                metadata = [("authorization", authorization)]
                return (await InferenceStub(channel).Abort(request, timeout=CALL_TIMEOUT_S, metadata=metadata)).aborted
        except grpc.aio.AioRpcError as error:
            log.warning("an abort did not reach %s: %s", router.id, error.details())
            return None
