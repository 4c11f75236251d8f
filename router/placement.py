"""Which nodes serve an attempt, by their load reports and by what this router has sent them since.

A request gets a shortlist from each role's pool, and then the pair on those lists that the policy finds cheapest. A
node's cost may depend on the request, while a pool's orders may not. So a prefix's holders join the shortlist.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random

from baton.cluster.fingerprint import describe_mismatch
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Fingerprint, Member, Role
from baton.router.cache_map import CacheMap, Prefixes
from baton.router.changes.wanted import Wanted
from baton.router.estimates import estimate, is_faster_in_place, spares_streams
from baton.router.node_view import NodeLink, NodeView
from baton.router.policies import new_policy
from baton.router.pool import Cost, Pool
from baton.router.prompt_keys import PromptKeys
from baton.router.speeds import Speeds

# How many nodes each of a pool's orders puts on a shortlist.
LEADERS = 3


@dataclass(frozen=True)
class Placement:
    # The node that gets the job and ends it.
    runner: NodeView
    # The node that hands it the KV. None: the runner computes it.
    prefill: NodeView | None = None
    # The node that may give the computing one so many leading tokens' KV.
    holder: NodeView | None = None
    held_tokens: int = 0
    # The runner computes although a prefill node could.
    is_local_by_choice: bool = False

    @property
    def nodes(self) -> tuple[NodeView, ...]:
        return (self.runner, self.prefill) if self.prefill else (self.runner,)

    @property
    def computer(self) -> NodeView:
        return self.prefill or self.runner


class Fleet:
    """The nodes that a router can reach."""

    def __init__(
        self,
        model_digest: str,
        policy: str = "cache_aware",
        rng: Random | None = None,
        wanted: Wanted | None = None,
        replicas: int = 1,
    ) -> None:
        """`rng` keeps several routers from choosing alike. Without, the earliest of equal nodes is taken."""
        self.nodes: dict[str, NodeView] = {}
        # The data-parallel ranks that exist. One stays when its nodes go, so that its clients see no death.
        self.replicas = set(range(replicas))
        self.cache = CacheMap()
        self.wanted = wanted or Wanted()
        # While some nodes are about to serve the wanted weights, and nothing new is placed.
        self.is_settling = False
        self._model_digest = model_digest
        self._policy = new_policy(policy, rng, self._lead)
        self._rng = rng
        # By role, fingerprint and replica. Made when first needed, and dropped when a node comes, goes or changes.
        self._pools: dict[tuple[Role, bytes | None, int | None], Pool] = {}
        self._serves_wanted = False
        self._standing: dict[str, tuple[object, ...]] = {}
        self._turns = count(1)
        # What `NodeView.laps` would be if a role's nodes had gained pages evenly.
        self._even_laps = {ROLE_PREFILL: 0.0, ROLE_DECODE: 0.0}
        self._speeds = Speeds()
        self._page_size = 0

    def update(self, member: Member, link: NodeLink) -> bool:
        """Takes a node's record. True if the node is new, or has changed its state, role, slots or holdings."""
        if node := self.nodes.get(member.id):
            node.update(member)
        else:
            node = self.nodes[member.id] = NodeView(member, link, self._on_load, self._speeds)
        heard = member.wanted.generation, member.wanted.author
        standing = member.role, member.state, node.slots, member.holdings.SerializeToString(), heard
        if (before := self._standing.get(node.id)) == standing:
            return False
        self._standing[node.id] = standing
        self.replicas.add(node.replica)
        node.read_holdings()
        self.regroup()
        if before is None or before[0] != member.role:
            node.laps = self._even_laps.get(member.role, 0.0) + (1e-9 * self._rng.random() if self._rng else 0)
        if self._policy.uses_cache and node.capacity.fingerprint.model == self._model_digest:
            self.cache.add(node)
            self._page_size = self._page_size or node.capacity.fingerprint.page_size
        return True

    def remove(self, node_id: str) -> NodeView | None:
        if node := self.nodes.pop(node_id, None):
            node.is_lost = True
            self.regroup()
            self.cache.remove(node_id)
            del self._standing[node_id]
            for other in self.nodes.values():
                other.bans.pop(node_id, None)
                other.refusals.pop(node_id, None)
        return node

    def regroup(self) -> None:
        """Call when the wanted weights change."""
        self._pools.clear()
        self._serves_wanted = self.served(self.wanted.weights_id) is not None

    def pool(self, role: Role, like: Fingerprint | None = None, replica: int | None = None) -> Pool:
        """The nodes of `ready`: the replica's, if it has any. It is good until the next `update` or `remove`."""
        key = role, None if like is None else like.SerializeToString(), replica
        if key not in self._pools:
            nodes = list(self.ready(role, like))
            own = [node for node in nodes if node.replica == replica]
            self._pools[key] = Pool(own or nodes, self._policy.orders[role])
        return self._pools[key]

    def expected(self, role: Role) -> Pool:
        """The nodes that a request waits for: the ready ones, or during a change or a pause, those that will be."""
        if not (self.wanted.hold or self.is_settling):
            return self.pool(role)
        if (key := (role, b"expected", None)) not in self._pools:
            nodes = (node for node in self.started() if node.member.role == role and not node.draining)
            self._pools[key] = Pool(nodes, ())
        return self._pools[key]

    def served(self, weights_id: str | None = None) -> NodeView | None:
        """The oldest ready decode node, or else prefill node. Its fingerprint is the cluster's: one name, one model.

        It has these weights. By default it has the wanted ones, if any ready node has.
        """
        if weights_id is None and self._serves_wanted:
            weights_id = self.wanted.weights_id
        nodes = (*self._ready(ROLE_DECODE), *self._ready(ROLE_PREFILL))
        return min((node for node in nodes if weights_id in (None, node.weights_id)), key=_seniority, default=None)

    def serves(self, weights_id: str) -> bool:
        """Whether the cluster's fingerprint is of these weights, and they are the wanted ones."""
        return self._serves_wanted and weights_id == self.wanted.weights_id

    def lets_run(self, weights_id: str) -> bool:
        return not (self.wanted.hold or (self.is_settling and weights_id == self.wanted.weights_id))

    def started(self) -> list[NodeView]:
        """Those that have loaded this router's model, whatever their state."""
        return [node for node in self.nodes.values() if node.capacity.fingerprint.model == self._model_digest]

    def reference(self) -> NodeView | None:
        """The served node, or the one that would be if nothing were paused."""
        wanted_id = self.wanted.weights_id

        def rank(node: NodeView) -> tuple[object, ...]:
            return node.weights_id != wanted_id, node.member.state != STATE_READY, *_seniority(node)

        return min(self.started(), key=rank, default=None)

    def holders(self) -> list[NodeView]:
        """The started nodes that have the wanted weights, and the cluster's fingerprint."""
        if (node := self.reference()) is None or node.weights_id != self.wanted.weights_id:
            return []
        return [each for each in self.started() if each.capacity.fingerprint == node.capacity.fingerprint]

    def awaits_weights(self) -> bool:
        """Whether an update is still on its way: no node has the wanted weights yet, but one can get them."""
        return self.is_settling or (not self.holders() and any(not n.member.holdings.trouble for n in self.started()))

    def waits_on_purpose(self) -> bool:
        """Whether requests wait for a pause or an update to end, rather than for a node that may never come."""
        return bool(self.wanted.hold) or self.awaits_weights()

    def ready(self, role: Role, like: Fingerprint | None = None) -> Iterator[NodeView]:
        """With the fingerprint `like`, or else the cluster's."""
        if like is None and (served := self.served()):
            like = served.capacity.fingerprint
        return (node for node in self._ready(role) if like is None or node.capacity.fingerprint == like)

    def hash_ahead(self, keys: PromptKeys) -> None:
        """Spares `find` the hashing. It may run in another thread."""
        if self.cache.matters and (page_size := self._page_size):
            keys.reusable(page_size)

    def find(
        self, keys: PromptKeys, length: int, avoid: Collection[NodeView] = (), leaving: NodeView | None = None
    ) -> Prefixes:
        """Where a job's pages are. It is good until the next frame from any node."""
        if not self.cache.matters or not (nodes := self.pool(ROLE_DECODE).nodes or self.pool(ROLE_PREFILL).nodes):
            return Prefixes(length)
        page_size = self._page_size = nodes[0].capacity.fingerprint.page_size
        return self.cache.find(keys.reusable(page_size), page_size, length, avoid, leaving)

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
        prefixes: Prefixes | None = None,
        decode_alone: bool = False,
        adapter: str = "",
        replica: int | None = None,
    ) -> Placement | None:
        """For `length` tokens that may grow to `max_length`.

        It chooses among `also` and the ready nodes, which have the fingerprint `like` if there is one.
        Those in `avoid` are the last choice, and those whose id is in `prefer` the first, as long as they have room.
        `decode_alone` asks for just a decode node, for a stream that brings its pages along.
        With a `replica`, other replicas stand in only for a role of which it has no ready node.
        """
        policy, found = self._policy, prefixes or Prefixes(length)

        def shortlist(role: Role, needed: int, count: int) -> list[NodeView]:
            pool = self.pool(role, like, replica)
            nodes = list(pool.leaders(count, needed, processor, adapter))
            if also or prefer or found.nodes:
                others = [node for node in also if node.member.role == role]
                others += (node for node in (*map(self.nodes.get, prefer), *found.nodes) if node and node in pool)
                nodes += (node for node in others if node.can_serve(needed, processor, adapter))
            nodes = list(dict.fromkeys(nodes))
            return sorted(nodes, key=prefill_cost if role == ROLE_PREFILL else decode_cost) if nodes[1:] else nodes

        def prefill_cost(node: NodeView) -> Cost:
            return node in avoid, node.id not in prefer, *policy.prefill_cost(node, found, now)

        def decode_cost(node: NodeView) -> Cost:
            is_full, *cost = policy.decode_cost(node, found)
            return node in avoid, is_full, node.id not in prefer, *cost

        if decode_alone:
            return next(map(Placement, shortlist(ROLE_DECODE, max_length, LEADERS + len(avoid))), None)
        if max_length == length and (prefills := shortlist(ROLE_PREFILL, length, LEADERS + len(avoid))):
            return _alone(prefills[0], found, now)

        # Every node is looked at only where failed hand-offs rule the leaders out.
        for size in (LEADERS + len(avoid), len(self.nodes)):
            prefills, decodes = shortlist(ROLE_PREFILL, length, size), shortlist(ROLE_DECODE, max_length, size)
            for decode in decodes:
                for prefill in prefills:
                    if not decode.shuns(prefill.id, now):
                        # One token needs no transfer.
                        one_token = max_length == length + 1
                        return _alone(prefill, found, now) if one_token else _pair(decode, prefill, found, now)
            if not prefills and (
                any(map(_computes_alone, decodes)) or not self.pool(ROLE_DECODE, like, replica).computes_prompts
            ):
                break
        return next((_alone(node, found, now) for node in decodes if _computes_alone(node)), None)

    def place_on(
        self, node_id: str, length: int, max_length: int, processor: str, new_tokens: int = 0, adapter: str = ""
    ) -> Placement | None:
        """On this decode node alone, if it is ready, may compute `new_tokens` of a prompt and has room."""
        node = self.nodes.get(node_id)
        if node is None or node not in self.pool(ROLE_DECODE) or not _computes_alone(node):
            return None
        if node.capacity.computes_when_faster and node.is_measured and not spares_streams(node, new_tokens, length):
            return None
        return Placement(node) if node.can_serve(max_length, processor, adapter) and node.has_room(length) else None

    def commit(self, placement: Placement, prefixes: Prefixes) -> int:
        """Call before the attempt of a placement that was chosen begins. Returns how many tokens it must compute."""
        for node in placement.nodes:
            node.last_turn = next(self._turns)
            role, gained_tokens = node.member.role, prefixes.length - prefixes.held_tokens(node)[1]
            # Within one lap, since a cache remembers nothing older.
            even = self._even_laps[role]
            node.laps = min(max(node.laps, even - 1), even + 1) + gained_tokens / node.capacity.kv_tokens
            self._even_laps[role] += gained_tokens / (self.pool(role).kv_tokens or node.capacity.kv_tokens)
        if not (prefixes.nodes or placement.holder):
            return prefixes.length
        return estimate(placement.computer, prefixes, placement.held_tokens, placement.computer.usual_speed).new_tokens

    def mismatches(self) -> Iterator[str]:
        """Why some ready nodes get no work."""
        served = self.served()
        for node in self.nodes.values():
            if node.member.state != STATE_READY:
                continue
            fingerprint = node.capacity.fingerprint
            if fingerprint.model != self._model_digest:
                yield f"{node.id} serves another model than this router: their config.json files differ"
            elif served and served.weights_id != node.weights_id:
                continue  # it is about to follow
            elif served and (mismatch := describe_mismatch(fingerprint, served.capacity.fingerprint)):
                yield f"{node.id} gets no work beside {served.id}: {mismatch}"
            yield from node.refusals.values()

    def why_no_placement(self, needs_decode: bool = True) -> str:
        if self.wanted.hold:
            return self.wanted.hold
        if needs_decode and not any(self.ready(ROLE_DECODE)):
            reason = "no decode node is ready"
        elif not any(self.ready(ROLE_PREFILL)):
            reason = "no prefill node is ready, and no decode node can compute the prompt itself"
        else:
            reason = "no pair of nodes can serve the request"
        mismatch = next(self.mismatches(), "") or next(self._lags(), "")
        return f"{reason} ({mismatch})" if mismatch else reason

    def _lags(self) -> Iterator[str]:
        for node in sorted(self.started(), key=lambda node: not node.member.holdings.trouble):
            if trouble := node.member.holdings.trouble:
                yield f"{node.id} is behind: {trouble}"
            elif node.weights_id != self.wanted.weights_id:
                yield f"{node.id} has yet to get weight version {self.wanted.state.weights.version!r}"

    def _lead(self, node: NodeView) -> float:
        return min(1.0, node.laps - self._even_laps[node.member.role])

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


def _seniority(node: NodeView) -> tuple[bool, int]:
    return node.member.role != ROLE_DECODE, node.member.started_ms


def _alone(node: NodeView, prefixes: Prefixes, now: float) -> Placement:
    return Placement(node, None, *prefixes.holder_for(node, now))


def _pair(decode: NodeView, prefill: NodeView, prefixes: Prefixes, now: float) -> Placement:
    may_compute = decode.capacity.computes_when_faster and _computes_alone(decode) and decode.has_room(prefixes.length)
    if may_compute and is_faster_in_place(decode, prefill, prefixes, now):
        return Placement(decode, None, *prefixes.holder_for(decode, now), is_local_by_choice=True)
    return Placement(decode, prefill, *prefixes.holder_for(prefill, now))


def _computes_alone(node: NodeView) -> bool:
    # A transport that was asked for and cannot work is an error to show, not one to compute around.
    return node.capacity.computes_prompts and not node.refusals
