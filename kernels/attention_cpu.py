"""Paged attention on the CPU. A float32 cache is read in place; of any other, a step's pages are widened first."""

from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import pad

from baton.kernels.attention_work import Geometry, Ints, Spans, ranks

BLOCK_TOKENS = 16  # a vector's lanes
# A block costs the same however few of its lanes are in use.
LEAST_BLOCK_TOKENS = 6


class CpuWork:
    """Divides a step's rows between the two kernels."""

    def __init__(self, geometry: Geometry, spans: Spans) -> None:
        lengths = spans.ends - spans.starts
        owner, rank = ranks(lengths)
        tokens = np.minimum(lengths[owner] - rank // BLOCK_TOKENS * BLOCK_TOKENS, BLOCK_TOKENS)  # in each row's block
        columns = [np.arange(len(rank)), spans.starts[owner] + rank, spans.table_starts[owner], tokens]
        entries = np.stack(columns, axis=1, dtype=np.intp)
        in_block = (tokens >= LEAST_BLOCK_TOKENS) & (not geometry.exact)
        self.rows = entries[~in_block]
        self.blocks = entries[in_block & (rank % BLOCK_TOKENS == 0)]
        self.tables = spans.tables.astype(np.intp)
        self.page_range = int(self.tables.min(initial=0)), int(self.tables.max(initial=0))

    @cached_property
    def compacted(self) -> tuple[torch.Tensor, Ints]:
        """The pages in use, and the tables as indexes into those."""
        pages, tables = np.unique(self.tables, return_inverse=True)
        return torch.from_numpy(pages), tables


def attend(
    q: torch.Tensor, cache: torch.Tensor, geometry: Geometry, work: CpuWork, scale: float, window: int
) -> torch.Tensor:
    from baton.kernels import attention_blocks_cpu, attention_rows_cpu

    if work.page_range[0] < 0 or work.page_range[1] >= len(cache):
        raise IndexError(f"a page table points outside the cache's {len(cache)} pages")
    padding = -geometry.head_dim % attention_rows_cpu.LANES
    in_place = cache.dtype == torch.float32 and not padding
    queries, tables = q, work.tables
    if not in_place:
        pages, tables = work.compacted
        queries, cache = q.float(), cache.index_select(0, pages).float()
    if padding:
        queries, cache = pad(queries, (0, padding)), pad(cache, (0, padding))
    out = np.zeros(queries.shape, np.float32)
    arrays = queries.numpy(), cache.numpy()
    for kernel, entries in ((attention_rows_cpu.attend, work.rows), (attention_blocks_cpu.attend, work.blocks)):
        if len(entries):
            kernel(*arrays, entries, tables, scale, window, out, torch.get_num_threads())
    result = torch.from_numpy(out)
    return result if in_place else result[..., : geometry.head_dim].to(q.dtype).contiguous()
