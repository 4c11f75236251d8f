"""The hand-off of one attempt's KV. Both sides keep a room, and move it by the same rules.

    receiver (decode)                      sender (prefill)
    reserves pages
        Join(job, first missing page)  --> queues the job
                                       <-- Pages, as each chunk's layers are computed
                                       <-- Commit(first token)
    verifies, adopts the pages
        Close                          --> ends its lease on the pages

A prefix that the sender has cached moves the same way, with Fetch(keys) in place of Join and nothing computed.

Either side may send Close at any time; a broken link or a missed deadline closes the room too. The sender's frames
travel on several connections, so Pages come in any order, and a Commit may overtake them.
"""

from array import array
from hashlib import sha256
from typing import NamedTuple, Protocol

from baton.proto.bootstrap_pb2 import Close, Commit, Pages, RoomFrame
from baton.proto.node_pb2 import Failure, Job

# A dead peer is noticed by its link within seconds. These only end a wait on a peer that lives but never answers.
# Before the commit, the wait for the next frame must outlast the sender's longest step.
OPEN_TIMEOUT_S = 300.0
COMMITTED_TIMEOUT_S = 60.0


class Link(Protocol):
    """The pooled connections between one receiver and one sender."""

    peer_id: str
    # The most that one frame should carry, in pages of all layers.
    block_pages: int
    # The least that is worth sending before a step's last layer, in pages of one layer.
    early_layer_pages: int

    def send(self, frame: RoomFrame) -> None:
        """Never blocks. On a broken link the frame is lost, and a `LinkDown` says so. For any thread."""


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


class LeaseEnded(TransferError):
    """The sender closed the room while these pages were on their way. They are dropped, and its Close says why."""


def tokens_digest(tokens: "array[int]") -> bytes:
    return sha256(tokens).digest()


def close_frame(attempt: int, cause: Failure.Cause = Failure.CAUSE_UNSPECIFIED, message: str = "") -> RoomFrame:
    return RoomFrame(attempt=attempt, close=Close(cause=cause, message=message))


def layers_of(pages: Pages, layers: int) -> slice:
    """Which of a pool's `layers` the frame holds. Raises `TransferError` if it names others."""
    stop = pages.first_layer + pages.layer_count
    if stop > layers or (pages.first_layer and not pages.layer_count):
        raise TransferError(f"{pages.layer_count} layers from {pages.first_layer} on are not among the {layers} here")
    return slice(pages.first_layer, stop or layers)


def _bits(first: int, count: int) -> int:
    return ((1 << count) - 1) << first


class Room:
    def __init__(self, job: Job, link: Link, wanted_pages: range, now: float, layers: int = 1) -> None:
        self.job = job
        self.link = link
        # Indices within the sequence.
        self.wanted_pages = wanted_pages
        # For each layer, a bit for each page that has yet to come.
        self._missing = [_bits(wanted_pages.start, len(wanted_pages))] * layers
        # References to this side's pool that the room must give back when it closes.
        self.held_pages = array("i")
        self.commit: Commit | None = None
        self.deadline = now + OPEN_TIMEOUT_S

    @property
    def missing_pages(self) -> set[int]:
        """Those that lack any layer."""
        return {page for page in self.wanted_pages if any(bits >> page & 1 for bits in self._missing)}

    @property
    def leading_pages(self) -> int:
        """How many have come whole, before the first that has not."""
        firsts = ((bits & -bits).bit_length() - 1 for bits in self._missing if bits)
        return min(firsts, default=self.wanted_pages.stop) - self.wanted_pages.start

    @property
    def complete(self) -> bool:
        return self.commit is not None and not any(self._missing)

    def advance(self, frame: RoomFrame, now: float) -> None:
        """Applies a frame from the sender, on either side. A repeated frame changes nothing."""
        if frame.HasField("pages"):
            others = ~_bits(frame.pages.first_page, len(frame.pages.source_pages))
            layers = layers_of(frame.pages, len(self._missing))
            self._missing[layers] = [bits & others for bits in self._missing[layers]]
        elif frame.HasField("commit"):
            self.commit = frame.commit
        self.renew(now)

    def renew(self, now: float) -> None:
        self.deadline = now + (OPEN_TIMEOUT_S if self.commit is None else COMMITTED_TIMEOUT_S)
