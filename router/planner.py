"""A router's part in `--auto-roles`. Every such router follows the load, so any can take over; only the leader acts."""

import logging
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.cluster.membership import Membership, role_name
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_STARTING, Member, Planning
from baton.router.node_calls import Answer
from baton.router.placement import Fleet
from baton.router.planner_election import Election
from baton.router.roles import DECISION_INTERVAL_S, RolePolicy, Split, Switch
from baton.router.switches import RoleSwitches

# A new router may not know every node and rival yet, least of all while they register again with an emptied etcd.
WARM_UP_S = 3.0

log = logging.getLogger(__name__)


class Planner(Collector):
    def __init__(
        self, member: Member, membership: Membership, fleet: Fleet, switches: RoleSwitches, policy: RolePolicy
    ) -> None:
        """It keeps `planning` in the router's own record, `member`."""
        member.planning.SetInParent()
        self._member = member
        self._membership = membership
        self._fleet = fleet
        self._switches = switches
        self._policy = policy
        self._election = Election(member.id)
        self._first_tick_at: float | None = None
        self._next_tick_at = 0.0
        self._cluster_has_started = False
        # None unless this router leads.
        self._wanted: Split | None = None
        self._switch_count = 0

    def tick(self, now: float) -> None:
        """Call a few times a second."""
        if now < self._next_tick_at:
            return
        self._next_tick_at = now + DECISION_INTERVAL_S
        if self._first_tick_at is None:
            self._first_tick_at = now
        nodes = [node.member for node in self._fleet.nodes.values()]
        ready = [node.member for role in (ROLE_PREFILL, ROLE_DECODE) for node in self._fleet.ready(role)]
        # During a pause or an update, neither the load nor the list of ready nodes says what the roles need.
        switches = [] if self._fleet.waits_on_purpose() else self._policy.decide(ready, now)
        members = {**self._membership.members, self._member.id: self._member}
        leads = self._election.leads(members, nodes) and now - self._first_tick_at >= WARM_UP_S
        self._publish(self._policy.wanted if leads else None)
        # At a cluster's start a role is not missing, only slower to load.
        roles = {node.role for node in ready}
        self._cluster_has_started |= bool(ready) and all(n.state != STATE_STARTING or n.role in roles for n in nodes)
        if leads and self._cluster_has_started:
            for switch in switches:
                self._begin(switch)

    def collect(self) -> Iterator[Metric]:
        wanted = self._wanted
        yield GaugeMetricFamily("baton_planner_leader", "1 on the router that plans the roles.", wanted is not None)
        yield CounterMetricFamily("baton_planner_switches", "Roles that this router switched.", self._switch_count)
        if wanted is not None:
            nodes = GaugeMetricFamily(
                "baton_planner_wanted_nodes", "Nodes that would meet the targets.", labels=["role"]
            )
            for role, count in wanted._asdict().items():
                nodes.add_metric([role], count)
            yield nodes

    def _publish(self, wanted: Split | None) -> None:
        if wanted == self._wanted:
            return
        if (wanted is None) != (self._wanted is None):
            log.info("%s %s the roles", self._member.id, "plans" if wanted else "no longer plans")
        self._wanted = wanted
        planning = Planning(wanted_prefill=wanted.prefill, wanted_decode=wanted.decode) if wanted else Planning()
        self._member.planning.CopyFrom(planning)
        self._membership.announce(self._member)

    def _begin(self, switch: Switch) -> None:
        def on_answer(answer: Answer) -> None:
            if error := answer.result().error:
                log.warning("cannot switch %s to %s: %s", switch.node_id, role, error)
            else:
                self._switch_count += 1
                log.info("switched %s to %s; wanted: %d prefill and %d decode", switch.node_id, role, *wanted)

        role, wanted = role_name(switch.role), self._policy.wanted
        self._switches.begin(*switch).add_done_callback(on_answer)
