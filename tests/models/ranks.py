"""A node's ranks as threads of this process, which take turns between collectives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch

from baton.cluster.settings import Settings
from baton.engine.loading import runner_of
from baton.engine.share import load_share
from baton.models.shard import Shard
from tests.models.drive import SMALL, poisoned_pool


class Meeting:
    def __init__(self, size, turn):
        self.barrier, self.turn, self.values = threading.Barrier(size), turn, [None] * size

    def exchange(self, index, value):
        self.values[index] = value
        self.turn.release()
        try:
            self.barrier.wait()
            values = list(self.values)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return values


class ThreadPeers:
    def __init__(self, node, shard):
        self.node, self.shard, self.stage = node, shard, node.stages[shard.pp_rank]

    def all_reduce(self, x):
        x.copy_(sum(self.stage.exchange(self.shard.tp_rank, x.clone())))

    def stack(self, x):
        return torch.stack(self.stage.exchange(self.shard.tp_rank, x))

    def broadcast(self, x):
        x.copy_(self.stage.exchange(self.shard.tp_rank, x.clone())[0])

    def all_gather(self, data):
        return self.node.everyone.exchange(self.shard.rank, data)

    def call(self, rank, data):
        return self.node.shares[rank].answer(data)


class ThreadRanks:
    """`loaded` is driven like a model on one rank."""

    def __init__(self, folder, **flags):
        settings = Settings(model=str(folder), **(SMALL | flags))
        tp, pp = settings.tp_size, settings.pp_size
        self.turn = threading.Lock()
        self.everyone, self.stages = Meeting(tp * pp, self.turn), [Meeting(tp, self.turn) for _ in range(pp)]
        shards = [Shard(rank, tp, stage, pp, settings.ep_size) for stage in reversed(range(pp)) for rank in range(tp)]
        shards = [replace(shard, peers=ThreadPeers(self, shard)) for shard in shards]
        self.shares = self.together(lambda shard: load_share(settings, poisoned_pool, lambda _: None, shard), shards)
        leader, *followers = self.shares
        for share in followers:
            share.pool[:, 0].zero_()
        self.logits, self.weight_bytes = leader.model.logits, leader.model.weight_bytes
        if leader.adapters:
            leader.adapters.tell = lambda change: [share.adapters.hear(change) for share in followers]
            self.prepares = [share.adapters.prepare for share in self.shares]
            leader.adapters.prepare = self.prepare
        no_graphs = SimpleNamespace(covers=lambda plan: False)  # a capture would not see the threads' work
        with patch("baton.engine.runner.StepGraphs", return_value=no_graphs):
            self.loaded = runner_of(settings, leader, lambda _: None, self)

    def prepare(self, spans):
        steps = [prepare(spans) for prepare in self.prepares]
        return SimpleNamespace(work=[step.work for step in steps], page_in=lambda: [step.page_in() for step in steps])

    def forward(self, inputs, batch, pool, stored=None, rows=None, given=(), tap=None):
        @torch.inference_mode()
        def run(share):
            own_batch = replace(batch, lora=batch.lora and batch.lora[share.weights.shard.rank])
            return share.model.forward(inputs.clone(), own_batch, share.pool, None, rows, given)

        for stage in range(len(self.stages)):
            inputs = self.together(run, [share for share in self.shares if share.weights.shard.pp_rank == stage])[0]
        return inputs

    def together(self, work, ranks):
        def take_turns(rank):
            try:
                with self.turn:
                    return work(rank)
            except Exception:
                for meeting in (self.everyone, *self.stages):
                    meeting.barrier.abort()
                raise

        with ThreadPoolExecutor(len(ranks)) as threads:
            futures = [threads.submit(take_turns, rank) for rank in ranks]
        causes_first = sorted(futures, key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        for future in causes_first:
            future.result()
        return [future.result() for future in futures]


def load_ranks(folder, **flags):
    return ThreadRanks(folder, **flags).loaded
