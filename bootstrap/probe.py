"""How fast bytes come from a peer's KV port: one connection, greeted and encrypted as a hand-off's is."""

import time

from baton.bootstrap.connection import Connection
from baton.bootstrap.greeter import Greeter
from baton.proto.bootstrap_pb2 import Pages, Welcome
from baton.proto.cluster_pb2 import Proof
from baton.proto.node_pb2 import Peer

# In a `Hello`, in place of a transport's name.
PROBE = "probe"
PROBE_S = 0.3
BLOCK_BYTES = 1 << 20


def answer_probe(connection: Connection, proof: Proof) -> None:
    connection.write(Welcome(proof=proof))
    connection.move_whole_blocks()
    block, end = memoryview(bytes(BLOCK_BYTES)), time.monotonic() + PROBE_S
    while time.monotonic() < end:
        connection.write(Pages(payload_bytes=BLOCK_BYTES), block)
    connection.write(Pages())


def measure(greeter: Greeter, peer: Peer) -> tuple[int, float]:
    """How many bytes came, and in how many seconds. Raises `OSError` or `PairingError`."""
    block, received = memoryview(bytearray(BLOCK_BYTES)), 0
    with greeter.call(peer, link_id=0, transport=PROBE) as (connection, _):
        connection.move_whole_blocks()
        start = time.monotonic()
        while connection.read(Pages).payload_bytes:
            connection.read_into(block)
            received += BLOCK_BYTES
        return received, time.monotonic() - start
