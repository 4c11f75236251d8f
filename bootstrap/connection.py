"""Framed, checksummed messages on one socket, with a deadline on every wait."""

import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from xxhash import xxh3_64_intdigest

HEARTBEAT_INTERVAL_S = 1.0
SILENCE_TIMEOUT_S = 3.5
# Room for a job with all its media.
MAX_MESSAGE_BYTES = 144 << 20
MAX_GREETING_BYTES = 64 << 10

_KERNEL_TIMEOUT_S = 0.25
_HEADER = struct.Struct("!IQ")

M = TypeVar("M", bound=Message)


def _unless_silent(move: Callable[..., int], *arguments: object) -> int:
    for _ in range(round(SILENCE_TIMEOUT_S / _KERNEL_TIMEOUT_S)):
        with suppress(BlockingIOError):  # how the kernel's timeout shows
            return move(*arguments)
    raise TimeoutError("timed out")


class Connection:
    """Every failure is an `OSError`. Each end belongs to one thread, since one TLS socket cannot serve two."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(SILENCE_TIMEOUT_S)
        self._socket = sock
        self._read_flags = 0

    def secure(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Starts TLS: as the client if there is a name to check, else as the server."""
        self._socket = context.wrap_socket(self._socket, server_side=server_name is None, server_hostname=server_name)

    def allow_silence(self, timeout_s: float) -> None:
        self._socket.settimeout(timeout_s)

    def move_whole_blocks(self) -> None:
        """From now on a payload takes one system call, and so gives up and regains the interpreter's lock only once.

        Python's own timeout makes a socket return with each few kilobytes, so the kernel's takes its place.
        """
        if not isinstance(self._socket, ssl.SSLSocket):  # which returns with each record anyway
            self._socket.settimeout(None)
            self._read_flags = socket.MSG_WAITALL
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_KERNEL_TIMEOUT_S * 1e6)))

    def write(self, message: Message, payload: memoryview | None = None) -> None:
        body = message.SerializeToString()
        self._write_all(memoryview(_HEADER.pack(len(body), xxh3_64_intdigest(body)) + body))
        if payload:
            self._write_all(payload)

    def read(self, kind: type[M], limit_bytes: int = MAX_MESSAGE_BYTES) -> M:
        length, checksum = _HEADER.unpack(self._read_bytes(_HEADER.size))
        if length > limit_bytes:
            raise ConnectionError(f"a frame of {length} bytes is over the limit of {limit_bytes}")
        body = self._read_bytes(length)
        if xxh3_64_intdigest(body) != checksum:
            raise ConnectionError("a frame arrived with a wrong checksum")
        try:
            return kind.FromString(body)
        except DecodeError as error:
            raise ConnectionError(f"a frame is no {kind.__name__}") from error

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            count = _unless_silent(self._socket.recv_into, buffer, len(buffer), self._read_flags)
            if not count:
                raise ConnectionError("the peer closed the connection")
            buffer = buffer[count:]

    def close(self) -> None:
        self._socket.close()

    def _read_bytes(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def _write_all(self, data: memoryview) -> None:
        # Not sendall, whose timeout covers the whole payload and would take a slow link for a dead one.
        while data:
            data = data[_unless_silent(self._socket.send, data) :]
