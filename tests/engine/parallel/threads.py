"""Real ranks on threads of this process, with queues in place of torch.distributed."""

import contextlib
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

from baton.cluster.settings import Settings
from baton.engine.parallel.channel import Channel
from baton.engine.parallel.layout import Layout
from baton.engine.parallel.leader import load_leader
from baton.engine.parallel.meeting import Lanes
from baton.engine.parallel.other_rank import follow
from baton.engine.parallel.peers import RankPeers
from tests.models.drive import SMALL, poisoned_pool

PATIENCE_S = 60


class QueueGroups:
    """`before_handing_on` and `after_taking_over` are for tests to replace."""

    def __init__(self, layout, rank, queues):
        self.rank, self.queues, self.tp_size = rank, queues, layout.tp_size
        self.stage = layout.ranks_of_stage(layout.stage_of(rank))
        self.before_handing_on = self.after_taking_over = lambda: None

    def stack(self, x):
        for rank in self.stage:
            self.queues[self.rank, rank].put(x.clone())
        stacked = x.new_empty(len(self.stage), *x.shape)
        for part, rank in zip(stacked, self.stage, strict=True):
            theirs = self.queues[rank, self.rank].get(timeout=PATIENCE_S)
            assert theirs.shape == x.shape
            part.copy_(theirs)
        return stacked

    def all_reduce(self, x):
        x.copy_(self.stack(x).sum(0))

    def broadcast(self, x):
        x.copy_(self.stack(x)[0])

    def hand_on(self, x):
        """Like Gloo's, it returns only once the next stage has taken `x`."""
        self.before_handing_on()
        self.queues[self.rank, self.rank - self.tp_size].put(x)
        self.queues[self.rank - self.tp_size, self.rank].get(timeout=PATIENCE_S)

    def take_over(self, x):
        theirs = self.queues[self.rank + self.tp_size, self.rank].get(timeout=PATIENCE_S)
        assert (theirs.shape, theirs.dtype) == (x.shape, x.dtype)
        x.copy_(theirs)
        self.queues[self.rank, self.rank + self.tp_size].put(None)
        self.after_taking_over()


def joined_peers(settings):
    """By rank."""
    layout = Layout.of(settings)
    ranks = range(layout.size)
    queues = {(sender, receiver): queue.SimpleQueue() for sender in ranks for receiver in ranks}
    pairs = [[socket.socketpair() for _ in Lanes._fields] for _ in ranks[1:]]
    first, others = ([Lanes(*(Channel(pair[end]) for pair in each)) for each in pairs] for end in (0, 1))
    lanes = [first, *([each] for each in others)]
    return [RankPeers(settings, rank, QueueGroups(layout, rank, queues), lanes[rank]) for rank in ranks]


@contextlib.contextmanager
def thread_node(folder, **flags):
    """Yields rank 0's model, each rank's groups, and the node's whole pages."""
    settings = Settings(model=str(folder), **(SMALL | flags))
    first, *others = everyone = joined_peers(settings)

    def hang_up():
        for lanes in first.lanes:
            for channel in lanes:
                with contextlib.suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)

    def run(peers):
        try:
            with contextlib.suppress(ConnectionError):
                follow(settings, peers, poisoned_pool, lambda: None)
        finally:
            hang_up()

    with ThreadPoolExecutor(len(others)) as threads:
        ranks = [threads.submit(run, peers) for peers in others]
        try:
            model, spread = load_leader(settings, first, poisoned_pool, lambda: None, lambda _: None)
            yield model, [peers.groups for peers in everyone], spread.pages
        finally:
            hang_up()
            for rank in ranks:
                rank.result()
