"""Which nodes serve an attempt, by their load reports and by what this router has sent them since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.cluster.fingerprint import describe_mismatch
from baton.proto.cluster_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    STATE_DRAINING,
    STATE_READY,
    Capacity,
    Fingerprint,
    Member,
    Role,
)
from baton.proto.node_pb2 import Job

FIRST_BAN_S = 1.0
LONGEST_BAN_S = 30.0


class NodeLink(Protocol):
    def submit(self, job: Job) -> None: ...

    def cancel(self, attempt: int) -> None: ...

    def release(self) -> None:
        """Lets a draining node go."""


class Ban(NamedTuple):
    until: float
    length_s: float


class NodeView:
    """A node that this router has a live stream to."""

    def __init__(self, member: Member, link: NodeLink) -> None:
        self.id = member.id
        self.link = link
        # This router's open attempts here, and the tokens that they still need computed here.
        self.attempts: set[int] = set()
        self.uncomputed: dict[int, int] = {}
        self.own_tokens = 0
        # Prefill nodes that this node failed to get pages from, by id.
        self.bans: dict[str, Ban] = {}
        # And those that it can never get pages from, with the reason.
        self.refusals: dict[str, str] = {}
        self.released = False
        self.update(member)

    def update(self, member: Member) -> None:
        self.member = member
        self.capacity: Capacity = member.capacity
        self.draining = member.state == STATE_DRAINING
        self.max_length = min(member.capacity.context_length, member.capacity.kv_tokens)
        # A report lags. So count our own work exactly, and take from the report only what other routers sent.
        load = member.load
        self._foreign_requests = max(0, load.running + load.waiting - len(self.attempts))
        self._foreign_tokens = max(0, load.queued_tokens - self.own_tokens)

    @property
    def requests(self) -> int:
        return self._foreign_requests + len(self.attempts)

    @property
    def queued_tokens(self) -> int:
        return self._foreign_tokens + self.own_tokens

    def has_room(self, token_count: int) -> bool:
        pages = self.member.load.kv_pages
        fits = (pages.free + pages.cached) * self.capacity.fingerprint.page_size >= token_count
        return fits and self.requests < self.capacity.max_running_requests

    def expect_to_compute(self, attempt: int, token_count: int) -> None:
        self.uncomputed[attempt] = token_count
        self.own_tokens += token_count

    def has_computed(self, attempt: int) -> None:
        self.own_tokens -= self.uncomputed.pop(attempt, 0)

    def ban(self, prefill_id: str, now: float) -> None:
        """Each ban is twice as long as the one before, but the many rooms of one broken link count once."""
        until, length_s = self.bans.get(prefill_id, Ban(now, FIRST_BAN_S / 2))
        if now >= until:
            length_s = min(2 * length_s, LONGEST_BAN_S)
            self.bans[prefill_id] = Ban(now + length_s, length_s)

    def shuns(self, prefill_id: str, now: float) -> bool:
        return prefill_id in self.refusals or (prefill_id in self.bans and now < self.bans[prefill_id].until)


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

    def served(self) -> NodeView | None:
        """The oldest ready decode node. Its fingerprint is the cluster's, so that one name means one model."""
        return min(self._ready(ROLE_DECODE), key=lambda node: node.member.started_ms, default=None)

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
    ) -> Placement | None:
        """For `length` tokens that may grow to `max_length`.

        It chooses among `also` and the ready nodes, which have the fingerprint `like` if there is one.
        Those in `avoid` are the last choice.
        """

        def candidates(role: Role, needed: int) -> list[NodeView]:
            nodes = (*self.ready(role, like), *(node for node in also if node.member.role == role))
            return [node for node in nodes if node.max_length >= needed]

        def prefill_cost(node: NodeView) -> tuple[int, ...]:
            return node in avoid, node.queued_tokens, node.requests, -node.member.load.kv_pages.free

        def decode_cost(node: NodeView) -> tuple[int, ...]:
            free_pages = node.member.load.kv_pages.free
            return node in avoid, not node.has_room(length), node.requests, node.queued_tokens, -free_pages

        prefills = sorted(candidates(ROLE_PREFILL, length), key=prefill_cost)
        decodes = sorted(candidates(ROLE_DECODE, max_length), key=decode_cost)
        for decode in decodes:
            for prefill in prefills:
                if not decode.shuns(prefill.id, now):
                    # One token needs no transfer.
                    return Placement(prefill) if max_length == length + 1 else Placement(decode, prefill)
        # A transport that was asked for and cannot work is an error to show, not one to compute around.
        return next((Placement(node) for node in decodes if node.capacity.computes_prompts and not node.refusals), None)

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

    def why_no_placement(self) -> str:
        if not any(self.ready(ROLE_DECODE)):
            reason = "no decode node is ready"
        elif not any(self.ready(ROLE_PREFILL)):
            reason = "no prefill node is ready, and no decode node can compute the prompt itself"
        else:
            reason = "no pair of nodes can serve the request"
        mismatch = next(self.mismatches(), "")
        return f"{reason} ({mismatch})" if mismatch else reason

    def _ready(self, role: Role) -> Iterator[NodeView]:
        for node in self.nodes.values():
            member = node.member
            if (
                member.role == role
                and member.state == STATE_READY
                and node.capacity.fingerprint.model == self._model_digest
            ):
                yield node
