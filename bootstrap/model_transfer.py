"""Weights or an adapter from a peer's KV port: one connection, greeted, encrypted and checked as a hand-off's is."""

from collections.abc import Callable, Generator
from contextlib import closing

from baton.bootstrap.connection import Connection
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.room import TransferError
from baton.proto.bootstrap_pb2 import ModelPiece, ModelRequest, Welcome
from baton.proto.cluster_pb2 import Proof
from baton.proto.node_pb2 import Peer

# In a `Hello`, in place of a transport's name.
MODEL = "model"
PIECE_BYTES = 1 << 20
# Between two pieces, either end may have a large tensor to convert or check.
SILENCE_TIMEOUT_S = 20.0

# Yields the file that is asked for, in pieces of any size. Raises `TransferError` if it cannot.
Export = Callable[[ModelRequest], Generator[bytes, None, None]]


def answer_model_request(connection: Connection, proof: Proof, export: Export) -> None:
    connection.write(Welcome(proof=proof))
    request = connection.read(ModelRequest)
    connection.allow_silence(SILENCE_TIMEOUT_S)
    try:
        with closing(export(request)) as pieces:
            for data in pieces:
                for start in range(0, len(data), PIECE_BYTES):
                    connection.write(ModelPiece(data=data[start : start + PIECE_BYTES]))
    except TransferError as error:
        connection.write(ModelPiece(error=str(error)))
    else:
        connection.write(ModelPiece(is_last=True))


def fetch(greeter: Greeter, peer: Peer, request: ModelRequest) -> Generator[bytes, None, None]:
    """Raises `OSError`, `PairingError` or `TransferError`."""
    with greeter.call(peer, link_id=0, transport=MODEL) as (connection, _):
        connection.write(request)
        connection.allow_silence(SILENCE_TIMEOUT_S)
        while not (piece := connection.read(ModelPiece)).is_last:
            if piece.error:
                raise TransferError(piece.error)
            yield piece.data
