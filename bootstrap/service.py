"""The bootstrap service: where nodes meet, compare fingerprints and agree on a transport.

A receiver keeps one link to each sender that it uses. It dials a first connection, on which it joins and leaves
rooms, and then one for each lane of the transport, on which pages and commits come back.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from baton.bootstrap.connection import HEARTBEAT_INTERVAL_S, MAX_GREETING_BYTES, Connection
from baton.bootstrap.landings import Landings
from baton.bootstrap.link import PairingError, SocketLink
from baton.bootstrap.room import Delivery, LinkDown
from baton.bootstrap.transport import Transport, Unpacker
from baton.cluster.addresses import split_address
from baton.cluster.fingerprint import describe_mismatch
from baton.proto.bootstrap_pb2 import Hello, SharedPool, Welcome
from baton.proto.cluster_pb2 import Fingerprint
from baton.proto.node_pb2 import Peer

log = logging.getLogger(__name__)


def _start_thread(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, name=f"bootstrap{target.__name__}", daemon=True).start()


class Bootstrap:
    def __init__(
        self,
        node_id: str,
        fingerprint: Fingerprint,
        transports: list[Transport],
        shared_pool: SharedPool | None,
        post: Callable[[Delivery | LinkDown], None],
    ) -> None:
        """`transports` are those that this node allows, best first. `post` is called from any thread."""
        self.landings = Landings()
        self._node_id = node_id
        self._fingerprint = fingerprint
        self._transports = {transport.name: transport for transport in transports}
        self._shared_pool = shared_pool
        self._post = post
        self._dialled: dict[str, SocketLink] = {}
        self._accepted: dict[int, SocketLink] = {}

    def serve(self, listener: socket.socket) -> None:
        listener.setblocking(True)
        _start_thread(self._accept, listener)

    def dial(self, peer: Peer) -> SocketLink:
        """Returns at once; frames wait until the link is up. For the step loop's thread."""
        link = self._dialled.get(peer.id)
        if link is None or link.down:
            self._dialled = {peer_id: other for peer_id, other in self._dialled.items() if not other.down}
            link = self._dialled[peer.id] = SocketLink(peer.id, self._post)
            _start_thread(self._call, link, peer.bootstrap_address)
        return link

    def _call(self, link: SocketLink, address: str) -> None:
        link_id = secrets.randbits(64)
        hello = Hello(node_id=self._node_id, peer_id=link.peer_id, fingerprint=self._fingerprint, link_id=link_id)
        with link.guarding(), closing(Connection.dial(split_address(address))) as connection:
            welcome = _greet(connection, hello)
            # Setting the lanes up can take a while, and this connection must not fall silent meanwhile.
            _start_thread(self._open_lanes, link, address, hello, welcome)
            link.write_frames(connection)

    def _open_lanes(self, link: SocketLink, address: str, hello: Hello, welcome: Welcome) -> None:
        with link.guarding():
            transport, unpackers = self._choose_transport(welcome)
            log.info("pages from %s come over %s", link.peer_id, transport.name)
            hello.transport = transport.name
            for unpacker in unpackers:
                _start_thread(self._receive, link, address, hello, unpacker)

    def _choose_transport(self, welcome: Welcome) -> tuple[Transport, list[Unpacker]]:
        obstacles = []
        for name, transport in self._transports.items():
            try:
                if name not in welcome.transports:
                    raise OSError(f"the peer allows only {', '.join(welcome.transports)}")
                return transport, [transport.unpacker(welcome) for _ in range(transport.lanes)]
            except OSError as error:
                obstacles.append(f"transport {name} is not possible: {error}")
                log.info("%s", obstacles[-1])
        raise PairingError("; ".join(obstacles))

    def _receive(self, link: SocketLink, address: str, hello: Hello, unpacker: Unpacker) -> None:
        with link.guarding(), closing(unpacker), closing(Connection.dial(split_address(address))) as connection:
            _greet(connection, hello)
            link.read_pages(connection, unpacker, self.landings)

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                _start_thread(self._answer, listener.accept()[0])
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                log.warning("cannot accept a connection: %s", error)
                time.sleep(HEARTBEAT_INTERVAL_S)

    def _answer(self, sock: socket.socket) -> None:
        with sock:
            try:
                connection = Connection(sock)
                hello = connection.read(Hello, MAX_GREETING_BYTES)
                if hello.peer_id != self._node_id:
                    raise ConnectionError(f"it is meant for {hello.peer_id!r}")
                if mismatch := describe_mismatch(hello.fingerprint, self._fingerprint):
                    connection.write(Welcome(refusal=mismatch))
                elif hello.transport:
                    self._send_pages(connection, hello)
                else:
                    self._take_requests(connection, hello)
            except OSError as error:
                log.info("dropped a caller: %s", error)

    def _take_requests(self, connection: Connection, hello: Hello) -> None:
        link = self._accepted[hello.link_id] = SocketLink(hello.node_id, self._post)
        # Until a lane names its transport, cut blocks so that any could carry them.
        link.block_pages = min(transport.block_pages for transport in self._transports.values())
        with link.guarding():
            connection.write(Welcome(transports=list(self._transports), pool=self._shared_pool))
            link.read_requests(connection)
        del self._accepted[hello.link_id]

    def _send_pages(self, connection: Connection, hello: Hello) -> None:
        link, transport = self._accepted.get(hello.link_id), self._transports.get(hello.transport)
        if link is None or transport is None:
            raise ConnectionError("its link or transport is unknown")
        with link.guarding():
            link.block_pages = transport.block_pages
            packer = transport.packer()
            connection.write(Welcome())
            link.write_frames(connection, packer)


def _greet(connection: Connection, hello: Hello) -> Welcome:
    connection.write(hello)
    welcome = connection.read(Welcome, MAX_GREETING_BYTES)
    if welcome.refusal:
        raise PairingError(welcome.refusal)
    return welcome
