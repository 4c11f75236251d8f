"""The routing policies. Each keeps a role's nodes in some orders, and says what a node costs for one prompt."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Protocol

from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, Role
from baton.router.cache_map import Prefixes
from baton.router.estimates import estimate
from baton.router.node_view import NodeView
from baton.router.pool import Cost

Orders = Mapping[Role, Sequence[Callable[[NodeView], Cost]]]

# A prompt's own work counts more than its wait, since it also delays whoever comes next.
WORK_WEIGHT = 2.0
# To compute again what another node holds is work that the cluster need not do at all, and counts this much more.
REPEAT_WEIGHT = 8.0
# Each page that a node gains evicts another. This share of those is asked for again, and more where they leave sooner.
REUSED_SHARE = 0.25
# A decode step takes about as long for its weights as for so many streams.
IDLE_STREAMS = 16
# A decode node that holds the whole prompt is taken over one that holds none, until its steps are this much longer.
DECODE_SLACK = 0.25
# Where routers share a node, each blurs its load by up to this share, so that they differ on near-equals.
BLUR = 0.25


class Policy(Protocol):
    uses_cache: bool
    orders: Orders

    def prefill_cost(self, node: NodeView, prefixes: Prefixes, now: float) -> Cost: ...

    def decode_cost(self, node: NodeView, prefixes: Prefixes) -> Cost:
        """The first term says whether the node is ruled out unless all are."""


def _lack_of_room(node: NodeView) -> Cost:
    """If any node has room for a prompt, the first in this order has."""
    return node.requests >= node.slots, -node.spare_tokens


class RoundRobin:
    uses_cache = False

    def __init__(self) -> None:
        self.orders: Orders = {role: (lambda node: (node.last_turn,),) for role in (ROLE_PREFILL, ROLE_DECODE)}

    def prefill_cost(self, node: NodeView, prefixes: Prefixes, now: float) -> Cost:
        return (node.last_turn,)

    def decode_cost(self, node: NodeView, prefixes: Prefixes) -> Cost:
        return False, node.last_turn


class LeastLoad:
    uses_cache = False

    def __init__(self) -> None:
        self.orders: Orders = {ROLE_PREFILL: (self._prefill_load,), ROLE_DECODE: (self._decode_load, _lack_of_room)}

    def prefill_cost(self, node: NodeView, prefixes: Prefixes, now: float) -> Cost:
        return self._prefill_load(node)

    def decode_cost(self, node: NodeView, prefixes: Prefixes) -> Cost:
        return not node.has_room(prefixes.length), *self._decode_load(node)

    @staticmethod
    def _prefill_load(node: NodeView) -> Cost:
        return node.queued_tokens, node.requests, -node.free_pages

    @staticmethod
    def _decode_load(node: NodeView) -> Cost:
        requests = node.requests
        return requests >= node.slots, requests, node.queued_tokens, -node.free_pages


class CacheAware:
    uses_cache = True

    def __init__(self, rng: Random | None, lead: Callable[[NodeView], float]) -> None:
        """`lead` says by how many laps a node's cache has turned over more than its peers'."""
        self.orders: Orders = {ROLE_PREFILL: (self._prefill_load,), ROLE_DECODE: (self._decode_load, _lack_of_room)}
        self._rng = rng
        self._lead = lead

    def prefill_cost(self, node: NodeView, prefixes: Prefixes, now: float) -> Cost:
        speed, gained_tokens = node.usual_speed, prefixes.length - prefixes.held_tokens(node)[1]
        # What other routers send for the same prefix is computed once.
        queued_tokens = node.queued_tokens + node.presumed_tokens * gained_tokens / prefixes.length
        new_tokens, work_s = estimate(node, prefixes, prefixes.holder_for(node, now)[1], speed)
        repeat_s = max(0, prefixes.known_tokens + new_tokens - prefixes.length) * speed.token_s
        eviction_s = max(0.0, REUSED_SHARE + self._lead(node)) * gained_tokens * speed.token_s
        wait_s = self._blur(node) * queued_tokens * node.speed.token_s
        return wait_s + WORK_WEIGHT * (work_s + eviction_s) + REPEAT_WEIGHT * repeat_s, node.requests, node.laps

    def decode_cost(self, node: NodeView, prefixes: Prefixes) -> Cost:
        missing_share = 1 - prefixes.held_tokens(node)[1] / prefixes.length
        streams = self._blur(node) * (node.requests + node.presumed_requests)
        cost = (IDLE_STREAMS + streams) * (1 + DECODE_SLACK * missing_share)
        return not node.has_room(prefixes.length), cost, node.queued_tokens, node.laps

    def _blur(self, node: NodeView) -> float:
        return 1 + BLUR * self._rng.random() if self._rng and node.rivals else 1.0

    @staticmethod
    def _prefill_load(node: NodeView) -> Cost:
        return (node.queued_tokens + node.presumed_tokens) * node.speed.token_s, node.requests, node.laps

    @staticmethod
    def _decode_load(node: NodeView) -> Cost:
        requests = node.requests
        return requests >= node.slots, requests + node.presumed_requests, node.queued_tokens, node.laps


def new_policy(name: str, rng: Random | None, lead: Callable[[NodeView], float]) -> Policy:
    policies: dict[str, Policy] = {
        "cache_aware": CacheAware(rng, lead),
        "round_robin": RoundRobin(),
        "least_load": LeastLoad(),
    }
    return policies[name]
