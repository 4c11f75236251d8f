"""The receiving half of the hand-off: ask a peer to fill reserved pages, and adopt them. See `bootstrap/room.py`."""

from collections.abc import Callable

from baton.bootstrap.landings import Landings
from baton.bootstrap.room import Link, Room, close_frame, tokens_digest
from baton.engine.core.outbox import Outbox
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.proto.bootstrap_pb2 import Commit, Join, RoomFrame
from baton.proto.node_pb2 import Failure, Peer


class Receiver:
    def __init__(
        self, scheduler: Scheduler, outbox: Outbox, landings: Landings, dial: Callable[[Peer], Link], layers: int = 0
    ) -> None:
        self.rooms: dict[int, Room] = {}
        # As in `RoomFrame`.
        self.weights = ""
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._outbox = outbox
        self._landings = landings
        self._dial = dial
        self._layers = layers

    def join(self, sequence: Sequence, now: float) -> None:
        """Opens the room of a sequence that has just been reserved, for the pages that the cache lacked."""
        job = sequence.job
        wanted = range(sequence.computed // self._pool.page_size, self._pool.pages_for(len(sequence.tokens)))
        room = self.rooms[job.attempt] = Room(job, self._dial(job.prefill), wanted, now, self._layers or 1)
        room.held_pages = sequence.pages[wanted.start : wanted.stop]
        self._pool.retain(room.held_pages)
        self._landings.open(job.attempt, wanted, room.held_pages)
        join = Join(job=job, first_page=wanted.start, by_layer=self._layers > 0)
        room.link.send(RoomFrame(attempt=job.attempt, join=join, weights=self.weights))

    def receive(self, frame: RoomFrame, now: float) -> None:
        room = self.rooms[frame.attempt]
        room.advance(frame, now)
        if room.commit is not None and (room.complete or room.commit.first.finish):
            self._finish(self._scheduler.sequences[frame.attempt], room.commit, now)

    def close(self, attempt: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> None:
        """Gives the attempt up. Safe to call twice. With a cause, the router is told."""
        if attempt in self.rooms:
            job = self._leave(attempt).job
            self._scheduler.end(attempt)
            if cause:
                self._outbox.fail(job, cause, message)

    def _finish(self, sequence: Sequence, commit: Commit, now: float) -> None:
        first = commit.first
        if commit.tokens_digest != tokens_digest(sequence.tokens) or first.position != len(sequence.tokens):
            self.close(sequence.attempt, Failure.CAUSE_HANDOFF, "the commit is for other tokens")
            return
        self._leave(sequence.attempt)
        self._outbox.relay(sequence.job, first)
        times = sequence.times
        times.first_token, times.transfer_s = now, max(0.0, now - times.started - commit.elapsed_s)
        if first.finish:
            sequence.finished = True
            self._scheduler.end(sequence.attempt)
        else:
            sequence.cached_tokens = first.cached_tokens
            self._scheduler.adopt(sequence, first.token)

    def _leave(self, attempt: int) -> Room:
        room = self.rooms.pop(attempt)
        self._landings.close(attempt)
        self._pool.release(room.held_pages)
        room.link.send(close_frame(attempt))
        return room
