"""Checks an admin call, and takes it to the processes that it is for."""

from baton.cluster.errors import RequestError
from baton.proto.admin_pb2 import AdminRequest, AdminResponse
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.router.node_calls import NodeCalls, gather
from baton.router.peers import Peers
from baton.router.placement import Fleet
from baton.router.switches import RoleSwitches


class Admin:
    def __init__(self, router_id: str, fleet: Fleet, calls: NodeCalls, peers: Peers) -> None:
        self.switches = RoleSwitches(fleet, calls)

    async def call(self, request: AdminRequest, authorization: str, timeout_s: float) -> AdminResponse:
        if not request.ids or request.set_role.role not in (ROLE_PREFILL, ROLE_DECODE):
            raise RequestError("give the nodes to switch, and prefill or decode as their role", "role")
        answers = {each: self.switches.begin(each, request.set_role.role) for each in dict.fromkeys(request.ids)}
        return AdminResponse(results=await gather(answers, timeout_s))
