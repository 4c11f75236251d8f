"""Paged attention on the CPU. A float32 cache is read in place; of any other, a step's pages are widened first."""

from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import pad

from baton.kernels.attention_work import Geometry, Ints, Spans, ranks


class CpuWork:
    def __init__(self, geometry: Geometry, spans: Spans) -> None:
        owner, rank = ranks(spans.ends - spans.starts)
        # Each row's position, and where its page table starts.
        self.rows = np.stack([spans.starts[owner] + rank, spans.table_starts[owner]], axis=1, dtype=np.intp)
        self.tables = spans.tables.astype(np.intp)

    @cached_property
    def compacted(self) -> tuple[torch.Tensor, Ints]:
        """The pages in use, and the tables as indexes into those."""
        pages, tables = np.unique(self.tables, return_inverse=True)
        return torch.from_numpy(pages), tables


def attend(
    q: torch.Tensor, cache: torch.Tensor, geometry: Geometry, work: CpuWork, scale: float, window: int
) -> torch.Tensor:
    from baton.kernels import attention_rows_cpu

    padding = -geometry.head_dim % attention_rows_cpu.LANES
    in_place = cache.dtype == torch.float32 and not padding
    queries, tables = q, work.tables
    if not in_place:
        pages, tables = work.compacted
        queries, cache = q.float(), cache.index_select(0, pages).float()
    if padding:
        queries, cache = pad(queries, (0, padding)), pad(cache, (0, padding))
    out = np.zeros(queries.shape, np.float32)
    threads = torch.get_num_threads()
    attention_rows_cpu.attend(queries.numpy(), cache.numpy(), work.rows, tables, scale, window, out, threads)
    result = torch.from_numpy(out)
    return result if in_place else result[..., : geometry.head_dim].to(q.dtype).contiguous()
