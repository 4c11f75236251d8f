"""Which nodes get a journal's next attempt, given where its earlier ones ran and how they ended."""

from dataclasses import replace
from functools import partial
from typing import Any

from baton.proto.cluster_pb2 import Fingerprint
from baton.router.cache_map import Prefixes
from baton.router.journal import Journal
from baton.router.node_view import NodeView
from baton.router.placement import Fleet, Placement
from baton.router.prompt_keys import reusable_tokens

# After this many failed attempts in a row, a request's replica counts as dead.
MOST_FAILURES_IN_REPLICA = 3


class NextNodes:
    """It changes nothing. Without `prefixes` the index is not read, which is enough to tell whether nodes exist."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def leaving(self, journal: Journal) -> NodeView | None:
        """The live node that the journal is moving off, and that has computed some of it."""
        node = journal.lender
        return node if node and journal.is_moving and self._is_live(node) else None

    def find(self, journal: Journal) -> Prefixes:
        avoid = journal.last_placement.nodes if journal.last_placement and journal.culprits else ()
        prefixes = self._fleet.find(journal.keys, len(journal.job.tokens), avoid, self.leaving(journal))
        if media := journal.job.media:
            prefixes.media_end = media[-1].runs[-1].start + media[-1].runs[-1].length
        return prefixes

    def choose(self, journal: Journal, now: float, prefixes: Prefixes | None = None) -> Placement | None:
        fleet, weights_id = self._fleet, journal.job.weights
        if not fleet.lets_run(weights_id):
            return None
        if (node := self.leaving(journal)) and (placement := self.take_over(journal, node, now, prefixes)):
            return placement
        place = self._placer(journal, now, prefixes)
        if (last := journal.last_placement) is None:
            if fleet.serves(weights_id):
                return place()
            served = fleet.served(weights_id)
            return place(served.capacity.fingerprint) if served else None
        if journal.culprits:
            # Either end of a failed hand-off may be the one that is cut off, and it now looks the idlest.
            place = partial(place, avoid=last.nodes)
        # Only an update changes a reply's weights in its middle, and an exact one stays on the same kind of device.
        like = last.runner.capacity.fingerprint
        if last.runner.weights_id != weights_id:
            like = Fingerprint.FromString(like.SerializeToString())
            like.weights = weights_id
        # A draining node finishes what it has begun, if nobody else can.
        draining = [node for node in last.nodes if self._is_live(node) and node.draining and not node.released]
        return place(like) or place(like, [node for node in draining if node.weights_id == weights_id])

    def take_over(
        self, journal: Journal, node: NodeView, now: float, prefixes: Prefixes | None = None
    ) -> Placement | None:
        """A decode node that can go on with a stream of `node` from its pages."""
        if node.id != journal.home_id or journal.culprits:
            return None
        if node.weights_id != journal.job.weights or not self._fleet.lets_run(node.weights_id):
            return None
        placement = self._placer(journal, now, prefixes)(node.capacity.fingerprint, decode_alone=True)
        return placement if placement and placement.runner.can_fetch_from(node, now) else None

    def with_own_pages(self, journal: Journal, placement: Placement, now: float) -> Placement:
        """The index lags behind a running request, so the node that it leaves is asked for every page."""
        node = self.leaving(journal)
        if not node or placement.holder not in (None, node) or not placement.computer.can_fetch_from(node, now):
            return placement
        page_size = node.capacity.fingerprint.page_size
        held_tokens = reusable_tokens(journal.job) // page_size * page_size
        return replace(placement, holder=node, held_tokens=held_tokens) if held_tokens else placement

    def _placer(self, journal: Journal, now: float, prefixes: Prefixes | None) -> "partial[Placement | None]":
        job = journal.job
        place = partial(
            self._fleet.place,
            len(job.tokens),
            job.max_length,
            now,
            prefer=journal.affinity.latest.values() if journal.affinity else (),
            processor=job.sampling.processor,
            prefixes=prefixes,
            adapter=job.adapter,
        )
        if journal.replica is None or len(journal.culprits) >= MOST_FAILURES_IN_REPLICA:
            return place
        return partial(_in_replica_if_possible, place, journal.replica)

    def _is_live(self, node: NodeView) -> bool:
        return self._fleet.nodes.get(node.id) is node


def _in_replica_if_possible(
    place: "partial[Placement | None]", replica: int, *arguments: Any, **options: Any
) -> Placement | None:
    return place(*arguments, **options, replica=replica) or place(*arguments, **options)
