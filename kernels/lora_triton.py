"""Adapters on a GPU, in two launches a layer: *shrink* computes x @ A.T, and *expand* adds its product with B.

Both walk an adapter's own rank, 16 at a time. Shrink cuts the inputs into chunks of a fixed size, and the chunks' sums
are added in order. In a short step each chunk has a program, since a few rows would not fill the GPU otherwise, and
expand adds them up. In a long step one program takes them all. The bits are the same.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels import lora
from baton.kernels.linear_triton import launches_early
from baton.kernels.lora import LoraWork, Site

ALIGN = tl.constexpr(lora.ALIGN)
ENTRY_WORDS = tl.constexpr(lora.ENTRY_WORDS)
RANKS = tl.constexpr(16)
CHUNK = 512
STRIP = 256
WIDE_STRIP = 512
LONG_STRIP = 256
WARPS = 4
LONG_STAGES = 3
ORDER = "before"
FETCH_B = True
SIDE = None


@triton.jit
def _entry(
    weights: tl.tensor, table: tl.tensor, slot: tl.tensor, entry: tl.tensor, SLOT: tl.constexpr, TABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a projection's A starts, its rank and its scale."""
    words = table + slot * TABLE + entry * ENTRY_WORDS
    a = weights + slot.to(tl.int64) * SLOT + tl.load(words).to(tl.int64) * ALIGN
    return a, tl.load(words + 1), tl.load(words + 2).to(tl.float32, bitcast=True)


