"""What an unpaged attention kernel needs around it: contiguous keys and values, and a fold of partial results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = 32


@triton.jit(do_not_specialize=["table_start", "first", "end", "size"])
def _gather_block(
    cache: tl.tensor, tables: tl.tensor, block: tl.tensor,
    table_start: tl.tensor, first: tl.tensor, end: tl.tensor, size: tl.tensor,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    side, head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    rows, dims = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    positions = first + rows
    pages = tl.load(tables + table_start + positions // PAGE, positions < end, 0).to(tl.int64)
    source = cache + (((pages * 2 + side) * KV_HEADS + head) * PAGE + positions % PAGE) * HEAD_DIM
    values = tl.load(source + dims, positions < end, 0.0)
    tl.store(block + ((side * size + rows) * KV_HEADS + head) * HEAD_DIM + dims, values.to(tl.float32))


def gather_block(
    cache: Tensor, tables: Tensor, table_start: int, first: int, end: int, size: int, dtype: torch.dtype
) -> Tensor:
    """Keys and values of `size` positions from `first` on, as [2, size, kv_heads, head_dim]. From `end` on, zeros."""
    _, _, kv_heads, page_size, head_dim = cache.shape
    block = torch.empty(2, size, kv_heads, head_dim, dtype=dtype, device=cache.device)
    _gather_block[size // TOKENS, 2 * kv_heads](
        cache, tables, block, table_start, first, end, size, kv_heads, page_size, head_dim, TOKENS
    )
    return block


@triton.jit(do_not_specialize=["rows", "lse_stride", "next_stride"], do_not_specialize_on_alignment=["lse"])
def _fold_into(
    out: tl.tensor, lse: tl.tensor, next_out: tl.tensor, next_lse: tl.tensor,
    rows: tl.tensor, lse_stride: tl.tensor, next_stride: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    at = (row * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    old = tl.load(lse + head * lse_stride + row, row < rows, 0.0)
    new = tl.load(next_lse + head * next_stride + row, row < rows, 0.0)
    peak = tl.maximum(old, new)
    old, new = tl.exp(old - peak), tl.exp(new - peak)
    mixed = tl.load(out + at, row < rows) * (old / (old + new)) + tl.load(next_out + at, row < rows) * (
        new / (old + new)
    )
    tl.store(out + at, mixed, row < rows)
    tl.debug_barrier()  # several threads read each total
    tl.store(lse + head * lse_stride + row, peak + tl.log(old + new), row < rows)


def fold_into(out: Tensor, lse: Tensor, next_out: Tensor, next_lse: Tensor) -> None:
    """Adds attention over further keys to `out` [rows, heads, head_dim] and its log totals `lse` [heads, rows]."""
    rows, heads, head_dim = out.shape
    _fold_into[triton.cdiv(rows, TOKENS), heads](
        out, lse, next_out, next_lse, rows, lse.stride(0), next_lse.stride(0), heads, head_dim, TOKENS
    )
