"""The hand-off of one attempt's KV. Both sides keep a room, and move it by the same rules.

    receiver (decode)                      sender (prefill)
    reserves pages
        Join(job, first missing page)  --> queues the job
                                       <-- Pages, as each chunk is computed
                                       <-- Commit(first token)
    verifies, adopts the pages
        Close                          --> ends its lease on the pages

Either side may send Close at any time; a broken link or a missed deadline closes the room too. The sender's frames
travel on several connections, so a Commit may overtake Pages.
"""

from array import array
from hashlib import sha256
from typing import NamedTuple, Protocol

from baton.proto.bootstrap_pb2 import Close, Commit, RoomFrame
from baton.proto.node_pb2 import Failure, Job

# A dead peer is noticed by its link within seconds. These only end a wait on a peer that lives but never answers.
# Before the commit, the wait for the next frame must outlast the sender's longest step.
OPEN_TIMEOUT_S = 300.0
COMMITTED_TIMEOUT_S = 60.0


class Link(Protocol):
    """The pooled connections between one receiver and one sender."""

    peer_id: str
    # The most pages that one frame should carry.
    block_pages: int

    def send(self, frame: RoomFrame) -> None:
        """Never blocks. On a broken link the frame is lost, and a `LinkDown` says so."""


class Delivery(NamedTuple):
    """A frame has arrived. If it is `Pages`, they are in the pool already."""

    link: Link
    frame: RoomFrame


class LinkDown(NamedTuple):
    link: Link
    cause: Failure.Cause
    message: str


class PairingError(Exception):
    """Two nodes are set up so that they can never exchange pages."""


class TransferError(Exception):
    """What a peer sent cannot be trusted. This fails one attempt."""


def tokens_digest(tokens: "array[int]") -> bytes:
    return sha256(tokens).digest()


def close_frame(attempt: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> RoomFrame:
    return RoomFrame(attempt=attempt, close=Close(cause=cause, message=message))


class Room:
    def __init__(self, job: Job, link: Link, wanted_pages: range, now: float) -> None:
        self.job = job
        self.link = link
        # Indices within the sequence.
        self.wanted_pages = wanted_pages
        self.missing_pages = set(wanted_pages)
        # References to this side's pool that the room must give back when it closes.
        self.held_pages = array("i")
        self.commit: Commit | None = None
        self.deadline = now + OPEN_TIMEOUT_S

    @property
    def complete(self) -> bool:
        return self.commit is not None and not self.missing_pages

    def advance(self, frame: RoomFrame, now: float) -> None:
        """Applies a frame from the sender, on either side. A repeated frame changes nothing."""
        if frame.HasField("pages"):
            first_page = frame.pages.first_page
            self.missing_pages.difference_update(range(first_page, first_page + len(frame.pages.source_pages)))
        elif frame.HasField("commit"):
            self.commit = frame.commit
        self.deadline = now + (OPEN_TIMEOUT_S if self.commit is None else COMMITTED_TIMEOUT_S)
