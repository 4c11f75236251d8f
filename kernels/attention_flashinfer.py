"""Attention by FlashInfer, which reads our pages as they are: they have its HND layout."""

from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from torch import Tensor

from baton.kernels.attention_work import Geometry, Ints, Spans, ranks

WORKSPACE_BYTES = 256 << 20
# One module then serves both phases. Its FA3 kernels take minutes more to compile, and lose to cuDNN's.
KERNELS = "fa2"
HEAD_DIMS = (64, 128, 256)


class FlashInfer:
    """Takes a step's chunks if `chunks`, else its rows of one token."""

    def __init__(self, geometry: Geometry, device: torch.device, chunks: bool, most_graph_pages: int) -> None:
        if geometry.head_dim not in HEAD_DIMS or geometry.dtype.itemsize != 2:
            raise ValueError(
                f"FlashInfer needs 16-bit heads of size 64, 128 or 256, not {geometry.head_dim} in {geometry.dtype}"
            )
        self._geometry = geometry
        self._device = device
        self._chunks = chunks
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._graph_pages = self._ints(0 if chunks else most_graph_pages)
        # By the rows of the graph that replays it, or 0.
        self._wrappers: dict[int, Any] = {}
        self._plan_copied = torch.cuda.Event()

    def take(self, spans: Spans, pad_to: int) -> "tuple[_Planned | None, Spans]":
        chosen = (spans.ends - spans.starts > 1) == self._chunks
        if not chosen.any() and (self._chunks or not pad_to):
            return None, spans
        own = spans.select(chosen)
        if pad_to not in self._wrappers:
            self._wrappers[pad_to] = self._new_wrapper(pad_to)
        # A wrapper has one pinned buffer, which its last plan may still be leaving.
        self._plan_copied.synchronize()
        self._plan(self._wrappers[pad_to], own, max(0, pad_to - len(own.ends)))
        self._plan_copied.record()
        owner, rank = ranks(own.ends - own.starts)
        rows = None if pad_to else _pinned(own.first_rows[owner] + rank).to(self._device, non_blocking=True)
        return _Planned(self._wrappers[pad_to], rows), spans.select(~chosen)

    def _new_wrapper(self, graph_rows: int) -> Any:
        if self._chunks:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend=KERNELS)
        buffers = (self._ints(graph_rows + 1), self._graph_pages, self._ints(graph_rows)) if graph_rows else ()
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, "HND", graph_rows > 0, True, *buffers, backend=KERNELS
        )

    def _plan(self, wrapper: Any, spans: Spans, padding_rows: int) -> None:
        """A padding row reads the first position of page 0."""
        geometry = self._geometry
        owner, rank = ranks(-(-spans.ends // geometry.page_size))
        pages = np.pad(spans.tables[spans.table_starts[owner] + rank], (0, padding_rows))
        ends = np.pad(spans.ends, (0, padding_rows), constant_values=1)
        tables = (
            _offsets(-(-ends // geometry.page_size)),
            _pinned(pages).to(self._device, non_blocking=True),
            _pinned((ends - 1) % geometry.page_size + 1),
        )
        sizes = (geometry.heads, geometry.kv_heads, geometry.head_dim, geometry.page_size)
        dtypes = {"q_data_type": geometry.dtype, "kv_data_type": geometry.cache_dtype}
        if self._chunks:
            wrapper.plan(_offsets(spans.ends - spans.starts), *tables, *sizes, causal=True, **dtypes)
        else:
            wrapper.plan(*tables, *sizes, **dtypes)

    def _ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)


class _Planned(NamedTuple):
    wrapper: Any
    # In ascending order. None in a padded batch, where the share is every row.
    rows: Tensor | None

    def attend(self, q: Tensor, cache: Tensor, out: Tensor, scale: float) -> Tensor:
        factor = scale / q.shape[2] ** -0.5
        if self.rows is None or len(self.rows) == len(q):
            return self.wrapper.run(q if factor == 1 else q * factor, cache, out=out)
        own = q.index_select(0, self.rows)
        out[self.rows] = self.wrapper.run(own if factor == 1 else own * factor, cache)
        return out


def _pinned(values: Ints) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).pin_memory()


def _offsets(counts: Ints) -> Tensor:
    return _pinned(np.pad(counts.cumsum(), (1, 0)))
