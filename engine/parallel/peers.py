"""A rank's connections to the others of its node."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from baton.cluster.addresses import listen
from baton.cluster.errors import StartError
from baton.cluster.secret import cluster_secret
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.engine.device import pick_device
from baton.engine.parallel.channel import Channel, Door
from baton.engine.parallel.groups import Groups, open_store, reach_store
from baton.engine.parallel.layout import Layout
from baton.engine.parallel.meeting import Lanes, await_ranks, reach_first_rank
from baton.models.shard import Shard
from baton.proto.ranks_pb2 import RankOrder


class RankPeers:
    """The `Peers` of a real node. Rank 0 has `lanes` to each other rank, and those have theirs to rank 0."""

    def __init__(self, settings: Settings, rank: int, groups: Groups, lanes: list[Lanes]) -> None:
        self.groups = groups
        self.lanes = lanes
        self.all_reduce = groups.all_reduce
        self.stack = groups.stack
        self.broadcast = groups.broadcast
        stage, tp_size = Layout.of(settings).stage_of(rank), settings.tp_size
        self.shard = Shard(rank % tp_size, tp_size, stage, settings.pp_size, settings.ep_size, self)
        self._turns = [threading.Lock() for _ in lanes]

    def order(self, order: RankOrder) -> None:
        for lanes in self.lanes:
            lanes.orders.write(order)

    def all_gather(self, data: bytes) -> list[bytes]:
        """On the lanes of the orders, and so for the thread that gives or obeys those."""
        if not self.shard.leads:
            self.lanes[0].orders.write_bytes(data)
            return [self.lanes[0].orders.read_bytes() for _ in range(self.shard.ranks)]
        gathered = [data, *(lanes.orders.read_bytes() for lanes in self.lanes)]
        for lanes in self.lanes:
            for each in gathered:
                lanes.orders.write_bytes(each)
        return gathered

    def call(self, rank: int, data: bytes) -> bytes:
        channel = self.lanes[rank - 1].calls
        with self._turns[rank - 1]:
            channel.write_bytes(data)
            return channel.read_bytes()

    def answer_calls(self, answer: Callable[[bytes], bytes], device: torch.device) -> None:
        """On a rank other than 0, from now on."""

        def serve(channel: Channel) -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with suppress(ConnectionError):  # the orders end too
                while True:
                    channel.write_bytes(answer(channel.read_bytes()))

        threading.Thread(target=serve, args=(self.lanes[0].calls,), name="baton-calls", daemon=True).start()


def on_own_device(settings: Settings, rank: int) -> Settings:
    """A host's ranks take one GPU each, from that of --device on."""
    first = pick_device(settings.device)
    if first.type == "cpu":
        return settings
    own = Layout.of(settings).ranks_on_host(settings.node_rank)
    if first.index + len(own) > torch.cuda.device_count():
        raise StartError(
            f"this host's {len(own)} ranks need a GPU each from {first} on, but the last visible one is "
            f"cuda:{torch.cuda.device_count() - 1}; lower --tp-size or --pp-size, or raise --nnodes"
        )
    return replace(settings, device=f"cuda:{first.index + own.index(rank)}")


def meet_as_first(settings: Settings, node_id: str, listener: socket.socket) -> RankPeers:
    """Waits for all other ranks. `settings` name this rank's device."""
    layout, host, device = Layout.of(settings), listener.getsockname()[0], pick_device(settings.device)
    store_listener = listen(host, 0)
    port = store_listener.getsockname()[1]
    store = open_store(store_listener, layout.size)
    lanes = await_ranks(_door(settings, node_id), listener, layout.size, port, device.type)
    groups = Groups(store, layout, 0, host, device, settings.deterministic)
    return RankPeers(settings, 0, groups, lanes)


def meet_as_other(settings: Settings, node_id: str, rank: int, meeting: tuple[str, int]) -> RankPeers:
    layout, device = Layout.of(settings), pick_device(settings.device)
    lanes, port = reach_first_rank(_door(settings, node_id), meeting, rank, device.type)
    store = reach_store(lanes.orders.socket.getpeername()[0], port, layout.size)
    own_address = lanes.orders.socket.getsockname()[0]
    groups = Groups(store, layout, rank, own_address, device, settings.deterministic)
    return RankPeers(settings, rank, groups, [lanes])


def _door(settings: Settings, node_id: str) -> Door:
    """The ranks of one host meet on loopback, which a certificate need not name."""
    return Door(f"ranks of {node_id}", cluster_secret(settings), mutual_tls(settings) if settings.nnodes > 1 else None)
