"""A node gives its memory up and takes it back: the pool with all that reaches into it, and the weights."""

import time

from baton.bootstrap.choice import MakeTransports
from baton.bootstrap.service import Bootstrap
from baton.bootstrap.shared_memory import NodeMemory
from baton.cluster.errors import StartError
from baton.engine.core.scheduler import Scheduler
from baton.engine.lending import LendingError
from baton.engine.loading import LoadedModel
from baton.engine.parallel.leader import Spread
from baton.engine.tiers.tiers import Tiers
from baton.proto.cluster_pb2 import Memory

COPY_POLL_S = 0.001


class Lending:
    """For the step loop, with no sequence, room or step in flight. A call may take seconds, or raise `LendingError`.

    On a CPU the weights stay where they are, since that is host memory already.
    """

    def __init__(
        self,
        model: LoadedModel,
        memory: NodeMemory,
        bootstrap: Bootstrap,
        make_transports: MakeTransports,
        scheduler: Scheduler,
        tiers: Tiers | None,
        spread: Spread | None = None,
    ) -> None:
        self._pool = model.pool
        self._pages = spread.pages if spread else model.pool
        self._loan = spread.loan if spread else model.loan
        self._memory = memory
        self._bootstrap = bootstrap
        self._make_transports = make_transports
        self._scheduler = scheduler
        self._tiers = tiers
        self._kv_cache_released = self._weights_released = False

    @property
    def released(self) -> Memory:
        return Memory(kv_cache=self._kv_cache_released, weights=self._weights_released)

    def release(self, parts: Memory) -> None:
        # The weights go first, since only that can fail.
        if parts.weights and not self._weights_released:
            if self._loan:
                self._loan.release(kv_cache=False, weights=True)
            self._weights_released = True
        if parts.kv_cache and not self._kv_cache_released:
            self._finish_copies()
            self._scheduler.pool.flush()  # the lower tiers' pages stay good
            self._bootstrap.suspend()
            if self._loan:
                self._loan.release(kv_cache=True, weights=False)
            else:
                self._memory.discard_pool()
            self._kv_cache_released = True

    def resume(self, parts: Memory) -> None:
        kv_cache, weights = parts.kv_cache and self._kv_cache_released, parts.weights and self._weights_released
        if not (kv_cache or weights):
            return
        if self._loan:
            self._finish_copies()  # warming up borrows a page
            self._loan.resume(kv_cache, weights)
        if kv_cache:
            try:
                transports = self._make_transports(self._pages, self._memory.leases)
                self._bootstrap.resume(transports, self._memory.describe(self._pool))
            except StartError as error:
                if self._loan:
                    self._loan.release(kv_cache, weights)
                raise LendingError(str(error)) from error
        self._kv_cache_released &= not kv_cache
        self._weights_released &= not weights

    def _finish_copies(self) -> None:
        while self._tiers and self._tiers.copying:
            self._tiers.after_step(time.monotonic(), step_in_flight=False)
            time.sleep(COPY_POLL_S)
            self._tiers.before_step(time.monotonic())
