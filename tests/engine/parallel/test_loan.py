"""Ranks that lend their GPUs' memory together."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cluster.settings import Settings
from baton.engine.lending import LendingError
from baton.engine.parallel.loan import SpreadLoan
from baton.proto.ranks_pb2 import RankOrder
from tests.engine.parallel.threads import joined_peers


class FakeGpu:
    """A `GpuLoan` and its graphs, whose capture needs every rank."""

    def __init__(self, capture):
        self.graphs, self.capture = self, capture
        self.held, self.refuses = {"kv_cache", "weights", "graphs"}, False

    def release(self, kv_cache, weights):
        self.held -= self.parts(kv_cache, weights)

    def resume(self, kv_cache, weights):
        self.held |= self.parts(kv_cache, weights)

    def parts(self, kv_cache, weights):
        if self.refuses:
            raise LendingError("too little memory")
        return {name for name, chosen in (("kv_cache", kv_cache), ("weights", weights)) if chosen}

    def drop_graphs(self):
        self.held.discard("graphs")

    def restore_graphs(self):
        assert self.held == {"kv_cache", "weights"}
        self.capture.wait(10)
        self.held.add("graphs")


@pytest.mark.parametrize("refusing", [0, 2])
def test_if_one_rank_cannot_move_its_memory_none_does_and_graphs_are_captured_together(refusing):
    everyone, capture = joined_peers(Settings(tp_size=3)), threading.Barrier(3)
    gpus = [FakeGpu(capture) for _ in everyone]
    first, *others = (SpreadLoan(peers, gpu, None) for peers, gpu in zip(everyone, gpus, strict=True))

    def obey(loan, peers):
        loan.obey(peers.lanes[0].orders.read(RankOrder))

    def move(verb, *parts):
        with ThreadPoolExecutor() as threads:
            obeyed = threads.map(obey, others, everyone[1:])
            try:
                verb(*parts)
            finally:
                list(obeyed)

    held = {"kv_cache", "weights", "graphs"}
    for verb, parts, expected in (
        (first.release, (False, True), {"kv_cache"}),
        (first.release, (True, False), set()),
        (first.resume, (True, False), {"kv_cache"}),
        (first.resume, (False, True), held),
    ):
        gpus[refusing].refuses = True
        with pytest.raises(LendingError, match=f"rank {refusing}: too little memory"):
            move(verb, *parts)
        assert [gpu.held for gpu in gpus] == [held] * 3
        gpus[refusing].refuses = False
        move(verb, *parts)
        held = expected
        assert [gpu.held for gpu in gpus] == [held] * 3
