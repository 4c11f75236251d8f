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

from baton.bootstrap.connection import HEARTBEAT_INTERVAL_S, Connection
from baton.bootstrap.gate import Gate
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.landings import Landings
from baton.bootstrap.link import SocketLink
from baton.bootstrap.model_transfer import MODEL, Export, answer_model_request
from baton.bootstrap.probe import PROBE, answer_probe
from baton.bootstrap.room import Delivery, LinkDown, PairingError
from baton.bootstrap.transport import Transport, Unpacker
from baton.proto.bootstrap_pb2 import Hello, SharedPool, Welcome
from baton.proto.cluster_pb2 import Proof
from baton.proto.node_pb2 import Peer

log = logging.getLogger(__name__)

CLOSE_AGAIN_S = 0.01


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"bootstrap{target.__name__}", daemon=True)
    thread.start()
    return thread


class Bootstrap:
    def __init__(
        self,
        greeter: Greeter,
        transports: list[Transport],
        shared_pool: SharedPool | None,
        post: Callable[[Delivery | LinkDown], None],
    ) -> None:
        """`transports` are those that this node allows, best first. `post` is called from any thread."""
        self.landings = Landings()
        self._greeter = greeter
        self._transports = {transport.name: transport for transport in transports}
        self._shared_pool = shared_pool
        self._post = post
        self._dialled: dict[str, SocketLink] = {}
        self._accepted: dict[int, SocketLink] = {}
        self._export: Export | None = None
        self._pool_gate = Gate("the node has released its KV cache")

    def serve(self, listener: socket.socket, export: Export | None = None) -> None:
        """With `export`, peers can also fetch the model."""
        self._export = export
        listener.setblocking(True)
        _start_thread(self._accept, listener)

    def dial(self, peer: Peer) -> SocketLink:
        """Returns at once; frames wait until the link is up. For the step loop's thread."""
        link = self._dialled.get(peer.id)
        if link is None or link.down:
            self._dialled = {peer_id: other for peer_id, other in self._dialled.items() if not other.down}
            link = self._dialled[peer.id] = SocketLink(peer.id, self._post)
            _start_thread(self._call, link, peer, secrets.randbits(64))
        return link

    def suspend(self) -> None:
        """Once this returns, no thread or transport here holds this node's pool or a peer's, until `resume`."""
        self._pool_gate.shut()
        self._close_links()
        while not self._pool_gate.wait_until_empty(CLOSE_AGAIN_S):
            self._close_links()  # a caller may have been on its way in
        self._transports = {}

    def resume(self, transports: list[Transport], shared_pool: SharedPool | None) -> None:
        self._transports = {transport.name: transport for transport in transports}
        self._shared_pool = shared_pool
        self._pool_gate.open()

    def _close_links(self) -> None:
        for link in [*self._dialled.values(), *self._accepted.copy().values()]:
            link.close(self._pool_gate.refusal)

    def _call(self, link: SocketLink, peer: Peer, link_id: int) -> None:
        with link.guarding(), self._greeter.call(peer, link_id) as (connection, welcome):
            # Setting the lanes up can take a while, and this connection must not fall silent meanwhile.
            _start_thread(self._open_lanes, link, peer, link_id, welcome)
            link.write_frames(connection)

    def _open_lanes(self, link: SocketLink, peer: Peer, link_id: int, welcome: Welcome) -> None:
        with link.guarding(), self._pool_gate.inside():
            for lane in self._start_lanes(link, peer, link_id, welcome):
                lane.join()

    def _start_lanes(self, link: SocketLink, peer: Peer, link_id: int, welcome: Welcome) -> list[threading.Thread]:
        transport, unpackers = self._choose_transport(welcome)
        log.info("pages from %s come over %s", peer.id, transport.name)
        return [_start_thread(self._receive, link, peer, link_id, transport.name, unpacker) for unpacker in unpackers]

    def _choose_transport(self, welcome: Welcome) -> tuple[Transport, list[Unpacker]]:
        obstacles, may_pass = [], False
        for name, transport in self._transports.items():
            try:
                if name not in welcome.transports:
                    raise PairingError(f"the peer allows only {', '.join(welcome.transports)}")
                return transport, [transport.unpacker(welcome) for _ in range(transport.lanes)]
            except (PairingError, OSError) as error:
                obstacles.append(f"transport {name} is not possible: {error}")
                log.info("%s", obstacles[-1])
                may_pass = may_pass or isinstance(error, OSError)
        raise (ConnectionError if may_pass else PairingError)("; ".join(obstacles))

    def _receive(self, link: SocketLink, peer: Peer, link_id: int, transport: str, unpacker: Unpacker) -> None:
        with link.guarding(), closing(unpacker), self._greeter.call(peer, link_id, transport) as (connection, _):
            connection.move_whole_blocks()
            unpacker.open(connection)
            link.read_pages(connection, unpacker, self.landings)

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                _start_thread(self._answer, listener.accept()[0])
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                log.warning("cannot accept a connection: %s", error)
                time.sleep(HEARTBEAT_INTERVAL_S)

    def _answer(self, sock: socket.socket) -> None:
        try:
            with sock, closing(Connection(sock)) as connection:
                hello, proof = self._greeter.answer(connection)
                if hello.transport == PROBE:
                    return answer_probe(connection, proof)
                if hello.transport == MODEL and self._export:
                    return answer_model_request(connection, proof, self._export)
                with self._pool_gate.inside():
                    (self._send_pages if hello.transport else self._take_requests)(connection, hello, proof)
        except OSError as error:
            log.info("dropped a caller: %s", error)

    def _take_requests(self, connection: Connection, hello: Hello, proof: Proof) -> None:
        link = self._accepted[hello.link_id] = SocketLink(hello.node_id, self._post)
        # Until a lane names its transport, cut blocks so that any could carry them.
        link.block_pages = min(transport.block_pages for transport in self._transports.values())
        link.early_layer_pages = min(transport.early_layer_pages for transport in self._transports.values())
        with link.guarding():
            connection.write(Welcome(transports=list(self._transports), pool=self._shared_pool, proof=proof))
            link.read_requests(connection, hello.fingerprint.weights)
        del self._accepted[hello.link_id]

    def _send_pages(self, connection: Connection, hello: Hello, proof: Proof) -> None:
        link, transport = self._accepted.get(hello.link_id), self._transports.get(hello.transport)
        if link is None or transport is None:
            raise ConnectionError("its link or transport is unknown")
        with link.guarding(), closing(transport.packer()) as packer:
            link.block_pages, link.early_layer_pages = transport.block_pages, transport.early_layer_pages
            connection.write(Welcome(proof=proof))
            connection.move_whole_blocks()
            packer.open(connection)
            link.write_frames(connection, packer)
