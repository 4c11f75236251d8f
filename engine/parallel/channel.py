"""Connections between the ranks or the hosts of one node. Each begins with TLS if that is on, and then the secret."""

import logging
import queue
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from baton.cluster.errors import StartError
from baton.cluster.secret import WRONG_SECRET, Handshake
from baton.cluster.tls import MutualTls
from baton.proto.cluster_pb2 import Proof
from baton.proto.ranks_pb2 import RankHello, RankWelcome

GREETING_TIMEOUT_S = 30.0
MAX_GREETING_BYTES = 64 << 10
MAX_GREETINGS = 64

_LENGTH = struct.Struct("<Q")

M = TypeVar("M", bound=Message)

log = logging.getLogger(__name__)


class Channel:
    """For one thread at a time. Every failure is an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def write(self, message: Message) -> None:
        self.write_bytes(message.SerializeToString())

    def write_bytes(self, data: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def read(self, kind: type[M], limit_bytes: int | None = None) -> M:
        try:
            return kind.FromString(self.read_bytes(limit_bytes))
        except DecodeError as error:
            raise ConnectionError(f"a frame is no {kind.__name__}") from error

    def read_bytes(self, limit_bytes: int | None = None) -> bytes:
        (length,) = _LENGTH.unpack(receive(self.socket, _LENGTH.size))
        if limit_bytes is not None and length > limit_bytes:
            raise ConnectionError(f"a frame of {length} bytes is over the limit of {limit_bytes}")
        return receive(self.socket, length)


def receive(sock: socket.socket, size_bytes: int) -> bytes:
    buffer = bytearray(size_bytes)
    receive_into(sock, memoryview(buffer))
    return bytes(buffer)


def receive_into(sock: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := sock.recv_into(buffer)):
            raise ConnectionError("the other end closed the connection")
        buffer = buffer[count:]


@dataclass(frozen=True)
class Door:
    """Both ends' way in. A proof is bound to `name`, so that it opens no other door."""

    name: str
    secret: str = field(repr=False)
    tls: MutualTls | None

    def knock(self, address: tuple[str, int], hello: RankHello) -> tuple[Channel, RankWelcome]:
        """Raises StartError if it is turned away, and OSError if nobody answers."""
        channel = Channel(_prompt(socket.create_connection(address, GREETING_TIMEOUT_S)))
        try:
            if self.tls:
                context, name = self.tls.context(server_side=False), self.tls.server_name or address[0]
                channel.socket = context.wrap_socket(channel.socket, server_hostname=name)
            handshake = Handshake(self.secret, self.name)
            hello.proof.CopyFrom(handshake.prove("caller", channel.read(Proof, MAX_GREETING_BYTES)))
            channel.write(hello)
            welcome = channel.read(RankWelcome, MAX_GREETING_BYTES)
            if welcome.refusal or not handshake.accepts("answerer", welcome.proof):
                raise StartError(f"cannot join the node's first host: {welcome.refusal or WRONG_SECRET}")
        except (OSError, StartError):
            channel.socket.close()
            raise
        channel.socket.settimeout(None)
        return channel, welcome

    def admit(
        self, listener: socket.socket, welcome: RankWelcome, refusal: Callable[[RankHello], str]
    ) -> "queue.SimpleQueue[tuple[RankHello, Channel]]":
        """Those who come in until `shut`. Each is greeted on its own thread, so a silent stranger holds nobody up.

        `refusal` hears, one at a time, of each caller that knows the secret. It is empty to let the caller in.
        """
        arrivals: queue.SimpleQueue[tuple[RankHello, Channel]] = queue.SimpleQueue()
        turn, places = threading.Lock(), threading.Semaphore(MAX_GREETINGS)

        def refusal_in_turn(hello: RankHello) -> str:
            with turn:
                return refusal(hello)

        def greet(channel: Channel) -> None:
            try:
                arrivals.put((self._greet(channel, welcome, refusal_in_turn), channel))
            except OSError as error:
                log.warning("a caller may not join the node: %s", error)
                channel.socket.close()
            finally:
                places.release()

        def accept() -> None:
            with listener, suppress(OSError):
                while places.acquire():
                    threading.Thread(target=greet, args=(Channel(listener.accept()[0]),), daemon=True).start()

        threading.Thread(target=accept, name="baton-door", daemon=True).start()
        return arrivals

    def _greet(self, channel: Channel, welcome: RankWelcome, refusal: Callable[[RankHello], str]) -> RankHello:
        _prompt(channel.socket).settimeout(GREETING_TIMEOUT_S)
        if self.tls:
            channel.socket = self.tls.context(server_side=True).wrap_socket(channel.socket, server_side=True)
        handshake = Handshake(self.secret, self.name)
        channel.write(handshake.challenge())
        hello = channel.read(RankHello, MAX_GREETING_BYTES)
        if why := refusal(hello) if handshake.accepts("caller", hello.proof) else WRONG_SECRET:
            channel.write(RankWelcome(refusal=why))
            raise ConnectionError(why)
        proof = handshake.prove("answerer", hello.proof)
        channel.write(RankWelcome(proof=proof, port=welcome.port, node_id=welcome.node_id))
        channel.socket.settimeout(None)
        return hello


def shut(listener: socket.socket) -> None:
    """Ends `Door.admit`. Closing alone would not wake the thread that accepts."""
    with suppress(OSError):  # it is shut already
        listener.shutdown(socket.SHUT_RDWR)


def _prompt(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
