"""Adapters on a GPU, in two launches a layer: *shrink* computes x @ A.T, and *expand* adds its product with B.

Both walk an adapter's own rank, 16 at a time. Shrink cuts the inputs into chunks of a fixed size, and the chunks' sums
are added in order. In a short step each chunk has a program, since a few rows would not fill the GPU otherwise, and
expand adds them up. In a long step one program takes them all. The bits are the same.

With a few rows on Hopper, both run *beside* the base layer's product, and only the last addition waits for it. A kernel
may start once every program of the one before has called `gdc_launch_dependents`, and `gdc_wait` waits for that one's
end. So the product lets shrink start once x is whole, shrink lets expand start once its sums are stored, and shrink
does not end before the product does.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels import lora
from baton.kernels.linear_triton import launches_early, tile_rows
from baton.kernels.lora import LoraWork, Site

ALIGN = tl.constexpr(lora.ALIGN)
ENTRY_WORDS = tl.constexpr(lora.ENTRY_WORDS)
RANKS = tl.constexpr(16)
CHUNK_BYTES = 1024
STRIP = tl.constexpr(256)
# All of expand's programs should fit on the GPU beside the product's, so in a wide layer each takes several strips.
WIDE_OUTPUTS, WIDE_STRIPS = 8192, 4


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
    SLOT: tl.constexpr, TABLE: tl.constexpr, IN: tl.constexpr, PARTS: tl.constexpr, MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, EARLY: tl.constexpr, BESIDE: tl.constexpr,
    CHUNK: tl.constexpr, SHORT: tl.constexpr,
) -> None:  # fmt: skip
    """Fills low [tiles, PARTS, SPLITS, MAX_RANK / RANKS, ROWS, RANKS], at the tiles' rows and ranks alone."""
    part, share, tile = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS, tl.program_id(1)
    slot = tl.load(tiles + tile * (1 + ROWS))
    rows = tl.load(tiles + tile * (1 + ROWS) + 1 + tl.arange(0, ROWS))[:, None]
    a, rank, _ = _entry(weights, table, tl.maximum(slot, 0), first_entry + part, SLOT, TABLE)
    rank = tl.where(slot < 0, 0, rank)
    if EARLY and not BESIDE:
        if SHORT and IN % ALIGN == 0:
            _prefetch(a, rank * IN, share, SPLITS)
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
    if BESIDE:
        # The signal orders no memory, and any one thread gives it for the whole program.
        tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        gdc_launch_dependents()
        _outlast_the_kernel_before()


@triton.jit
def _outlast_the_kernel_before() -> None:
    """The next kernel waits for this one alone. One program is enough, and the others make room."""
    if tl.program_id(0) == 0 and tl.program_id(1) == 0:
        gdc_wait()


