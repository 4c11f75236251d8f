"""Where a drafter keeps its state: in further layers of the pool, after the model's own.

So a page number stands for both, and whatever moves, shares or stores pages does the same for the drafter.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.engine.core.plan import Span
from baton.engine.readout import indices
from baton.models.config import ModelError


class KvLodging(NamedTuple):
    """The kernels want pages end to end. So `tenants` of the drafter's layers share each page of one pool layer."""

    layers: int
    page_shape: tuple[int, ...]
    tenants: int

    @classmethod
    def within(cls, host_page: tuple[int, ...], layers: int, page_shape: tuple[int, ...]) -> "KvLodging":
        """It may have more KV heads than were asked for, so that a whole number of pages fills the host's."""
        parts, least_heads, *head_shape = page_shape
        room, left_over = divmod(math.prod(host_page), parts * math.prod(head_shape))
        most_heads = 0 if left_over else room if parts == 2 else 1  # a latent is a single head
        for heads in range(least_heads, most_heads + 1):
            if room % heads == 0:
                return cls(layers, (parts, heads, *head_shape), room // heads)
        raise ModelError(f"its KV pages of {list(page_shape)} do not fit into the model's, of {list(host_page)}")

    @property
    def pool_layers(self) -> int:
        return -(-self.layers // self.tenants)

    def caches(self, pool: Tensor) -> list[Tensor]:
        """For each of the drafter's layers. `pool` starts with its `pool_layers`."""
        pages = (pool.shape[1] - 1) * self.tenants + 1
        hosts = [layer.view(-1, *self.page_shape) for layer in pool[: self.pool_layers]]
        return [host[first : first + pages] for host in hosts for first in range(self.tenants)][: self.layers]

    def spans(self, spans: list[Span]) -> list[Span]:
        """With the page numbers that `caches` have."""
        if self.tenants == 1:
            return spans
        tables = (np.frombuffer(span.pages[:], np.intc) * self.tenants for span in spans)
        return [span._replace(pages=array("i", table.tobytes())) for span, table in zip(spans, tables, strict=True)]


class StateLodging(NamedTuple):
    """A page keeps the model's states at its last few positions, in a ring of `cells`.

    A sequence goes on from a page's end, from the end of a step's span, or from any of the drafts that followed it.
    """

    width: int
    cells: int
    pool_layers: int

    @classmethod
    def within(cls, host_numbers: int, page_size: int, width: int, most_drafts: int) -> "StateLodging":
        cells = min(page_size, most_drafts + 1)
        return cls(width, cells, -(-width // (host_numbers // cells)))


class States:
    """`pool` has the lodging's layers, each of which holds a slice of every state."""

    def __init__(self, lodging: StateLodging, pool: Tensor, dtype: torch.dtype) -> None:
        self._width, self._count, layers = lodging
        self._page_size = pool.shape[4]
        slice_width = -(-self._width // layers)
        numbers = pool.flatten(2).view(dtype)[..., : self._count * slice_width]
        self._cells = numbers.unflatten(2, (self._count, -1)).permute(1, 2, 0, 3)  # [pages, cells, layers, slice]

    def before(self, spans: Sequence[Span]) -> Tensor:
        """The state at the position before each span. Before position 0 it is nonsense."""
        places = [number for span in spans for number in self._place(span, max(span.start - 1, 0))]
        return self._cells[indices(places, self._cells).view(-1, 2).unbind(1)].flatten(1)[:, : self._width]

    def advance(self, spans: Sequence[Span], states: Tensor) -> Tensor:
        """Keeps what later steps will need of this step's `states`. Returns the state before each row."""
        size, rows = self._page_size, len(states)
        # A row of the step, or of what `before` gives, counted on from there.
        sources = np.arange(-1, rows - 1, dtype=np.int32)
        written: dict[tuple[int, int], tuple[int, int]] = {}
        row = 0
        for index, span in enumerate(spans):
            position, source = written.get(self._place(span, max(span.start - 1, 0)), (None, 0))
            sources[row] = source if position == span.start - 1 else rows + index
            for last in (*range(span.start | (size - 1), span.end - 1, size), span.end - 1):
                written[self._place(span, last)] = last, row + last - span.start
            row += span.end - span.start
        writes = [number for place, (_, source) in written.items() for number in (*place, source)]
        sent = indices([*sources.tolist(), *writes], states)
        before = torch.cat((states, self.before(spans))).index_select(0, sent[:rows])
        pages, cells, kept = sent[rows:].view(-1, 3).unbind(1)
        layers, slice_width = self._cells.shape[2:]
        sliced = pad(states[kept], (0, layers * slice_width - self._width))
        self._cells[pages, cells] = sliced.view(-1, layers, slice_width)
        return before

    def _place(self, span: Span, position: int) -> tuple[int, int]:
        page, offset = divmod(position, self._page_size)
        return span.pages[page], offset % self._count