@triton.jit
def _prefetch(start: tl.tensor, numbers: tl.tensor, share: tl.tensor, SHARES: tl.constexpr) -> None:
    """Has the copy engine bring one share of these numbers into L2, in units of 16 bytes."""
    unit: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
    units = numbers // unit
    each = tl.cdiv(units, SHARES)
    size = tl.minimum(each, units - share * each) * 16
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [start + share * each * unit, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_entry"])
def _shrink(
    x: tl.tensor, low: tl.tensor, tiles: tl.tensor, weights: tl.tensor, table: tl.tensor, first_entry: tl.tensor,
    SLOT: tl.constexpr, TABLE: tl.constexpr, IN: tl.constexpr, W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr,
    PARTS: tl.constexpr, MAX_RANK: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, SPLITS: tl.constexpr,
    SHORT: tl.constexpr, EARLY: tl.constexpr, BESIDE: tl.constexpr, FETCH_B: tl.constexpr,
) -> None:  # fmt: skip
    """Fills low [tiles, PARTS, SPLITS, MAX_RANK / RANKS, ROWS, RANKS], at the tiles' rows and ranks alone."""
    part, share, tile = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS, tl.program_id(1)
    slot = tl.load(tiles + tile * (1 + ROWS))
    rows = tl.load(tiles + tile * (1 + ROWS) + 1 + tl.arange(0, ROWS))[:, None]
    a, rank, _ = _entry(weights, table, tl.maximum(slot, 0), first_entry + part, SLOT, TABLE)
    rank = tl.where(slot < 0, 0, rank)
    if EARLY:
        if SHORT and IN % ALIGN == 0:
            if not BESIDE:
                _prefetch(a, rank * IN, share, SPLITS)
            if FETCH_B:
                width = tl.where(part == 0, W0, tl.where(part == 1, W1, W2))
                _prefetch(a + rank * IN, tl.minimum(rank, RANKS) * width, share, SPLITS)
        if not BESIDE:
            gdc_wait()
        gdc_launch_dependents()
    split = share if SHORT else 0
    low += ((tile * PARTS + part) * SPLITS + split).to(tl.int64) * (MAX_RANK * ROWS)
    low += tl.arange(0, ROWS)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
    x += rows.to(tl.int64) * IN
    for first in range(0 if SHORT else share * RANKS, rank, RANKS if SHORT else MAX_RANK):
        ranks = first + tl.arange(0, RANKS)[:, None]
        total = tl.zeros([ROWS, RANKS], tl.float32)
        for chunk in range(1 if SHORT else (IN + CHUNK - 1) // CHUNK):
            inner = (split + chunk) * CHUNK + tl.arange(0, CHUNK)[None, :]
            a_tile = tl.load(a + ranks * IN + inner, (ranks < rank) & (inner < IN), 0.0)
            x_tile = tl.load(x + inner, (rows >= 0) & (inner < IN), 0.0, cache_modifier=".cg")
            # Triton would move a plain addition into the product, and so change the order.
            total = tl.fma(tl.dot(x_tile, a_tile.T, input_precision="ieee"), 1.0, total)
        tl.store(low + first * ROWS, total, rows >= 0)
    if EARLY and BESIDE and tile == 0 and tl.program_id(0) == 0:
        gdc_wait()


@triton.jit(do_not_specialize=["first_entry"])
def _expand(
    out: tl.tensor, low: tl.tensor, tiles: tl.tensor, weights: tl.tensor, table: tl.tensor, first_entry: tl.tensor,
    SLOT: tl.constexpr, TABLE: tl.constexpr, IN: tl.constexpr, W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr,
    PARTS: tl.constexpr, MAX_RANK: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile, and a strip of one projection's outputs."""
    strip, tile = tl.program_id(0), tl.program_id(1)
    second: tl.constexpr = (W0 + STRIP - 1) // STRIP
    third: tl.constexpr = second + (W1 + STRIP - 1) // STRIP
    part = (strip >= second).to(tl.int32) + (strip >= third).to(tl.int32)
    strip -= (part > 0) * second + (part > 1) * (third - second)
    # Spelt with products, from which the compiler sees the alignment.
    width = W0 + (part > 0) * (W1 - W0) + (part > 1) * (W2 - W1)
    columns = strip * STRIP + tl.arange(0, STRIP)[None, :]
    slot = tl.load(tiles + tile * (1 + ROWS))
    rows = tl.load(tiles + tile * (1 + ROWS) + 1 + tl.arange(0, ROWS))[:, None]
    a, rank, scale = _entry(weights, table, tl.maximum(slot, 0), first_entry + part, SLOT, TABLE)
    b = a + rank * IN + columns
    ranks = tl.arange(0, RANKS)[:, None]
    rank = tl.where(slot < 0, 0, rank)
    b_tile = tl.load(b + ranks * width, (ranks < rank) & (columns < width), 0.0, eviction_policy="evict_first")
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    if rank > 0:
        out += rows.to(tl.int64) * (W0 + W1 + W2) + (part > 0) * W0 + (part > 1) * W1 + columns
        inside = (rows >= 0) & (columns < width)
        base = tl.load(out, inside)
        low += (tile * PARTS + part).to(tl.int64) * (SPLITS * MAX_RANK * ROWS)
        low += tl.arange(0, ROWS)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
        added = tl.dot(
            _summed(low, rows, scale, SPLITS, MAX_RANK * ROWS).to(b_tile.dtype), b_tile, input_precision="ieee"
        )
        for first in tl.range(RANKS, rank, RANKS, num_stages=1):
            more = tl.load(b + (first + ranks) * width, (first + ranks < rank) & (columns < width), 0.0)
            summed = _summed(low + first * ROWS, rows, scale, SPLITS, MAX_RANK * ROWS)
            added = tl.dot(summed.to(more.dtype), more, added, input_precision="ieee")
        tl.store(out, tl.fma(added, 1.0, base.to(tl.float32)), inside)


@triton.jit
def _summed(low: tl.tensor, rows: tl.tensor, scale: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(low, rows >= 0, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(low + split * STRIDE, rows >= 0, 0.0)
    return total * scale


def adapt(x: Tensor, product: Callable[[], Tensor], work: LoraWork, site: Site) -> Tensor:
    slots, (tiles, words), parts = work.slots, work.tiles.shape, len(site.widths)
    x, inputs, rows, early = x.contiguous(), x.shape[1], words - 1, launches_early(x)
    short, max_rank = rows == lora.SHORT_TILE_ROWS, triton.cdiv(slots.max_rank, RANKS.value) * RANKS.value
    chunk = min(CHUNK * 2 // x.itemsize, max(16, triton.next_power_of_2(inputs)))
    splits = triton.cdiv(inputs, chunk) if short else 1
    low = x.new_empty(tiles * parts * splits * max_rank * rows, dtype=torch.float32)
    shared = (
        low, work.tiles, slots.weights, slots.table, site.first_entry, slots.weights.stride(0), slots.table.stride(0),
        inputs, *(*site.widths, 0, 0)[:3], parts, max_rank, rows,
    )  # fmt: skip

    def shrink(beside: bool, early: bool = early) -> None:
        _shrink[parts * (splits if short else max_rank // RANKS.value), tiles](
            x, *shared, chunk, splits, short, early, beside, FETCH_B, launch_pdl=early, num_stages=1 if short else LONG_STAGES,
            num_warps=WARPS,
        )  # fmt: skip

    if ORDER == "beside" and len(x) <= 64:
        out = product()
        shrink(True)
    elif ORDER == "side":
        SIDE.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(SIDE):
            shrink(False)
        out = product()
        torch.cuda.current_stream().wait_stream(SIDE)
    else:
        shrink(False)
        out = product()
    strip = LONG_STRIP if not short else WIDE_STRIP if out.shape[1] > 8192 else STRIP
    _expand[sum(triton.cdiv(width, strip) for width in site.widths), tiles](
        out, *shared, strip, splits, early, launch_pdl=early
    )
    return out
