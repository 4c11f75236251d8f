"""Which nodes should change their role. No I/O happens here, and time is passed in.

A role's pressure is the nodes that it needs over those that it has, and the best split has the lowest highest pressure.
A switch's gain is the share by which the tighter role's pressure exceeds what the other's would be with a node less.
Gains add up over time into evidence. So noise cancels out, a small gain takes a while, and a real shift takes seconds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, Member, Role
from baton.router.role_demand import Demand, DemandMeter

DECISION_INTERVAL_S = 1.0
# Below this pressure a split meets the targets with ease, and is left alone.
EASY_PRESSURE = 0.8
# Only the part of a gain beyond this margin is evidence.
GAIN_MARGIN = 0.15
MOST_GAIN = 1.0
# In gain times seconds.
EVIDENCE_S = 1.0
# Undoing a switch takes this many times more evidence at first, and the surplus fades with this time constant.
REVERSAL_FACTOR = 4.0
REVERSAL_MEMORY_S = 60.0
# No evidence counts for this long after the roles changed, whoever changed them.
SETTLE_S = 2.0
MOST_SWITCHED_SHARE = 0.25
# In nodes: the prompts' work that decode nodes may carry with no prefill node at all.
MOST_LOCAL_PREFILL = 0.25


class Switch(NamedTuple):
    node_id: str
    role: Role


class Split(NamedTuple):
    prefill: int
    decode: int


class RolePolicy:
    def __init__(self, ttft_target_s: float, itl_target_s: float) -> None:
        # What would meet the targets, whether or not that many nodes exist.
        self.wanted = Split(0, 1)
        self._meter = DemandMeter(ttft_target_s, itl_target_s)
        self._decided_at: float | None = None
        self._roles: dict[str, Role] = {}
        self._changed_at = -math.inf
        # Both are positive for more prefill nodes, and negative for fewer.
        self._last_change = 0
        self._evidence_s = 0.0

    def decide(self, nodes: Sequence[Member], now: float) -> list[Switch]:
        """Call it every DECISION_INTERVAL_S, with the ready nodes. Switches that are not made are asked for again."""
        elapsed_s, self._decided_at = now - (now if self._decided_at is None else self._decided_at), now
        demand = self._meter.measure(nodes, elapsed_s)
        needs_prefill = not all(node.capacity.computes_prompts for node in nodes)
        self.wanted = _wanted(demand, needs_prefill, self.wanted)
        self._note_changes(nodes, now)
        if not nodes or now - self._changed_at < SETTLE_S:
            return []
        prefills, count = sum(node.role == ROLE_PREFILL for node in nodes), len(nodes)
        pressures = [_pressures(demand, Split(each, count - each), needs_prefill) for each in range(count + 1)]
        best = min(range(count + 1), key=lambda each: (max(pressures[each]), abs(each - prefills)))
        pressure, gain = max(pressures[prefills]), 0.0
        if best != prefills and pressure >= EASY_PRESSURE:
            givers = pressures[prefills + 1].decode if best > prefills else pressures[prefills - 1].prefill
            gain = min(pressure / max(givers, 1e-9) - 1, MOST_GAIN)
        # A planner that was stalled has seen one sample, however long it was away.
        self._weigh(best - prefills, (gain - GAIN_MARGIN) * min(elapsed_s, 2 * DECISION_INTERVAL_S))
        needed_s = self._evidence_needed_s(now) if pressure < math.inf else EVIDENCE_S
        if gain <= GAIN_MARGIN or abs(self._evidence_s) < needed_s:
            return []
        self._evidence_s = 0.0
        moved = min(abs(best - prefills), math.ceil(MOST_SWITCHED_SHARE * count))
        return _cheapest(nodes, ROLE_PREFILL if best > prefills else ROLE_DECODE, moved)

    def _note_changes(self, nodes: Sequence[Member], now: float) -> None:
        before, self._roles = self._roles, {node.id: node.role for node in nodes}
        if changed := [role for node_id, role in self._roles.items() if before.get(node_id, role) != role]:
            self._changed_at, self._evidence_s = now, 0.0
            self._last_change = changed.count(ROLE_PREFILL) - changed.count(ROLE_DECODE)

    def _weigh(self, direction: int, evidence_s: float) -> None:
        """What is less than none takes from the evidence so far. Evidence for the other direction replaces it."""
        if evidence_s <= 0:
            self._evidence_s = math.copysign(max(0.0, abs(self._evidence_s) + evidence_s), self._evidence_s)
        else:
            so_far_s = abs(self._evidence_s) if self._evidence_s * direction > 0 else 0.0
            self._evidence_s = math.copysign(so_far_s + evidence_s, direction)

    def _evidence_needed_s(self, now: float) -> float:
        reverses = self._evidence_s * self._last_change < 0
        return EVIDENCE_S * (1 + reverses * REVERSAL_FACTOR * math.exp((self._changed_at - now) / REVERSAL_MEMORY_S))


def _pressures(demand: Demand, split: Split, needs_prefill: bool) -> Demand:
    """The demand on each node of each role."""
    if split.prefill:
        return Demand(demand.prefill / split.prefill, demand.decode / split.decode if split.decode else math.inf)
    return Demand(math.inf if needs_prefill else demand.prefill / MOST_LOCAL_PREFILL, sum(demand) / split.decode)


def _wanted(demand: Demand, needs_prefill: bool, before: Split) -> Split:
    """A count rises at once, and falls only when the demand is clearly below it."""

    def count(nodes: float, before: int) -> int:
        return max(math.ceil(nodes), min(before, math.ceil(nodes * (1 + GAIN_MARGIN))), 1)

    if needs_prefill or demand.prefill > MOST_LOCAL_PREFILL * (EASY_PRESSURE if before.prefill else 1):
        return Split(count(demand.prefill, before.prefill), count(demand.decode, before.decode))
    return Split(0, count(sum(demand), before.decode))


def _cheapest(nodes: Sequence[Member], role: Role, count: int) -> list[Switch]:
    """Those with the least work in hand, and then with the least in their caches."""
    others = sorted((node for node in nodes if node.role != role), key=lambda node: (node.started_ms, node.id))
    if count < len(others):
        # Every planner spares the same node, so two that both lead cannot empty a role between them.
        del others[0]
    others.sort(key=lambda node: (node.load.stream_tokens + node.load.queued_tokens, node.load.kv_pages.cached))
    return [Switch(node.id, role) for node in others[:count]]
