"""`--auto-roles` in a simulation: the routers' own policy, fed with the simulated nodes' reports."""

from typing import NamedTuple

from baton.bench.measure import Targets
from baton.bench.planning.simulation import Simulation
from baton.proto.cluster_pb2 import ROLE_PREFILL
from baton.router.roles import DECISION_INTERVAL_S, RolePolicy


class Change(NamedTuple):
    at_s: float
    # How many prefill nodes there are from then on.
    prefill: int


def follow_the_load(simulation: Simulation, targets: Targets) -> list[Change]:
    """Call it before the run. The list fills as the run goes."""
    assert targets.first_token_s and targets.between_tokens_s
    policy, changes = RolePolicy(targets.first_token_s, targets.between_tokens_s), list[Change]()

    def decide(now: float) -> None:
        if switches := policy.decide(simulation.members(), now):
            for switch in switches:
                simulation.set_role(*switch)
            changes.append(Change(now, sum(node.role == ROLE_PREFILL for node in simulation.nodes.values())))

    simulation.every(DECISION_INTERVAL_S, decide)
    return changes