@triton.jit(do_not_specialize=["first_entry"])
def _expand(
    out: tl.tensor, low: tl.tensor, tiles: tl.tensor, weights: tl.tensor, table: tl.tensor, first_entry: tl.tensor,
    SLOT: tl.constexpr, TABLE: tl.constexpr, IN: tl.constexpr, PARTS: tl.constexpr, MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, EARLY: tl.constexpr, BESIDE: tl.constexpr,
    W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile, and a span of STRIPS strips of one projection's outputs."""
    span, tile = tl.program_id(0), tl.program_id(1)
    second: tl.constexpr = (W0 + STRIPS * STRIP - 1) // (STRIPS * STRIP)
    third: tl.constexpr = second + (W1 + STRIPS * STRIP - 1) // (STRIPS * STRIP)
    part = (span >= second).to(tl.int32) + (span >= third).to(tl.int32)
    span -= (part > 0) * second + (part > 1) * (third - second)
    # Spelt with products, from which the compiler sees the alignment.
    width = W0 + (part > 0) * (W1 - W0) + (part > 1) * (W2 - W1)
    columns = span * (STRIPS * STRIP) + tl.arange(0, STRIP)[None, :]
    slot = tl.load(tiles + tile * (1 + ROWS))
    rows = tl.load(tiles + tile * (1 + ROWS) + 1 + tl.arange(0, ROWS))[:, None]
    a, rank, scale = _entry(weights, table, tl.maximum(slot, 0), first_entry + part, SLOT, TABLE)
    if slot < 0 or rank == 0:
        if EARLY:
            _outlast_the_kernel_before()
        return
    ranks = tl.arange(0, RANKS)[:, None]
    b = a + rank * IN + ranks * width + columns
    b_tiles = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(STRIPS):
        inside = (ranks < rank) & (columns + i * STRIP < width)
        b_tiles += (tl.load(b + i * STRIP, inside, 0.0, eviction_policy="evict_first"),)
    if EARLY and not BESIDE:
        gdc_wait()
        gdc_launch_dependents()
    low += (tile * PARTS + part).to(tl.int64) * (SPLITS * MAX_RANK * ROWS)
    low += tl.arange(0, ROWS)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
    summed = _summed(low, rows, scale, SPLITS, MAX_RANK * ROWS).to(out.dtype.element_ty)
    changes = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(STRIPS):
        # The transpose, so that a few rows take the narrow side of the tensor cores' tile.
        change = tl.dot(b_tiles[i].T, summed.T, input_precision="ieee")
        for first in tl.range(RANKS, rank, RANKS, num_stages=1):
            more = tl.load(b + first * width + i * STRIP, (first + ranks < rank) & (columns + i * STRIP < width), 0.0)
            further = _summed(low + first * ROWS, rows, scale, SPLITS, MAX_RANK * ROWS).to(more.dtype)
            change = tl.dot(more.T, further.T, change, input_precision="ieee")
        changes += (change.T.to(summed.dtype),)
    if BESIDE:
        gdc_wait()
        gdc_launch_dependents()
    out += rows.to(tl.int64) * (W0 + W1 + W2) + (part > 0) * W0 + (part > 1) * W1 + columns
    for i in tl.static_range(STRIPS):
        inside = (rows >= 0) & (columns + i * STRIP < width)
        if BESIDE:  # the same bits, with no wait for a load
            tl.atomic_add(out + i * STRIP, changes[i], inside, sem="relaxed")
        else:
            tl.store(out + i * STRIP, tl.load(out + i * STRIP, inside) + changes[i], inside)


@triton.jit
def _summed(low: tl.tensor, rows: tl.tensor, scale: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(low, rows >= 0, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        total += tl.load(low + split * STRIDE, rows >= 0, 0.0, cache_modifier=".cg")
    return total * scale


def adapt(x: Tensor, product: Callable[[], Tensor], work: LoraWork, site: Site) -> Tensor:
    slots, (tiles, words), parts = work.slots, work.tiles.shape, len(site.widths)
    x, inputs, rows, early = x.contiguous(), x.shape[1], words - 1, launches_early(x)
    short, max_rank = rows <= lora.SHORT_TILE_ROWS, triton.cdiv(slots.max_rank, RANKS.value) * RANKS.value
    # Only Baton's own products are known to wait for x before they let the next kernel start.
    beside = early and x.itemsize == 2 and len(x) <= max(tile_rows(x))
    chunk = min(CHUNK_BYTES // x.itemsize, max(16, triton.next_power_of_2(inputs)))
    splits = triton.cdiv(inputs, chunk) if short else 1
    strips = WIDE_STRIPS if beside and sum(site.widths) > WIDE_OUTPUTS else 1
    # Made before the product, so that it shares no memory with what that still reads.
    low = x.new_empty(tiles * parts * splits * max_rank * rows, dtype=torch.float32)
    shared = (
        low, work.tiles, slots.weights, slots.table, site.first_entry, slots.weights.stride(0), slots.table.stride(0),
        inputs, parts, max_rank, rows, splits, early, beside,
    )  # fmt: skip
    if beside:
        out = product()
    _shrink[parts * (splits if short else max_rank // RANKS.value), tiles](
        x, *shared, chunk, short, launch_pdl=early, num_warps=2 if beside else 4, num_stages=1 if short else 3
    )
    if not beside:
        out = product()
    _expand[sum(triton.cdiv(width, strips * STRIP.value) for width in site.widths), tiles](
        out, *shared, *(*site.widths, 0, 0)[:3], strips, launch_pdl=early
    )
    return out
