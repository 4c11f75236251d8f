"""A rank other than 0. It decides nothing, and runs the steps that rank 0 does.

It builds the same runner as rank 0, so that warming up and capturing graphs make the same collective calls on both.
"""

import gc
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Sampled, Span
from baton.engine.parallel.loan import SpreadLoan
from baton.engine.parallel.pages import Piece, serve_pages
from baton.engine.parallel.peers import RankPeers
from baton.engine.parallel.stage import Stage
from baton.engine.parallel.step_orders import StepReader
from baton.engine.runner import CpuRunner, Forward, GpuRunner, Stepper
from baton.engine.sampler import Sampler
from baton.engine.share import AllocatePool, Share, as_start_error, load_share
from baton.models.registry import Model
from baton.proto.ranks_pb2 import RankOrder


class HeadlessStepper(Stepper):
    def conclude(self, plan: Plan, hidden: Tensor) -> Forward:
        return Forward(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        return hidden

    def sample(self, forward: Forward, spans: list[Span]) -> Callable[[], list[Sampled]]:
        return list


def follow(
    settings: Settings, peers: RankPeers, allocate_pool: AllocatePool, discard_pool: Callable[[], None]
) -> NoReturn:
    """Raises StartError if the model cannot be served, and ConnectionError once rank 0 has gone."""
    share = load_share(settings, allocate_pool, lambda _: None, peers.shard)
    with as_start_error(settings):
        runner = headless_runner(share, Stage(share, peers.groups), settings.max_running_requests)
    peers.all_gather(b"%d" % share.model.weight_bytes)
    (lanes,) = peers.lanes
    serve_pages(lanes.pages.socket, share.pool, piece_of(share))
    peers.answer_calls(share.answer, share.pool.device)
    own_loan = share.loan(runner) if isinstance(runner, GpuRunner) else None
    loan, reader = (
        SpreadLoan(peers, own_loan, discard_pool),
        StepReader(settings.page_size, settings.max_running_requests),
    )
    gc.freeze()
    while True:
        order = lanes.orders.read(RankOrder)
        if order.HasField("step"):
            plan = reader.read(order.step)
            runner.forward(plan)
            runner.sample(plan)()  # on a CPU it raises the step's error, and on a GPU it does not wait
        elif order.HasField("adapters"):
            assert share.adapters
            share.adapters.hear(order.adapters)
        else:
            loan.obey(order)


def headless_runner(share: Share, stage: Model, max_rows: int) -> CpuRunner | GpuRunner:
    pool = share.pool
    sampler = Sampler(share.architecture.vocab_size, pool.device)
    stepper = HeadlessStepper(stage, pool, share.builder, sampler, max_rows, share.adapters)
    stepper.axes, stepper.keeps_rows = share.axes, share.is_shadowed
    if pool.is_cuda:
        return GpuRunner(stepper, share.context_length, share.max_tokens)
    from baton.kernels.threads_cpu import release_threads

    runner = CpuRunner(stepper, share.threads)
    release_threads()  # this thread's idle team would make the step's threads sleep between kernels
    return runner


def piece_of(share: Share) -> Piece:
    shard, architecture = share.weights.shard, share.architecture
    return Piece(shard.layers(architecture.layers), shard.kv_heads(architecture.page_shape(1)[1]))
