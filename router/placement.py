"""Which nodes serve an attempt, by their load reports and by what this router has sent them since.

A request gets a shortlist from each role's pool, and then the cheapest pair on those lists. A node's cost may depend on
the request, while a pool's orders may not. So a new reason to prefer a node, such as a prefix that it holds, is one
more source for the shortlist and one more term in the cost.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from baton.cluster.fingerprint import describe_mismatch
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Fingerprint, Member, Role
from baton.router.node_view import NodeLink, NodeView
from baton.router.pool import Cost, Pool

# How many nodes each of a pool's orders puts on a shortlist.
LEADERS = 3


def _prefill_load(node: NodeView) -> Cost:
    return node.queued_tokens, node.requests, -node.free_pages


def _decode_load(node: NodeView) -> Cost:
    requests = node.requests
    return requests >= node.slots, requests, node.queued_tokens, -node.free_pages


def _lack_of_room(node: NodeView) -> Cost:
    """If any node has room for a prompt, the first in this order has."""
    return node.requests >= node.slots, -node.spare_tokens


ORDERS = {ROLE_PREFILL: (_prefill_load,), ROLE_DECODE: (_decode_load, _lack_of_room)}


@dataclass(frozen=True)
class Placement:
    # The node that gets the job and ends it.
    runner: NodeView
    # The node that hands it the KV. None: the runner computes it.
    prefill: NodeView | None = None

    @property
    def nodes(self) -> tuple[NodeView, ...]:
        return (self.runner, self.prefill) if self.prefill else (self.runner,)

    @property
    def computer(self) -> NodeView:
        return self.prefill or self.runner


class Fleet:
    """The nodes that a router can reach."""

    def __init__(self, model_digest: str) -> None:
        self.nodes: dict[str, NodeView] = {}
        self._model_digest = model_digest
        # By role and fingerprint. Made when first needed, and dropped when a node comes, goes or changes state.
        self._pools: dict[tuple[Role, bytes | None], Pool] = {}

    def update(self, member: Member, link: NodeLink) -> bool:
        """Takes a node's record. True if the node is new, or has changed state."""
        node = self.nodes.get(member.id)
        changed = node is None or node.member.state != member.state
        if node is None:
            self.nodes[member.id] = NodeView(member, link, self._on_load)
        else:
            node.update(member)
        if changed:
            self._pools.clear()
        return changed

    def remove(self, node_id: str) -> NodeView | None:
        if node := self.nodes.pop(node_id, None):
            self._pools.clear()
            for other in self.nodes.values():
                other.bans.pop(node_id, None)
                other.refusals.pop(node_id, None)
        return node

    def pool(self, role: Role, like: Fingerprint | None = None) -> Pool:
        """The nodes of `ready`. It is good until the next `update` or `remove`."""
        key = role, None if like is None else like.SerializeToString()
        if key not in self._pools:
            self._pools[key] = Pool(self.ready(role, like), ORDERS[role])
        return self._pools[key]

    def served(self) -> NodeView | None:
        """The oldest ready decode node, or else prefill node. Its fingerprint is the cluster's: one name, one model."""
        nodes = list(self._ready(ROLE_DECODE)) or self._ready(ROLE_PREFILL)
        return min(nodes, key=lambda node: node.member.started_ms, default=None)

    def ready(self, role: Role, like: Fingerprint | None = None) -> Iterator[NodeView]:
        """With the fingerprint `like`, or else the cluster's."""
        if like is None and (served := self.served()):
            like = served.capacity.fingerprint
        return (node for node in self._ready(role) if like is None or node.capacity.fingerprint == like)

    def place(
        self,
        length: int,
        max_length: int,
        now: float,
        like: Fingerprint | None = None,
        also: Sequence[NodeView] = (),
        avoid: Sequence[NodeView] = (),
        prefer: Collection[str] = (),
        processor: str = "",
    ) -> Placement | None:
        """For `length` tokens that may grow to `max_length`.

        It chooses among `also` and the ready nodes, which have the fingerprint `like` if there is one.
        Those in `avoid` are the last choice, and those whose id is in `prefer` the first, as long as they have room.
        """

        def shortlist(role: Role, needed: int, count: int) -> list[NodeView]:
            pool = self.pool(role, like)
            nodes = list(pool.leaders(count, needed, processor))
            if also or prefer:
                others = [node for node in also if node.member.role == role]
                others += (node for node in map(self.nodes.get, prefer) if node and node in pool)
                nodes += (node for node in others if node.can_serve(needed, processor))
            return list(dict.fromkeys(nodes))

        def prefill_cost(node: NodeView) -> Cost:
            return node in avoid, node.id not in prefer, *_prefill_load(node)

        def decode_cost(node: NodeView) -> Cost:
            is_full, is_strange = not node.has_room(length), node.id not in prefer
            return node in avoid, is_full, is_strange, node.requests, node.queued_tokens, -node.free_pages

        if max_length == length and (prefills := shortlist(ROLE_PREFILL, length, LEADERS + len(avoid))):
            return Placement(min(prefills, key=prefill_cost))

        # Every node is looked at only where failed hand-offs rule the leaders out.
        for count in (LEADERS + len(avoid), len(self.nodes)):
            prefills = sorted(shortlist(ROLE_PREFILL, length, count), key=prefill_cost)
            decodes = sorted(shortlist(ROLE_DECODE, max_length, count), key=decode_cost)
            for decode in decodes:
                for prefill in prefills:
                    if not decode.shuns(prefill.id, now):
                        # One token needs no transfer.
                        return Placement(prefill) if max_length == length + 1 else Placement(decode, prefill)
            if not prefills and (
                any(map(_computes_alone, decodes)) or not self.pool(ROLE_DECODE, like).computes_prompts
            ):
                break
        return next((Placement(node) for node in decodes if _computes_alone(node)), None)

    def place_on(self, node_id: str, length: int, max_length: int, processor: str) -> Placement | None:
        """On this decode node alone, if it is ready, may compute prompts and has room."""
        node = self.nodes.get(node_id)
        if node is None or node not in self.pool(ROLE_DECODE) or not _computes_alone(node):
            return None
        return Placement(node) if node.can_serve(max_length, processor) and node.has_room(length) else None

    def mismatches(self) -> Iterator[str]:
        """Why some ready nodes get no work."""
        served = self.served()
        for node in self.nodes.values():
            if node.member.state != STATE_READY:
                continue
            fingerprint = node.capacity.fingerprint
            if fingerprint.model != self._model_digest:
                yield f"{node.id} serves another model than this router: their config.json files differ"
            elif served and (mismatch := describe_mismatch(fingerprint, served.capacity.fingerprint)):
                yield f"{node.id} gets no work beside {served.id}: {mismatch}"
            yield from node.refusals.values()

    def why_no_placement(self, needs_decode: bool = True) -> str:
        if needs_decode and not any(self.ready(ROLE_DECODE)):
            reason = "no decode node is ready"
        elif not any(self.ready(ROLE_PREFILL)):
            reason = "no prefill node is ready, and no decode node can compute the prompt itself"
        else:
            reason = "no pair of nodes can serve the request"
        mismatch = next(self.mismatches(), "")
        return f"{reason} ({mismatch})" if mismatch else reason

    def _on_load(self, node: NodeView) -> None:
        for pool in self._pools.values():
            pool.on_load(node)

    def _ready(self, role: Role) -> Iterator[NodeView]:
        for node in self.nodes.values():
            member = node.member
            if (
                member.role == role
                and member.state == STATE_READY
                and node.capacity.fingerprint.model == self._model_digest
            ):
                yield node


def _computes_alone(node: NodeView) -> bool:
    # A transport that was asked for and cannot work is an error to show, not one to compute around.
    return node.capacity.computes_prompts and not node.refusals
