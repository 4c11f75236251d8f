"""A node as one router sees it: its last report, and what this router has sent it since."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.proto.cluster_pb2 import STATE_DRAINING, Capacity, Load, Member
from baton.proto.node_pb2 import Job
from baton.router.speeds import Speed, Speeds, kind_of

FIRST_BAN_S = 1.0
LONGEST_BAN_S = 30.0


class NodeLink(Protocol):
    def submit(self, job: Job) -> None: ...

    def cancel(self, attempt: int) -> None: ...

    def release(self) -> None:
        """Lets a draining node go."""

    def close_session(self, name: str) -> None: ...

    def flush(self, flush_id: int) -> None: ...

    def want_cache(self) -> None:
        """Asks for the keys of all the node's pages, and then for each change."""


class Ban(NamedTuple):
    until: float
    length_s: float


class NodeView:
    """A node that this router has a live stream to. `on_load` is called whenever its load may have changed."""

    def __init__(
        self,
        member: Member,
        link: NodeLink,
        on_load: Callable[["NodeView"], None] = lambda _: None,
        speeds: Speeds | None = None,
    ) -> None:
        self._on_load = on_load
        self._speeds = speeds or Speeds()
        self.id = member.id
        self.link = link
        # This router's open attempts here. For each that is yet to be computed here: its new tokens, and all.
        self.attempts: set[int] = set()
        self.uncomputed: dict[int, tuple[int, int]] = {}
        self.own_tokens = self._own_whole_tokens = 0
        # How many of this router's requests may yet fetch pages from here.
        self.borrowers = 0
        # When this router last chose it, and how many times over this router's prompts have filled its pool.
        self.last_turn = 0
        self.laps = 0.0
        # Prefill nodes that this node failed to get pages from, by id.
        self.bans: dict[str, Ban] = {}
        # And those that it can never get pages from, with the reason.
        self.refusals: dict[str, str] = {}
        self.released = self.is_lost = False
        self.weights_id = member.holdings.weights.id
        self.update(member)
        self.read_holdings()

    def update(self, member: Member) -> None:
        self.member = member
        self.capacity: Capacity = member.capacity
        self.draining = member.state == STATE_DRAINING
        self.max_length = min(member.capacity.context_length, member.capacity.kv_tokens)
        # A report lags. So count our own work exactly, and take from the report only what other routers sent.
        load = member.load
        self.waiting = load.waiting
        self._foreign_requests = max(0, load.running + self.waiting - len(self.attempts))
        # A node counts all of a waiting prompt, cached or not.
        self._foreign_tokens = max(0, load.queued_tokens - self._own_whole_tokens)
        # The other routers act on the same report. Until the next, presume that each sends what this one does.
        self.rivals = max(0, len(member.routers) - 1)
        self.presumed_requests = self.presumed_tokens = 0
        costs = load.costs
        self.is_measured = costs.mixed_step_s + costs.row_s > 0
        self._speed: Speed | None = None
        self._kind = kind_of(self.capacity)
        if self.is_measured:
            self._speed = Speed(costs, self.capacity.chunk_tokens)
            self._speeds.report(self._kind, self._speed)
        pages = load.kv_pages
        self.free_pages = pages.free
        self.spare_tokens = (self.free_pages + pages.cached) * self.capacity.fingerprint.page_size
        self.slots = self.capacity.max_running_requests
        self._on_load(self)

    def update_load(self, load: Load) -> None:
        member = Member()  # one that is written to in place never gives memory back
        member.CopyFrom(self.member)
        member.load.CopyFrom(load)
        self.update(member)

    def read_holdings(self) -> None:
        """Apart from `update`, since they seldom change."""
        holdings = self.member.holdings
        if holdings.weights.id != self.weights_id:
            self.refusals.clear()  # a peer may have been a moment ahead or behind
        self.weights_id = holdings.weights.id
        self.digests = frozenset(adapter.digest for adapter in holdings.adapters)

    @property
    def replica(self) -> int:
        return self.capacity.data_parallel_rank

    @property
    def requests(self) -> int:
        return self._foreign_requests + len(self.attempts)

    @property
    def queued_tokens(self) -> int:
        return self._foreign_tokens + self.own_tokens

    @property
    def speed(self) -> Speed:
        return self._speed or self.usual_speed

    @property
    def usual_speed(self) -> Speed:
        return self._speeds.of(self._kind)

    @property
    def host_token_s(self) -> float:
        tiers = self.member.load.tiers
        return tiers["host"].token_s if "host" in tiers else 0.0

    def can_fetch_from(self, holder: "NodeView", now: float) -> bool:
        ours, theirs = self.capacity, holder.capacity
        if holder is self or not (ours.shares_prefixes and theirs.shares_prefixes):
            return False
        return ours.fingerprint == theirs.fingerprint and not (self.shuns(holder.id, now) or holder.shuns(self.id, now))

    def can_serve(self, length: int, processor: str, adapter: str = "") -> bool:
        if adapter and adapter not in self.digests:
            return False
        return self.max_length >= length and (not processor or processor in self.capacity.logit_processors)

    def has_room(self, token_count: int) -> bool:
        return self.spare_tokens >= token_count and self.requests < self.slots

    def add_attempt(self, attempt: int) -> None:
        self.attempts.add(attempt)
        self.presumed_requests += self.rivals
        self._on_load(self)

    def drop_attempt(self, attempt: int) -> None:
        self.attempts.discard(attempt)
        self._on_load(self)

    def expect_to_compute(self, attempt: int, token_count: int, length: int = 0) -> None:
        """`token_count` are the tokens that it lacks, of a job's `length`."""
        length = length or token_count
        self.uncomputed[attempt] = token_count, length
        self.own_tokens += token_count
        self._own_whole_tokens += length
        self.presumed_tokens += self.rivals * token_count
        self._on_load(self)

    def expect_to_hold(self, token_count: int) -> None:
        """Takes these from its room until its next report, since a node's streams all move at one moment."""
        self.spare_tokens -= token_count
        self._on_load(self)

    def has_computed(self, attempt: int) -> None:
        token_count, length = self.uncomputed.pop(attempt, (0, 0))
        self.own_tokens -= token_count
        self._own_whole_tokens -= length
        self._on_load(self)

    def ban(self, prefill_id: str, now: float) -> None:
        """Each ban is twice as long as the one before, but the many rooms of one broken link count once."""
        until, length_s = self.bans.get(prefill_id, Ban(now, FIRST_BAN_S / 2))
        if now >= until:
            length_s = min(2 * length_s, LONGEST_BAN_S)
            self.bans[prefill_id] = Ban(now + length_s, length_s)

    def shuns(self, prefill_id: str, now: float) -> bool:
        return prefill_id in self.refusals or (prefill_id in self.bans and now < self.bans[prefill_id].until)
