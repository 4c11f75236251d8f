"""A link's connections, each pumped by one thread. When one breaks, the whole link is down."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.bootstrap.connection import HEARTBEAT_INTERVAL_S, Connection
from baton.bootstrap.landings import Landings
from baton.bootstrap.room import Delivery, LeaseEnded, LinkDown, PairingError, TransferError, close_frame
from baton.bootstrap.transport import Packer, Unpacker
from baton.proto.bootstrap_pb2 import RoomFrame
from baton.proto.node_pb2 import Failure

log = logging.getLogger(__name__)


class SocketLink:
    def __init__(self, peer_id: str, post: Callable[[Delivery | LinkDown], None]) -> None:
        self.peer_id = peer_id
        self.block_pages = 1
        self.early_layer_pages = 1
        self.down = False
        self._post = post
        # Frames hold page numbers and never pages, so this is bounded by the open rooms.
        self._outgoing: queue.SimpleQueue[RoomFrame] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def send(self, frame: RoomFrame) -> None:
        if not self.down:
            self._outgoing.put(frame)

    def close(self, why: str) -> None:
        self._fail(Failure.CAUSE_HANDOFF, f"the link to {self.peer_id} was closed: {why}")

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """An error inside takes the link down, and goes no further: a peer's failure never ends a process."""
        try:
            yield
        except PairingError as error:
            self._fail(Failure.CAUSE_REFUSED, f"cannot pair with {self.peer_id}: {error}")
        except OSError as error:
            self._fail(Failure.CAUSE_HANDOFF, f"the link to {self.peer_id} broke: {error}")
        except Exception as error:
            log.exception("unexpected error on the link to %s", self.peer_id)
            self._fail(Failure.CAUSE_HANDOFF, f"the link to {self.peer_id} failed: {error}")

    def write_frames(self, connection: Connection, packer: Packer | None = None) -> None:
        """Until the link is down. Connections share one queue, so whichever is free takes the next block."""
        while not self.down:
            try:
                frame = self._outgoing.get(timeout=HEARTBEAT_INTERVAL_S)
            except queue.Empty:
                frame = RoomFrame()
            if self.down:
                self._outgoing.put(RoomFrame())  # wakes the next writer
                return
            try:
                payload = packer.pack(frame.pages) if packer and frame.HasField("pages") else None
            except LeaseEnded:
                continue
            except TransferError as error:
                frame, payload = close_frame(frame.attempt, Failure.CAUSE_HANDOFF, str(error)), None
            connection.write(frame, payload)

    def read_requests(self, connection: Connection, weights: str = "") -> None:
        """The sender's side: rooms being joined and left. `weights` are those of a receiver that names none."""
        while not self.down:
            frame = connection.read(RoomFrame)
            if frame.WhichOneof("body") in ("join", "fetch", "close"):
                frame.weights = frame.weights or weights
                self._deliver(frame)

    def read_pages(self, connection: Connection, unpacker: Unpacker, landings: Landings) -> None:
        """The receiver's side. Pages land here, off the step loop, which only hears that they have."""
        while not self.down:
            frame = connection.read(RoomFrame)
            if frame.HasField("pages"):
                pages = frame.pages
                unpacker.read(pages, connection.read_into)
                try:
                    with landings.writing(frame.attempt, pages.first_page, len(pages.source_pages)) as pool_pages:
                        if pool_pages is None:
                            continue
                        unpacker.land(pages, pool_pages)
                except LeaseEnded:
                    continue
                except TransferError as error:
                    frame = close_frame(frame.attempt, Failure.CAUSE_HANDOFF, str(error))
            if frame.WhichOneof("body") in ("pages", "commit", "close", "queued"):
                self._deliver(frame)

    def _deliver(self, frame: RoomFrame) -> None:
        # Nothing may follow the LinkDown, or a room could open that nobody would close.
        with self._lock:
            if not self.down:
                self._post(Delivery(self, frame))

    def _fail(self, cause: Failure.Cause, message: str) -> None:
        with self._lock:
            if self.down:
                return
            self.down = True
            self._post(LinkDown(self, cause, message))
        self._outgoing.put(RoomFrame())  # wakes a writer, whose hanging up tells the peer
        log.log(logging.ERROR if cause == Failure.CAUSE_REFUSED else logging.INFO, "%s", message)
