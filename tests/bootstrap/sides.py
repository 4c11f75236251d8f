"""One end of a hand-off, with a real pool and bootstrap service and no engine."""

import queue
import socket
from array import array

import torch

from baton.bootstrap.choice import choose_transports, shares_pool
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.service import Bootstrap
from baton.bootstrap.shared_memory import NodeMemory
from baton.cluster.settings import Settings
from baton.proto.bootstrap_pb2 import Join, Pages, RoomFrame
from baton.proto.cluster_pb2 import Fingerprint
from baton.proto.node_pb2 import Peer
from tests.engine.pieces import Ranks

ATTEMPT = 7


class Side:
    def __init__(
        self,
        name,
        transport="auto",
        pages=8,
        dtype="bfloat16",
        secret="ours",
        pool_dtype=torch.bfloat16,
        weights="",
        export=None,
        tls=None,
        layers=3,
        page_shape=(2, 2, 16, 32),
        ranks=None,
    ):
        """With `ranks`, sizes for tensor and pipeline parallelism, `pool` is only what the ranks start from."""
        tp_size, pp_size = ranks or (1, 1)
        settings = Settings(transport=transport, tp_size=tp_size, pp_size=pp_size)
        memory = self.memory = NodeMemory(shared=shares_pool(settings))
        self.leases = memory.leases
        self.pool = memory.allocate_pool((layers, pages, *page_shape), pool_dtype, torch.device("cpu"))
        self.pool.copy_(torch.randn(self.pool.shape))
        self._events = queue.SimpleQueue()
        self.make_transports = choose_transports(settings)
        self.ranks = Ranks(self.pool, tp_size, pp_size) if tp_size * pp_size > 1 else None
        self.transports = self.make_transports(self.ranks.spread if self.ranks else self.pool, self.leases)
        self.bootstrap = Bootstrap(
            Greeter(name, Fingerprint(dtype=dtype, weights=weights), secret, tls),
            self.transports,
            memory.describe(self.pool),
            self._events.put,
        )
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.bootstrap.serve(self.listener, export)
        self.peer = Peer(id=name, bootstrap_address=f"127.0.0.1:{self.listener.getsockname()[1]}")

    def next_event(self):
        return self._events.get(timeout=30)

    def join(self, peer):
        self.bootstrap.landings.open(ATTEMPT, range(1, 4), array("i", [5, 0, 2]))
        self.bootstrap.dial(peer).send(RoomFrame(attempt=ATTEMPT, join=Join(first_page=1)))


def joined(transport, **pool):
    sender = Side("sender", "nixl" if transport == "nixl" else "auto", pages=12, **pool)
    receiver = Side("receiver", transport, **pool)
    receiver.join(sender.peer)
    return sender, receiver, sender.next_event().link


def pages_frame(lease, first_page=1, attempt=ATTEMPT, **layers):
    pages = Pages(first_page=first_page, source_pages=[11, 3, 4], lease=lease, **layers)
    return RoomFrame(attempt=attempt, pages=pages)
