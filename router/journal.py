"""A request's history, which is all that any node needs to continue it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.cluster.errors import RequestError
from baton.proto.cluster_pb2 import Role
from baton.proto.node_pb2 import Job, Output
from baton.router.node_view import NodeView
from baton.router.placement import Placement
from baton.router.prompt_keys import PromptKeys


class Listener(Protocol):
    def on_placed(self) -> None:
        """The request has a node for the first time. Of several choices, only the first hears this."""

    def on_output(self, output: Output) -> None:
        """Gets each position once, in order."""

    def on_error(self, error: RequestError) -> None:
        """The request has ended, with all its choices. Only one of them hears this."""


@dataclass(frozen=True)
class Attempt:
    id: int
    placement: Placement
    # How long the history was when the attempt began.
    start_length: int


@dataclass
class Affinity:
    """The nodes that hold the KV of journals with a common prefix, by id."""

    latest: dict[Role, str] = field(default_factory=dict)
    visited: set[str] = field(default_factory=set)

    def record(self, placement: Placement) -> None:
        for node in placement.nodes:
            self.latest[node.member.role] = node.id
            self.visited.add(node.id)


class Held(NamedTuple):
    """A node that has had the KV of a prompt's first tokens."""

    node_id: str
    tokens: int


@dataclass
class Siblings:
    """The choices of one prompt. While the leader brings the prompt's pages to a node, others that need one wait."""

    open: "dict[Journal, None]"
    leader: "Journal | None" = None
    waiting: "list[Journal]" = field(default_factory=list)


class Journal:
    def __init__(
        self, job: Job, listener: Listener, arrived: float, deadline: float = math.inf, affinity: Affinity | None = None
    ) -> None:
        # The template of every attempt. Its tokens grow as they are delivered, and never change.
        self.job = job
        self._tokens = job.tokens
        self.keys = PromptKeys(job)
        self.listener = listener
        self.arrived = arrived
        self.deadline = deadline
        self.affinity = affinity
        # The data-parallel rank that the request names.
        self.replica: int | None = None
        # What an earlier request left for this one, and the id of the latest node to get this one's KV.
        self.held: Held | None = None
        self.home_id = ""
        # The node whose pages it may fetch before its next token, and whether it is moving away from there.
        self.lender: NodeView | None = None
        self.is_moving = False
        self.siblings: Siblings | None = None
        self.attempt: Attempt | None = None
        self.last_placement: Placement | None = None
        # For each attempt that failed since the request last made progress, the node that failed it.
        self.culprits: list[str] = []
        # Why the latest attempt was needed ("new", "failover", "move", "returned" or "refused"), and any details.
        self.cause, self.cause_details = "new", ""
        # When an attempt last ended in such a way.
        self.interrupted_at = 0.0
        # Sees each attempt's job before it is sent.
        self.on_begin: Callable[[Job], None] | None = None
        # Whether it began on another router.
        self.is_resumed = False
        # The name of the weights of its next attempt, and who hears when an attempt begins on them.
        self.version = ""
        self.on_version: Callable[[str], None] | None = None
        # Ends its request as an abort would.
        self.on_abort: Callable[[], None] = _nothing
        self._earlier_retractions = self._attempt_retractions = 0
        # Draft tokens that were verified and kept: in all, and before the current attempt.
        self.drafts = self._earlier_drafts = (0, 0)

    @property
    def retractions(self) -> int:
        return self._earlier_retractions + self._attempt_retractions

    def use_weights(self, weights_id: str, version: str) -> None:
        """From its next attempt on. The pages that it has anywhere are of no use on other weights."""
        self.version = version
        if weights_id != self.job.weights:
            self.job.weights, self.held, self.home_id = weights_id, None, ""
            self.borrow_from(None)

    def begin(self, attempt_id: int, placement: Placement, now: float) -> Job:
        length = len(self._tokens)
        self.attempt = Attempt(attempt_id, placement, length)
        self.last_placement = placement
        self._earlier_retractions, self._attempt_retractions = self.retractions, 0
        self._earlier_drafts = self.drafts
        if self.affinity:
            self.affinity.record(placement)
        if length > self.job.prompt_length:
            self.job.ClearField("readout")  # it came with the first token
        job = Job()
        job.CopyFrom(self.job)
        job.attempt = attempt_id
        job.age_s = now - self.arrived
        if self.deadline < math.inf:
            job.timeout_s = max(self.deadline - now, 1e-3)
        if placement.prefill:
            job.prefill.id = placement.prefill.id
            job.prefill.bootstrap_address = placement.prefill.capacity.bootstrap_address
        if placement.holder:
            job.holder.id = placement.holder.id
            job.holder.bootstrap_address = placement.holder.capacity.bootstrap_address
            job.held_tokens = placement.held_tokens
        # Start weights have no id, and the nodes may have restarted from other ones while it waited.
        self.version = placement.runner.member.holdings.weights.version
        if self.on_version:
            self.on_version(self.version)
        if self.on_begin:
            self.on_begin(job)
        return job

    def borrow_from(self, lender: NodeView | None, is_moving: bool = False) -> None:
        """A draining node is kept until it has no borrower."""
        if self.lender:
            self.lender.borrowers -= 1
        self.lender, self.is_moving = lender, is_moving
        if lender:
            lender.borrowers += 1

    def accept(self, output: Output) -> bool:
        """Takes only the next position, from the current attempt. Both of its nodes send the first token."""
        attempt, position = self.attempt, output.position
        if attempt is None or output.attempt != attempt.id or position != len(self._tokens):
            return False
        self._tokens.append(output.token)
        self._attempt_retractions = output.retractions
        if output.draft_tokens:
            verified, kept = self._earlier_drafts
            self.drafts = verified + output.draft_tokens, kept + output.draft_tokens_accepted
        # The first token is no progress: a request that kills each decode node would still get one every time.
        if self.culprits and position > attempt.start_length:
            self.culprits.clear()
        return True


def _nothing() -> None:
    pass
