"""A rank's layers, joined to the stages before and after them."""

from collections.abc import Callable, Iterable

from torch import Tensor

from baton.engine.parallel.groups import Groups
from baton.engine.share import Share
from baton.kernels.batch import Batch


class Stage:
    """A `Model`. Once a pass has run on rank 0, every rank has written its KV, and reads no page any more."""

    def __init__(self, share: Share, groups: Groups) -> None:
        self.weight_bytes = share.model.weight_bytes
        self._model = share.model
        self._shard = share.weights.shard
        self._width, self._dtype = share.architecture.hidden_size, share.weights.dtype
        self._groups = groups

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        pool: Iterable[Tensor],
        stored: Callable[[int], None] | None = None,
        rows: Tensor | None = None,
        given: Iterable[tuple[int, Tensor]] = (),
        tap: Callable[[str, Tensor], None] | None = None,
    ) -> Tensor:
        shard, x = self._shard, token_ids
        if shard.pp_rank:
            x = token_ids.new_empty((len(token_ids), self._width), dtype=self._dtype)
            self._groups.take_over(x)
        x = self._model.forward(x, batch, pool, stored, rows, given, tap)
        if shard.pp_rank < shard.pp_size - 1:
            self._groups.hand_on(x)
        elif not len(x):  # the last layer had no row to sum, so nothing has waited for the others' KV
            self._groups.all_reduce(x.new_zeros(1))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)
