"""All of a node's ranks give their memory up, or take it back. If one cannot, none does."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from baton.engine.lending import GpuLoan, LendingError
from baton.engine.parallel.peers import RankPeers
from baton.proto.cluster_pb2 import Memory
from baton.proto.ranks_pb2 import RankOrder


class SpreadLoan:
    """Every rank has one. A rank on a CPU has no `own` loan, and only discards its pool."""

    def __init__(self, peers: RankPeers, own: GpuLoan | None, discard_pool: Callable[[], None]) -> None:
        self._peers = peers
        self._own = own
        self._discard_pool = discard_pool
        self._released_parts = 0
        # A capture makes collective calls, so no rank may begin one before all have their memory.
        self._graphs = own.graphs if own else None
        if own:
            own.graphs = None

    def release(self, kv_cache: bool, weights: bool) -> None:
        """On rank 0, as `GpuLoan.release`."""
        self._lead(RankOrder(release=Memory(kv_cache=kv_cache, weights=weights)))

    def resume(self, kv_cache: bool, weights: bool) -> None:
        self._lead(RankOrder(resume=Memory(kv_cache=kv_cache, weights=weights)))

    def obey(self, order: RankOrder) -> None:
        with suppress(LendingError):  # rank 0 raises the same
            self._move(order)

    def _lead(self, order: RankOrder) -> None:
        self._peers.order(order)
        self._move(order)

    def _move(self, order: RankOrder) -> None:
        releases = order.HasField("release")
        parts = order.release if releases else order.resume
        move, own_error = partial(self._move_own, parts), ""
        if self._graphs:
            self._graphs.drop_graphs()
        try:
            move(releases)
        except LendingError as error:
            own_error = f"rank {self._peers.shard.rank}: {error}"
        failure = next(filter(None, self._peers.all_gather(own_error.encode())), b"")
        if not failure:
            self._released_parts += (parts.kv_cache + parts.weights) * (1 if releases else -1)
        elif not own_error:
            try:
                move(not releases)
            except LendingError as error:
                raise RuntimeError("the ranks no longer hold the same memory") from error
        if self._graphs and not self._released_parts:
            self._graphs.restore_graphs()
        if failure:
            raise LendingError(failure.decode())

    def _move_own(self, parts: Memory, releases: bool) -> None:
        if self._own:
            (self._own.release if releases else self._own.resume)(parts.kv_cache, parts.weights)
        elif releases and parts.kv_cache:
            self._discard_pool()
