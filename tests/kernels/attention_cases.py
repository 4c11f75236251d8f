"""Random sequences in a NaN-filled pool, and a float64 attention that knows nothing of pages."""

from array import array
from typing import NamedTuple

import torch

from baton.kernels.attention import attention
from baton.kernels.attention_work import HOPPER_SHARED_BYTES, Geometry, WorkPlanner
from baton.kernels.batch import BatchBuilder
from tests.kernels.paths import device_of


class Span(NamedTuple):
    start: int
    end: int
    pages: array


class InterpretedBuilder(BatchBuilder):
    """Plans for the Triton kernels though its tensors are on the CPU."""

    def _new_planner(self):
        return WorkPlanner(self._geometry, self._context_length, processors=4, shared_bytes=HOPPER_SHARED_BYTES)


class Sequences:
    """`path` is "cpu", "interpreter" or "cuda". A step is a list of (sequence, start, end)."""

    def __init__(
        self,
        path,
        lengths,
        heads=6,
        kv_heads=2,
        head_dim=16,
        page_size=16,
        dtype=torch.float32,
        exact=False,
        fp8_cache=False,
        libraries=lambda geometry, device: [],
    ):
        torch.manual_seed(0)
        device = torch.device(device_of(path))
        self.builder = (InterpretedBuilder if path == "interpreter" else BatchBuilder)(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            dtype=dtype,
            device=device,
            context_length=131072,
            graph_rows=8,
            graph_tokens=256,
            exact=exact,
            fp8_cache=fp8_cache,
            libraries=libraries(Geometry(heads, kv_heads, head_dim, page_size, dtype, exact, fp8_cache), device),
        )
        counts = [-(-length // page_size) for length in lengths]
        tables = (1 + torch.randperm(sum(counts))).split(counts)
        self.tables = [array("i", table.tolist()) for table in tables]
        shape = (1 + sum(counts), 2, kv_heads, page_size, head_dim)
        self.cache = torch.full(shape, torch.nan, dtype=dtype, device=device)
        self.heads = heads
        self.fused = [torch.randn(n, heads + 2 * kv_heads, head_dim, dtype=dtype, device=device) for n in lengths]
        for fused, table in zip(self.fused, tables, strict=True):
            fused[:, :heads] *= 2  # sharp enough that a wrong key shows
            if fp8_cache:
                fused[:, heads:] = fused[:, heads:].to(torch.float8_e4m3fn)
            positions = torch.arange(len(fused))
            kv = fused[:, heads:].unflatten(1, (2, kv_heads))
            self.cache[table[positions // page_size], :, :, positions % page_size] = kv
        if fp8_cache:
            self.cache = self.cache.to(torch.float8_e4m3fn)

    def spans(self, step):
        return [Span(start, end, self.tables[sequence]) for sequence, start, end in step]

    def queries(self, step, pad_to=0):
        rows = torch.cat([self.fused[sequence][start:end] for sequence, start, end in step])
        return torch.cat([rows, rows[:1].expand(max(0, pad_to - len(rows)), -1, -1)])[:, : self.heads]

    def attend(self, step, pad_to=0, mixed=False, **options):
        batch = self.builder.build(self.spans(step), pad_to=pad_to, mixed=mixed)
        return attention(self.queries(step, pad_to), self.cache, batch, **options)

    def reference(self, step, window=None, scale=None):
        results = []
        for sequence, start, end in step:
            fused = self.fused[sequence][:end].double()
            k, v = fused[:, self.heads :].chunk(2, dim=1)
            q = fused[start:, : self.heads].unflatten(1, (k.shape[1], -1))
            scores = torch.einsum("qhgd,khd->hgqk", q, k) * (scale or q.shape[-1] ** -0.5)
            distance = (torch.arange(start, end)[:, None] - torch.arange(end)).to(q.device)
            scores.masked_fill_((distance < 0) | (distance >= (window or end)), -torch.inf)
            results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2))
        return torch.cat(results)

    def assert_right(self, result, step, **options):
        expected = self.reference(step, **options)
        errors = (result[: len(expected)].double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[result.dtype]
