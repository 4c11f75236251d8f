"""Rank 0, which schedules and samples. To the rest of the node it looks like a model on one device."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Runner, Sampled
from baton.engine.loading import LoadedModel, runner_of
from baton.engine.parallel.loan import SpreadLoan
from baton.engine.parallel.other_rank import piece_of
from baton.engine.parallel.pages import RankPages
from baton.engine.parallel.parts import cut_plan
from baton.engine.parallel.peers import RankPeers
from baton.engine.parallel.stage import Stage
from baton.engine.parallel.step_orders import StepWriter, write_given
from baton.engine.planning import Progress
from baton.engine.share import AllocatePool, as_start_error, load_share
from baton.proto.ranks_pb2 import RankOrder

# A smaller part would spend more on reading the weights again than the stages gain by overlapping.
LEAST_PART_ROWS = {"cpu": 32, "cuda": 256}


class Spread(NamedTuple):
    """What stands in for rank 0's own pool and loan."""

    pages: RankPages
    loan: SpreadLoan


def load_leader(
    settings: Settings,
    peers: RankPeers,
    allocate_pool: AllocatePool,
    discard_pool: Callable[[], None],
    progress: Progress,
) -> tuple[LoadedModel, Spread]:
    """The others run `follow` meanwhile. Raises StartError if the model cannot be served."""
    share = load_share(settings, allocate_pool, progress, peers.shard)
    with as_start_error(settings):
        model = runner_of(settings, share, progress, Stage(share, peers.groups))
    weight_bytes = sum(map(int, peers.all_gather(b"%d" % model.weight_bytes)))
    socks = [lanes.pages.socket for lanes in peers.lanes]
    pages = RankPages(share.pool, piece_of(share), socks, share.shadow.pool if share.shadow else None)
    if share.adapters:
        share.adapters.tell = lambda change: peers.order(RankOrder(adapters=change))
    runner = LeadingRunner(model.runner, peers, settings.page_size, LEAST_PART_ROWS[share.pool.device.type])
    spread = Spread(pages, SpreadLoan(peers, model.loan, discard_pool))
    return replace(model, runner=runner, weight_bytes=weight_bytes), spread


class LeadingRunner:
    """Has every rank run each step."""

    def __init__(self, own: Runner, peers: RankPeers, page_size: int, least_part_rows: int) -> None:
        self._own = own
        self._peers = peers
        self._stages = peers.shard.pp_size
        self._embedding_rank = (self._stages - 1) * peers.shard.tp_size
        self._page_size = page_size
        self._least_part_rows = least_part_rows
        self._writer = StepWriter(page_size)
        self._last_part = Plan()
        self._previous: Callable[[], list[Sampled]] = list
        self._early_parts: list[Callable[[], list[Sampled]]] = []

    def forward(self, plan: Plan) -> None:
        """In a pipeline, a step that continues a reply waits here for the token, as its first stage would have to."""
        *early, last = cut_plan(plan, self._stages, self._least_part_rows, self._page_size)
        self._early_parts = []
        for part in early:
            self._launch(part)
            self._early_parts.append(self._own.sample(part))
        if self._embedding_rank and min(last.token_ids) < 0:
            previous = self._previous()
            known = array("i", [token if token >= 0 else previous[~token].token for token in last.token_ids])
            last = replace(last, token_ids=known)
        self._launch(last)
        self._last_part = last

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        last, self._last_part = self._last_part, Plan()
        waits = [*self._early_parts, self._own.sample(last)]
        self._previous = cache(lambda: [sampled for wait in waits for sampled in wait()])
        return self._previous

    def _launch(self, plan: Plan) -> None:
        order = RankOrder(step=self._writer.write(plan))
        data = order.SerializeToString()
        for rank, lanes in reversed(list(enumerate(self._peers.lanes, 1))):  # the first stage first
            if plan.embedded and rank == self._embedding_rank:
                order.step.given = write_given(plan)
                lanes.orders.write(order)
            else:
                lanes.orders.write_bytes(data)
        self._own.forward(plan)
