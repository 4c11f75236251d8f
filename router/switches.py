"""Changes of a live node's role, as far as the cluster can still serve after them."""

import asyncio

from baton.cluster.admin_results import refused, unknown
from baton.cluster.membership import role_name
from baton.proto.admin_pb2 import AdminRequest, AdminResult, SetRole
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, Role
from baton.router.node_calls import Answer, NodeCalls, gather
from baton.router.node_view import NodeView
from baton.router.placement import Fleet

SWITCH_TIMEOUT_S = 10.0


class RoleSwitches:
    def __init__(self, fleet: Fleet, calls: NodeCalls) -> None:
        self._fleet = fleet
        self._calls = calls
        # Nodes that were told to switch. Until one answers, even after its caller gave up, it counts for neither role.
        self._switching: dict[str, Answer] = {}

    async def switch(self, node_id: str, role: Role, timeout_s: float = SWITCH_TIMEOUT_S) -> AdminResult:
        """If the result has no `error`, the fleet already shows the new role."""
        return (await gather({node_id: self.begin(node_id, role)}, timeout_s))[0]

    def begin(self, node_id: str, role: Role) -> Answer:
        self._switching = {each: answer for each, answer in self._switching.items() if not answer.done()}
        node = self._fleet.nodes.get(node_id)
        if node is None:
            return _settled(unknown(node_id))
        if node_id in self._switching:
            return _settled(refused(node_id, "it has yet to answer an earlier switch"))
        if node.member.role != role and (why := self._why_needed(node)):
            return _settled(refused(node_id, why))
        answer = self._switching[node_id] = self._calls.send(node_id, AdminRequest(set_role=SetRole(role=role)))
        return answer

    def _why_needed(self, node: NodeView) -> str:
        role = node.member.role
        ready = self._fleet.expected(role).nodes
        if node not in ready or any(other is not node and other.id not in self._switching for other in ready):
            return ""
        last = f"it is the last ready {role_name(role)} node"
        if role == ROLE_DECODE:
            return f"{last}, so nothing could be generated; switch another node to decode first"
        assert role == ROLE_PREFILL
        if any(each.capacity.computes_prompts for each in (node, *self._fleet.expected(ROLE_DECODE).nodes)):
            return ""
        return f"{last}, and under --local-prefill never no other node computes prompts"


def _settled(result: AdminResult) -> Answer:
    answer: Answer = asyncio.get_running_loop().create_future()
    answer.set_result(result)
    return answer
