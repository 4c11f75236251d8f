"""A router's child that turns files into tensors. It is a process, since a thread in a decoder cannot be stopped."""

import hashlib
import signal
import socket
import sys

import msgspec
import safetensors.numpy

from baton.cluster.process import follow_parent
from baton.router.media.processor import BadFile, FileLimits, Processor
from baton.router.media.registry import PROCESSORS

# Before each message, either way.
LENGTH_BYTES = 8


class Setup(msgspec.Struct):
    model_type: str
    # The processor's fields.
    processor: msgspec.Raw
    limits: FileLimits


class File(msgspec.Struct):
    data: bytes
    low_detail: bool = False


class Encoded(msgspec.Struct):
    """One file, as `Media` and `Processed` describe it."""

    tensors: bytes = b""
    digest: bytes = b""
    grid: tuple[int, ...] = ()
    expansion: str = ""
    # In their place: what `BadFile` said.
    fault: str = ""


def frame(message: File | Encoded) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


def encode(processor: Processor, file: File, limits: FileLimits) -> Encoded:
    try:
        processed = processor.process(file.data, limits, file.low_detail)
    except BadFile as error:
        return Encoded(fault=str(error))
    tensors = safetensors.numpy.save(processed.tensors)
    return Encoded(tensors, hashlib.sha256(tensors).digest(), processed.grid, processed.expansion)


def main(connection: socket.socket, setup: Setup) -> None:
    processor = msgspec.json.decode(setup.processor, type=PROCESSORS[setup.model_type])
    files = connection.makefile("rb")
    while length := int.from_bytes(files.read(LENGTH_BYTES)):
        file = msgspec.msgpack.decode(files.read(length), type=File)
        connection.sendall(frame(encode(processor, file, setup.limits)))


if __name__ == "__main__":
    follow_parent()
    for number in (signal.SIGTERM, signal.SIGINT):  # a router that drains still needs it
        signal.signal(number, signal.SIG_IGN)
    main(socket.socket(fileno=int(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=Setup))
