"""Fetches a prefix from the peer that holds it, when that is faster than computing it. See `bootstrap/room.py`.

Whatever goes wrong, the pages that came are kept and the rest is computed, so no request fails here.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from baton.bootstrap.landings import Landings
from baton.bootstrap.room import COMMITTED_TIMEOUT_S, Link, Room, close_frame
from baton.engine.core.fetch import TIE_S, Fetch
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step_meter import StepMeter
from baton.proto import bootstrap_pb2
from baton.proto.bootstrap_pb2 import RoomFrame
from baton.proto.node_pb2 import Failure, Peer

# A fetch is given up after this many times what computing would have taken, but not before a new link can be up.
PATIENCE = 2.0
LEAST_PATIENCE_S = 1.0
# What each fetch leaves of earlier ones' weight. Each refusal leaves as much of their time, so that one is tried again.
MEMORY = 0.9


class _Loan(NamedTuple):
    fetch: Fetch
    # None on a peer's first fetch, whose time is mostly that of linking up.
    began: float | None


class Borrower:
    name = "peer"

    def __init__(
        self, scheduler: Scheduler, meter: StepMeter, landings: Landings, dial: Callable[[Peer], Link], always: bool
    ) -> None:
        self.rooms: dict[int, Room] = {}
        self.misses: Counter[str] = Counter()
        # As in `RoomFrame`.
        self.weights = ""
        self._scheduler = scheduler
        self._meter = meter
        self._landings = landings
        self._dial = dial
        self._always = always
        self._loans: dict[int, _Loan] = {}
        self._numbers = itertools.count()
        self._warm_peers: set[str] = set()
        self._now = self._spent_s = self._tokens = 0.0

    @property
    def token_s(self) -> float:
        return self._spent_s / self._tokens if self._tokens else 0.0

    def tick(self, now: float) -> None:
        """Call it before each step is planned."""
        self._now = now
        for room_id, room in list(self.rooms.items()):
            if self._loans[room_id].fetch.abandoned:
                self._leave(room_id)
            elif room.deadline < now:
                self._time(self._loans[room_id], max(1, room.leading_pages))
                self.misses["slower"] += 1
                self._leave(room_id)

    def begin(self, fetch: Fetch) -> bool:
        job, page_size = fetch.sequence.job, self._scheduler.pool.page_size
        count = min(len(fetch.keys), job.held_tokens // page_size - fetch.first_page)
        # A holder that is named for a prefill node is of no use to the decode node, and often is that node.
        if count <= 0 or not job.HasField("holder") or (job.HasField("prefill") and not fetch.sequence.for_peer):
            return False
        saved_s = fetch.saved_s(count, page_size, self._meter.model(), self._scheduler.chunk_tokens)
        if not self._always and count * page_size * self.token_s > saved_s + TIE_S:
            self._spent_s *= MEMORY
            self.misses["slower"] += 1
            return False
        # Not the attempt's id: the holder may be its decode node, which has a room of that id.
        room_id = hash((job.attempt, next(self._numbers))) % 2**64
        wanted = range(fetch.first_page, fetch.first_page + count)
        room = self.rooms[room_id] = Room(job, self._dial(job.holder), wanted, self._now)
        room.deadline = self._now + (COMMITTED_TIMEOUT_S if self._always else max(LEAST_PATIENCE_S, PATIENCE * saved_s))
        self._loans[room_id] = _Loan(fetch, self._now if job.holder.id in self._warm_peers else None)
        self._landings.open(room_id, wanted, fetch.pages[:count])
        asked = bootstrap_pb2.Fetch(first_page=wanted.start, keys=fetch.keys[:count])
        room.link.send(RoomFrame(attempt=room_id, fetch=asked, weights=self.weights))
        return True

    def receive(self, frame: RoomFrame, now: float) -> None:
        self._now, room = now, self.rooms[frame.attempt]
        deadline = room.deadline
        room.advance(frame, now)
        room.deadline = deadline
        if room.commit is not None and (page_count := room.leading_pages) >= room.commit.fetched_pages:
            self._warm_peers.add(room.link.peer_id)
            if page_count:
                self._time(self._loans[frame.attempt], page_count)
            else:
                self.misses["gone"] += 1
            self._leave(frame.attempt)

    def close(self, room_id: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> None:
        """The peer or its link has failed. Safe to call twice."""
        if room_id in self.rooms:
            self.misses["failed"] += 1
            self._leave(room_id)

    def forget(self, peer_id: str) -> None:
        self._warm_peers.discard(peer_id)

    def _time(self, loan: _Loan, page_count: int) -> None:
        if loan.began is not None:
            self._spent_s = MEMORY * self._spent_s + self._now - loan.began
            self._tokens = MEMORY * self._tokens + page_count * self._scheduler.pool.page_size

    def _leave(self, room_id: int) -> None:
        room, loan = self.rooms.pop(room_id), self._loans.pop(room_id)
        self._landings.close(room_id)
        self._scheduler.fetches.end(loan.fetch, room.leading_pages)
        room.link.send(close_frame(room_id))
