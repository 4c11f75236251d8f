"""The sending half of the hand-off: compute a peer's tokens, and lend it the pages. See `bootstrap/room.py`."""

from collections.abc import Callable

from baton.bootstrap.leases import LEASE_SLOTS, Leases
from baton.bootstrap.room import OPEN_TIMEOUT_S, Link, Room, close_frame, tokens_digest
from baton.engine.core.plan import Span
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.prefill.lender import MOST_LOANS
from baton.prefill.shipment import Shipment, blocks
from baton.proto.bootstrap_pb2 import Commit, Join, Pages, RoomFrame
from baton.proto.node_pb2 import Failure, Output

RENEW_INTERVAL_S = 30.0
MOST_ROOMS = LEASE_SLOTS - MOST_LOANS


class Sender:
    def __init__(
        self, scheduler: Scheduler, leases: Leases, refusal: Callable[[Sequence], Failure | None], layers: int = 0
    ) -> None:
        self.rooms: dict[int, Room] = {}
        # False where the runner cannot tell that a layer is in the pool, as when other ranks hold some of it.
        self.by_layer = layers > 0
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._leases = leases
        self._lease_of: dict[int, int] = {}
        self._refusal = refusal
        self._layers = layers
        self._layered_rooms: set[int] = set()

    def admit(self, link: Link, join: Join, now: float) -> None:
        job = join.job
        if job.attempt in self.rooms:
            return
        sequence = Sequence(job, now, for_peer=True)
        refusal = self._refusal(sequence)
        if len(self.rooms) >= MOST_ROOMS:
            refusal = Failure(cause=Failure.CAUSE_HANDOFF, message=f"{MOST_ROOMS} rooms are open already")
        if refusal is not None:
            link.send(close_frame(job.attempt, refusal.cause, refusal.message))
            return
        self.rooms[job.attempt] = Room(job, link, range(join.first_page, self._pool.pages_for(len(job.tokens))), now)
        self._lease_of[job.attempt] = self._leases.grant()
        if join.by_layer and self.by_layer:
            self._layered_rooms.add(job.attempt)
        self._scheduler.submit(sequence)

    def serves(self, sequence: Sequence) -> bool:
        """By the job's identity, so that a step in flight for a closed room never feeds a later one."""
        room = self.rooms.get(sequence.attempt)
        return room is not None and room.job is sequence.job

    def offer_layers(self, spans: list[Span], now: float) -> Callable[[int], None] | None:
        """Before a step runs: lends the pages that it will complete. The result is the plan's `stored`."""
        shipments = []
        for span in spans if self._layered_rooms else ():
            attempt = span.sequence.attempt
            if (
                attempt in self._layered_rooms
                and self.serves(span.sequence)
                and (pages := self._lend(span)).source_pages
            ):
                room = self.rooms[attempt]
                room.renew(now)
                shipments.append(Shipment(room.link, attempt, pages, self._layers, self._leases))

        def stored(layers: int) -> None:
            for shipment in shipments:
                shipment.send_up_to(layers)

        return stored if shipments else None

    def send_pages(self, span: Span, now: float) -> None:
        """After a step has run: sends the pages that it completed, unless they have left by layer."""
        sequence = span.sequence
        room = self.rooms[sequence.attempt]
        if sequence.attempt in self._layered_rooms or (span.samples and sequence.finish_reason()):
            return
        for block in blocks(self._lend(span), room.link.block_pages):
            self._send(room, RoomFrame(attempt=sequence.attempt, pages=block), now)

    def commit(self, sequence: Sequence, first: Output, now: float) -> None:
        commit = Commit(tokens_digest=tokens_digest(sequence.tokens[:-1]), first=first)
        commit.elapsed_s = now - sequence.times.arrived
        self._send(self.rooms[sequence.attempt], RoomFrame(attempt=sequence.attempt, commit=commit), now)

    def renew_queued(self, now: float) -> None:
        """A long queue is no fault, so it must not let a room run out."""
        for attempt, room in self.rooms.items():
            if room.commit is None and room.deadline - now < OPEN_TIMEOUT_S - RENEW_INTERVAL_S:
                self._send(room, RoomFrame(attempt=attempt, queued=True), now)

    def close(self, attempt: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> None:
        """The one release, safe to call twice. With a cause, the receiver is told, and passes it on to the router."""
        if room := self.rooms.pop(attempt, None):
            self._leases.revoke(self._lease_of.pop(attempt))
            self._layered_rooms.discard(attempt)
            self._pool.release(room.held_pages)
            self._scheduler.end(attempt)
            if cause:
                room.link.send(close_frame(attempt, cause, message))

    def _lend(self, span: Span) -> Pages:
        """The pages that the span completes and the room does not hold yet. From now on it does."""
        attempt = span.sequence.attempt
        room = self.rooms[attempt]
        start = room.wanted_pages.start + len(room.held_pages)
        pages = span.pages[start : room.wanted_pages.stop if span.samples else span.end // self._pool.page_size]
        self._pool.retain(pages)
        room.held_pages += pages
        return Pages(first_page=start, source_pages=pages, lease=self._lease_of[attempt])

    def _send(self, room: Room, frame: RoomFrame, now: float) -> None:
        room.advance(frame, now)
        room.link.send(frame)
