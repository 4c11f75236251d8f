"""Which router plans the roles: the oldest that stands for it in membership, and that the nodes still hear from.

Every router works this out for itself, so there is no lock to lose with etcd. Views may differ for a moment, and then
two lead, which `roles.py` makes harmless.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Member


class Election:
    def __init__(self, router_id: str) -> None:
        self._router_id = router_id
        self._candidates: dict[str, Member] = {}

    def leads(self, members: Mapping[str, Member], nodes: Collection[Member]) -> bool:
        """`members` is membership's view, and `nodes` the records that this router has on its live streams."""
        # A dead router keeps its lease for a while, and a live one may lose it. Their streams tell the truth.
        streams = Counter(router_id for node in nodes for router_id in node.routers)
        known = (self._candidates | dict(members)) if nodes else members
        self._candidates = {
            member.id: member
            for member in known.values()
            if member.HasField("planning") and member.state == STATE_READY and 2 * streams[member.id] >= len(nodes)
        }
        oldest = min(self._candidates.values(), key=lambda member: (member.started_ms, member.id), default=None)
        # One that reaches few of the nodes would plan for the wrong cluster.
        listed = sum(member.role in (ROLE_PREFILL, ROLE_DECODE) for member in members.values())
        return oldest is not None and oldest.id == self._router_id and 2 * len(nodes) >= listed
