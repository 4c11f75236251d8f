"""How a connection between two engines begins: TLS if it is on, the cluster's secret, then the fingerprint."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

from baton.bootstrap.connection import MAX_GREETING_BYTES, SILENCE_TIMEOUT_S, Connection
from baton.bootstrap.room import PairingError
from baton.cluster.addresses import split_address
from baton.cluster.fingerprint import describe_mismatch, with_weights
from baton.cluster.secret import WRONG_SECRET, Handshake
from baton.cluster.tls import MutualTls
from baton.proto.bootstrap_pb2 import Hello, Welcome
from baton.proto.cluster_pb2 import Fingerprint, Proof
from baton.proto.node_pb2 import Peer


class Greeter:
    def __init__(self, node_id: str, fingerprint: Fingerprint, secret: str, tls: MutualTls | None) -> None:
        self._node_id = node_id
        self._fingerprint = fingerprint
        self._secret = secret
        self._server_name = tls.server_name if tls else None
        self._client_context = tls.context(server_side=False) if tls else None
        self._server_context = tls.context(server_side=True) if tls else None

    @contextmanager
    def call(self, peer: Peer, link_id: int, transport: str = "") -> Iterator[tuple[Connection, Welcome]]:
        host, port = split_address(peer.bootstrap_address)
        with closing(Connection(socket.create_connection((host, port), SILENCE_TIMEOUT_S))) as connection:
            if self._client_context:
                connection.secure(self._client_context, self._server_name or host)
            handshake = Handshake(self._secret, peer.id)
            hello = Hello(
                node_id=self._node_id,
                peer_id=peer.id,
                fingerprint=self._fingerprint,
                link_id=link_id,
                transport=transport,
                proof=handshake.prove("caller", connection.read(Proof, MAX_GREETING_BYTES)),
            )
            connection.write(hello)
            welcome = connection.read(Welcome, MAX_GREETING_BYTES)
            if welcome.refusal or not handshake.accepts("answerer", welcome.proof):
                raise PairingError(welcome.refusal or WRONG_SECRET)
            yield connection, welcome

    def answer(self, connection: Connection) -> tuple[Hello, Proof]:
        """The caller's greeting, and the proof to put in its `Welcome`. Raises `OSError` if it is turned away."""
        if self._server_context:
            connection.secure(self._server_context)
        handshake = Handshake(self._secret, self._node_id)
        connection.write(handshake.challenge())
        hello = connection.read(Hello, MAX_GREETING_BYTES)
        if hello.peer_id != self._node_id:
            raise ConnectionError(f"it is meant for {hello.peer_id[:100]!r}")
        proven = handshake.accepts("caller", hello.proof)
        theirs = with_weights(hello.fingerprint, self._fingerprint.weights)  # those are compared for each room
        if refusal := describe_mismatch(theirs, self._fingerprint) if proven else WRONG_SECRET:
            connection.write(Welcome(refusal=refusal))
            raise ConnectionError(refusal)
        return hello, handshake.prove("answerer", hello.proof)
