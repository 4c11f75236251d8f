"""Lends cached pages to a peer that would otherwise compute them. See `bootstrap/room.py`."""

from array import array

from baton.bootstrap.leases import Leases
from baton.bootstrap.room import COMMITTED_TIMEOUT_S, Link, Room, close_frame
from baton.engine.core.page_pool import PagePool
from baton.prefill.shipment import blocks
from baton.proto.bootstrap_pb2 import Commit, Fetch, Pages, RoomFrame
from baton.proto.node_pb2 import Failure, Job

MOST_LOANS = 1024


class Lender:
    def __init__(self, pool: PagePool, leases: Leases) -> None:
        self.rooms: dict[int, Room] = {}
        self._pool = pool
        self._leases = leases
        self._lease_of: dict[int, int] = {}
        self._unsent: dict[int, None] = {}

    def admit(self, link: Link, room_id: int, fetch: Fetch, now: float) -> None:
        if room_id in self.rooms:
            return
        pages = self._pool.cache.match(fetch.keys) if len(self.rooms) < MOST_LOANS else []
        if not pages:
            link.send(RoomFrame(attempt=room_id, commit=Commit()))
            return
        room = self.rooms[room_id] = Room(Job(), link, range(fetch.first_page, fetch.first_page + len(pages)), now)
        room.held_pages, room.deadline = array("i", pages), now + COMMITTED_TIMEOUT_S
        self._lease_of[room_id] = self._leases.grant()
        # A page is cached as soon as it is planned, so one that is in use may still wait for the step in flight.
        is_written = all(page in self._pool.cache.idle for page in pages)
        self._pool.retain(pages)
        if is_written:
            self._send(room_id)
        else:
            self._unsent[room_id] = None

    def send_waiting(self) -> None:
        """Call it once the step that was in flight at the last `admit` has run."""
        while self._unsent:
            self._send(self._unsent.popitem()[0])

    def close(self, room_id: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> None:
        """Safe to call twice. With a cause, the peer is told."""
        if room := self.rooms.pop(room_id, None):
            self._leases.revoke(self._lease_of.pop(room_id))
            self._unsent.pop(room_id, None)
            self._pool.release(room.held_pages)
            if cause:
                room.link.send(close_frame(room_id, cause, message))

    def _send(self, room_id: int) -> None:
        room = self.rooms[room_id]
        pages = Pages(first_page=room.wanted_pages.start, source_pages=room.held_pages, lease=self._lease_of[room_id])
        for block in blocks(pages, room.link.block_pages):
            room.link.send(RoomFrame(attempt=room_id, pages=block))
        room.link.send(RoomFrame(attempt=room_id, commit=Commit(fetched_pages=len(room.held_pages))))
