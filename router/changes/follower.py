"""Keeps one router's requests in step with the wanted state, and tells each node what they still need of it.

A journal names the weights and the adapter of its next attempt. One that names what is no longer wanted lingers, and
the nodes keep that until it has ended. No I/O happens here, and time is passed in.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol
from zlib import crc32

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import RUNNING_ABORT, RUNNING_FINISH, STATE_READY, Adapter, ModelState, Pause
from baton.proto.node_pb2 import Needs
from baton.router.changes.wanted import is_later
from baton.router.journal import Journal
from baton.router.node_view import NodeView
from baton.router.placement import Fleet

# Once one node serves again, the others get this long to follow. Else all who waited would go to the first.
SETTLE_S = 1.0
MAX_HOLDERS = 3
# How long a draining node stays for the others to fetch weights that it alone holds.
LAST_HOLDER_S = 60.0

log = logging.getLogger(__name__)


class Attempts(Protocol):
    def journals(self) -> list[Journal]:
        """All that are open."""

    def withdraw(self, journal: Journal, why: str, now: float) -> None:
        """Ends its attempt, if it has one, and lets it wait for another."""


class Follower:
    def __init__(self, fleet: Fleet, attempts: Attempts) -> None:
        # Gets a node's id and its needs, whenever they have changed.
        self.send: Callable[[str, Needs], None] = lambda node_id, needs: None
        # Each is called when the wanted state, or what a node has, may have changed.
        self.listeners: list[Callable[[], None]] = []
        self._fleet = fleet
        self._wanted = fleet.wanted
        self._attempts = attempts
        # What each lingering journal keeps: an id of weights or None, and an adapter's digest or None.
        self._lingering: dict[Journal, tuple[str | None, str | None]] = {}
        self._earlier_weights: Counter[str | None] = Counter()
        self._earlier_digests: Counter[str | None] = Counter()
        self._earlier_adapters: dict[str, Adapter] = {}
        self._sent: dict[str, Needs] = {}
        # The nodes that are about to serve again, and how long they are waited for.
        self._awaited: set[str] = set()
        self._awaited_until = math.inf
        self._kept_since: dict[str, float] = {}

    def learn(self, state: ModelState, now: float) -> bool:
        """Acts on `state`. False if it is no later than the wanted one."""
        wanted, before = self._wanted, self._wanted.state
        if not (state.generation and is_later(state, before)):
            return False
        was_held = bool(wanted.hold)
        self._earlier_adapters.update((adapter.digest, adapter) for adapter in before.adapters)
        wanted.set(state := ModelState.FromString(state.SerializeToString()))
        wanted.is_known = True
        self._fleet.regroup()
        log.info("change %d: %s", state.generation, _describe(state, wanted.hold))
        if state.weights.id != before.weights.id or was_held != bool(wanted.hold):
            self._await_nodes(before.weights.id, now)
        self._lingering.clear()  # so that the nodes hear nothing before all is done
        self._act(before, now)
        self._count_lingering()
        self._tell()
        return True

    def bind(self, journals: Sequence[Journal], resumed: pb.Accepted | None = None) -> bool:
        """Gives a request's new journals their weights. False if it is resumed, but an update has aborted it."""
        wanted, digest = self._wanted, journals[0].job.adapter
        weights = wanted.state.weights
        if resumed and resumed.weights_id != weights.id:
            if weights.running == RUNNING_ABORT:
                for journal in journals:
                    journal.use_weights(weights.id, weights.version)
                return False
            holder = self._fleet.served(resumed.weights_id)
            if holder and weights.running == RUNNING_FINISH and not wanted.hold:
                weights = holder.member.holdings.weights
        if digest and digest not in wanted.digests:
            self._earlier_adapters[digest] = self._held_adapter(digest)
        for journal in journals:
            journal.use_weights(weights.id, weights.version)
            journal.is_resumed = resumed is not None
        if weights.id != wanted.weights_id or (digest and digest not in wanted.digests):
            for journal in journals:
                self._linger(journal)
            self._tell()
        return True

    def move_on(self, journal: Journal) -> bool:
        """Takes a journal that has no attempt to the wanted weights. False if it is on those already."""
        if journal.job.weights == self._wanted.weights_id:
            return False
        # A choice that waits for this one would otherwise keep the nodes on the weights that this one has left.
        for each in list(journal.siblings.open) if journal.siblings else (journal,):
            if each.attempt is None:
                each.use_weights(self._wanted.weights_id, self._wanted.state.weights.version)
                self._forget(each)
                self._linger(each)
        self._tell()
        return True

    def on_end(self, journal: Journal) -> None:
        if self._lingering and self._forget(journal):
            self._tell()

    def on_node(self, node: NodeView, now: float) -> None:
        """It is new, or its state or holdings have changed."""
        if node.id in self._awaited and (self._is_serving(node) or not _is_coming(node)):
            self._stop_awaiting(node.id)
            if self._is_serving(node):
                self._awaited_until = min(self._awaited_until, now + SETTLE_S)
        self._read_flags()
        self._tell()

    def on_node_lost(self, node_id: str) -> None:
        self._sent.pop(node_id, None)
        self._kept_since.pop(node_id, None)
        self._stop_awaiting(node_id)
        self._read_flags()
        self._tell()

    def keeps(self, node: NodeView, now: float) -> bool:
        """Whether a draining node must stay a while, since the wanted weights would be lost with it.

        Their folder does not count, since a trainer may have overwritten it.
        """
        weights = self._wanted.state.weights
        if not weights.id or node.weights_id != weights.id:
            return False
        staying = [peer for peer in self._fleet.nodes.values() if not peer.draining]
        if not staying or any(peer.weights_id == weights.id for peer in staying):
            return False
        return now - self._kept_since.setdefault(node.id, now) < LAST_HOLDER_S

    def tick(self, now: float) -> None:
        if self._awaited and now >= self._awaited_until:
            self._awaited.clear()
            self._fleet.is_settling = False
        # What is held in place would keep a draining node for as long as the pause lasts.
        if self._wanted.hold and any(node.draining and not node.released for node in self._fleet.nodes.values()):
            for journal in self._attempts.journals():
                nodes = (*(journal.attempt.placement.nodes if journal.attempt else ()), journal.lender)
                if any(node and node.draining for node in nodes):
                    self._attempts.withdraw(journal, "its node drains during a pause", now)

    def _act(self, before: ModelState, now: float) -> None:
        state, hold = self._wanted.state, self._wanted.hold
        weights = state.weights
        is_new_pause = state.HasField("pause") and state.pause != before.pause
        aborts_all = is_new_pause and state.pause.mode == Pause.MODE_ABORT
        frees_pages = bool(hold) and (state.released.ByteSize() > 0 or state.pause.mode == Pause.MODE_RETRACT)
        journals = self._attempts.journals()
        begun = {journal for journal in journals if _has_begun(journal)}
        for journal in journals:
            is_earlier = journal.job.weights != weights.id
            if journal in begun and (aborts_all or (is_earlier and weights.running == RUNNING_ABORT)):
                journal.on_abort()
            elif is_earlier and (hold or weights.running != RUNNING_FINISH or journal not in begun):
                self._attempts.withdraw(journal, "the weights were updated", now)
                journal.use_weights(weights.id, weights.version)
            elif frees_pages:
                self._attempts.withdraw(journal, hold, now)

    def _count_lingering(self) -> None:
        self._lingering.clear()
        self._earlier_weights.clear()
        self._earlier_digests.clear()
        for journal in self._attempts.journals():
            self._linger(journal)
        adapters = self._earlier_adapters
        self._earlier_adapters = {digest: adapters[digest] for digest in adapters if self._earlier_digests[digest]}

    def _linger(self, journal: Journal) -> None:
        job, wanted = journal.job, self._wanted
        weights_id = job.weights if job.weights != wanted.weights_id else None
        digest = job.adapter if job.adapter and job.adapter not in wanted.digests else None
        if weights_id is not None or digest:
            self._lingering[journal] = weights_id, digest
            self._earlier_weights[weights_id] += 1
            self._earlier_digests[digest] += 1

    def _forget(self, journal: Journal) -> bool:
        """True if it was the last to need something."""
        if (kept := self._lingering.pop(journal, None)) is None:
            return False
        self._earlier_weights[kept[0]] -= 1
        self._earlier_digests[kept[1]] -= 1
        return not (self._earlier_weights[kept[0]] and self._earlier_digests[kept[1]])

    def _held_adapter(self, digest: str) -> Adapter:
        for node in self._fleet.nodes.values():
            if digest in node.digests:
                return next(adapter for adapter in node.member.holdings.adapters if adapter.digest == digest)
        message = "the request cannot be resumed: its adapter has since been unloaded or replaced"
        raise RequestError(message, "lora_path", pb.ERROR_CODE_MODEL_NOT_FOUND)

    def _await_nodes(self, earlier_id: str, now: float) -> None:
        ids = earlier_id, self._wanted.weights_id
        nodes = [node for node in self._fleet.started() if node.weights_id in ids or node.id in self._awaited]
        self._awaited = {node.id for node in nodes if _is_coming(node) and not self._is_serving(node)}
        self._awaited_until = now + SETTLE_S if any(map(self._is_serving, nodes)) else math.inf
        self._fleet.is_settling = bool(self._awaited)

    def _stop_awaiting(self, node_id: str) -> None:
        self._awaited.discard(node_id)
        self._fleet.is_settling = bool(self._awaited)

    def _is_serving(self, node: NodeView) -> bool:
        """Or would be, but for a pause."""
        wanted = self._wanted
        return node.weights_id == wanted.weights_id and (node.member.state == STATE_READY or bool(wanted.hold))

    def _read_flags(self) -> None:
        """The served node's flags give the adapters until the first change, and the version until the first update."""
        wanted = self._wanted
        if (node := self._fleet.reference()) is None:
            return
        wanted.has_lora = node.capacity.max_adapters > 0
        holdings = node.member.holdings
        if not wanted.state.generation:
            state = ModelState(weights=holdings.weights, adapters=holdings.adapters)
            if state != wanted.state:
                self._earlier_adapters.update((adapter.digest, adapter) for adapter in wanted.state.adapters)
                wanted.set(state)
                self._count_lingering()
        elif not (wanted.weights_id or node.weights_id) and holdings.weights.version != wanted.state.weights.version:
            state = ModelState.FromString(wanted.state.SerializeToString())
            state.weights.version = holdings.weights.version
            wanted.set(state)
        wanted.is_known = True

    def _tell(self) -> None:
        if self._wanted.state.generation:
            adapters = [adapter for digest, adapter in self._earlier_adapters.items() if self._earlier_digests[digest]]
            digests = self._wanted.digests.union(adapter.digest for adapter in adapters)
            for node in self._fleet.nodes.values():
                self._tell_node(node, adapters, digests)
        for listener in self.listeners:
            listener()

    def _tell_node(self, node: NodeView, adapters: Iterable[Adapter], digests: frozenset[str]) -> None:
        earlier_weights = node.member.HasField("holdings") and self._earlier_weights[node.weights_id] > 0
        needs = Needs(wanted=self._wanted.state, earlier_weights=earlier_weights, adapters=adapters)
        for holder in self._holders(node, digests):
            needs.holders.add(id=holder.id, bootstrap_address=holder.capacity.bootstrap_address)
        if needs != self._sent.get(node.id):
            self._sent[node.id] = needs
            self.send(node.id, needs)

    def _holders(self, node: NodeView, digests: frozenset[str]) -> list[NodeView]:
        """Those with the most of what `node` lacks. Each node gets its own order, so that they share the work."""
        weights_id, missing = self._wanted.weights_id, digests - node.digests
        lacks_weights = node.weights_id != weights_id
        if not (lacks_weights or missing):
            return []

        def offer(peer: NodeView) -> tuple[bool, int]:
            return lacks_weights and peer.weights_id == weights_id, len(missing & peer.digests)

        peers = [peer for peer in self._fleet.started() if any(offer(peer))]
        return sorted(peers, key=lambda peer: (offer(peer), crc32(f"{node.id}{peer.id}".encode())))[::-1][:MAX_HOLDERS]


def _has_begun(journal: Journal) -> bool:
    """The choices of one request begin together, and a resumed request has begun elsewhere."""
    leader = journal.siblings.leader if journal.siblings else None
    return journal.is_resumed or journal.last_placement is not None or bool(leader and leader.last_placement)


def _is_coming(node: NodeView) -> bool:
    return not (node.draining or node.member.holdings.trouble)


def _describe(state: ModelState, hold: str) -> str:
    serves = f"weight version {state.weights.version!r} with {len(state.adapters)} adapters"
    return f"{serves}; {hold}" if hold else serves
