"""Paged attention in Triton: one kernel for splits of decode rows, one for blocks of prefill tokens.

A program takes one KV head with all the query heads that share it, so keys and values are read once for the group.
`attention_work.py` has the layout of the work lists.

Both kernels run the same loop, `_attend_keys`. With EXACT they also round alike: tiles and segments lie at fixed
positions, each segment is a softmax of its own, and segments are folded from first to last. Keys that a query cannot
see change none of its bits. Implicit FMA is off, since the compiler could contract the two kernels differently.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from baton.kernels import attention_work
from baton.kernels.attention_work import Geometry, GpuWork, Tile
from baton.kernels.linear_triton import INTERPRETED, launches_early

HEADER_WORDS = tl.constexpr(attention_work.HEADER_WORDS)
SPLIT_WORDS = tl.constexpr(attention_work.SPLIT_WORDS)
BLOCK_WORDS = tl.constexpr(attention_work.BLOCK_WORDS)
FIRST_SEGMENT_TOKENS = tl.constexpr(attention_work.FIRST_SEGMENT_TOKENS)
SEGMENT_GROWTH = tl.constexpr(attention_work.SEGMENT_GROWTH)
# The peak of a softmax over no keys. Finite, because -inf minus -inf is NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _empty(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax in progress: each query's peak score, total weight and weighted sum of values."""
    peak = tl.full([QUERIES], NO_PEAK, tl.float32)
    return peak, tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIMS], tl.float32)


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor, next_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, tl.fma(next_total, new, total * old), tl.fma(next_acc, new[:, None], acc * old[:, None])


@triton.jit
def _load_tile(pointers: tl.tensor, written: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    tile = tl.load(pointers, written, 0.0).to(dtype)
    if EXACT and pointers.dtype.element_ty.is_fp8() and dtype.primitive_bitwidth == 16 and not INTERPRETED:
        # Triton permutes the terms of a small product if it can trace them to bytes, and so sums in another order.
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)
    return tile


@triton.jit
def _attend_keys(
    q: tl.tensor, positions: tl.tensor, cache: tl.tensor, table: tl.tensor, start: tl.tensor, end: tl.tensor,
    clear_start: tl.tensor, clear_end: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, EXACT: tl.constexpr,
    PREFILL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Attends to keys `start` up to `end`. In prefill, tiles from `clear_start` up to `clear_end` need no mask."""
    QUERIES: tl.constexpr = q.shape[0]
    DIMS: tl.constexpr = q.shape[1]
    if cache.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q = q.to(tl.float16)  # a GPU widens FP8 to this in one instruction, and to bfloat16 in several
    dims, lanes = tl.arange(0, DIMS), tl.arange(0, KEYS)
    peak, total, acc = _empty(QUERIES, DIMS)
    done_peak, done_total, done_acc = _empty(QUERIES, DIMS)
    totals = tl.zeros([QUERIES, 16], tl.float32)
    segment_end, segment_tokens = FIRST_SEGMENT_TOKENS, FIRST_SEGMENT_TOKENS
    if EXACT and PREFILL:
        while segment_end <= start:
            segment_end, segment_tokens = next_segment(segment_end, segment_tokens)
    # Page numbers are read a tile ahead, which leaves every pipeline stage to the keys and values.
    pages = tl.load(table + (start + lanes).to(tl.uint32) // PAGE, start + lanes < end, 0)
    for first in range(start, end, KEYS):
        keys = first + lanes
        offsets = pages.to(tl.int64) * (2 * KV_HEADS * PAGE * HEAD_DIM) + keys.to(tl.uint32) % PAGE * HEAD_DIM
        pages = tl.load(table + (keys + KEYS).to(tl.uint32) // PAGE, keys + KEYS < end, 0)
        pointers = cache + offsets[:, None] + dims[None, :]
        written = (keys < end)[:, None] & (dims < HEAD_DIM)[None, :]
        k = _load_tile(pointers, written, q.dtype, EXACT)
        v = _load_tile(pointers + KV_HEADS * PAGE * HEAD_DIM, written, q.dtype, EXACT)
        if EXACT and PREFILL:  # noqa: SIM102
            if first == segment_end:
                done_peak, done_total, done_acc = _fold(done_peak, done_total, done_acc, peak, tl.max(totals, 1), acc)
                peak, total, acc = _empty(QUERIES, DIMS)
                totals = tl.zeros([QUERIES, 16], tl.float32)
                segment_end, segment_tokens = next_segment(segment_end, segment_tokens)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if not PREFILL or (first < clear_start) | (first + KEYS > clear_end):
            distances = positions[:, None] - keys[None, :]
            scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        rounded = weights.to(v.dtype)
        if EXACT:
            # tl.sum adds in an order that follows the tile's layout; a product with ones has only one order.
            totals = tl.dot(rounded, tl.full([KEYS, 16], 1, v.dtype), totals * decay[:, None], input_precision="ieee")
        else:
            total = tl.fma(total, decay, tl.sum(weights, 1))
        acc = tl.dot(rounded, v, acc * decay[:, None], input_precision="ieee")
    if EXACT:
        total = tl.max(totals, 1)
        if PREFILL:
            peak, total, acc = _fold(done_peak, done_total, done_acc, peak, total, acc)
    return peak, total, acc


@triton.jit
def next_segment(end: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    tokens = tl.where(end >= SEGMENT_GROWTH * tokens, 2 * tokens, tokens)
    return end + tokens, tokens


@triton.jit
def _hand_in(
    sums: tl.tensor, stats: tl.tensor, place: tl.tensor, peak: tl.tensor, total: tl.tensor, acc: tl.tensor,
    arrived: tl.tensor, count: tl.tensor, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the first GROUP queries' partial result, and returns whether it is the last of `count`."""
    heads, dims = tl.arange(0, acc.shape[0]), tl.arange(0, acc.shape[1])
    at = place.to(tl.int64) * GROUP + heads
    tl.store(stats + 2 * at, peak, heads < GROUP)
    tl.store(stats + 2 * at + 1, total, heads < GROUP)
    tl.store(sums + at[:, None] * acc.shape[1] + dims[None, :], acc, (heads < GROUP)[:, None])
    tl.debug_barrier()  # one thread signals for the stores of all
    is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == count - 1
    tl.store(arrived, 0, is_last)  # ready for the next layer
    return is_last


@triton.jit
def _fold_partials(
    sums: tl.tensor, stats: tl.tensor, first: tl.tensor, count: tl.tensor,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, DIMS: tl.constexpr, STRIDE: tl.constexpr, UNROLL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    heads, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)
    peak, total, acc = _empty(QUERIES, DIMS)
    for base in range(0, count, UNROLL):
        for step in tl.static_range(UNROLL):
            at = (first + (base + step) * STRIDE).to(tl.int64) * GROUP + heads
            real = (heads < GROUP) & (base + step < count)
            # Other processors wrote these, so the loads go past this one's L1.
            next_peak = tl.load(stats + 2 * at, real, NO_PEAK, cache_modifier=".cg")
            next_total = tl.load(stats + 2 * at + 1, real, 0.0, cache_modifier=".cg")
            next_acc = tl.load(sums + at[:, None] * DIMS + dims[None, :], real[:, None], 0.0, cache_modifier=".cg")
            peak, total, acc = _fold(peak, total, acc, next_peak, next_total, next_acc)
    return tl.where(heads < GROUP, total, 1.0), acc


@triton.jit(do_not_specialize=["window"])
def _prefill_kernel(
    q_ptr: tl.tensor, cache: tl.tensor, out: tl.tensor, words: tl.tensor, arrivals: tl.tensor, sums: tl.tensor,
    stats: tl.tensor, q_stride: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid may have more blocks than the batch, so that a graph's grid serves any batch."""
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    block = words + HEADER_WORDS + tl.load(words) * SPLIT_WORDS + index * BLOCK_WORDS
    if index >= tl.load(words + 1):
        return
    row, position, table, tokens = tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)
    token, dims = tl.arange(0, QUERIES) // GROUP, tl.arange(0, DIMS)
    rows = (row + token).to(tl.int64)[:, None]
    columns = (kv_head * GROUP + tl.arange(0, QUERIES) % GROUP)[:, None] * HEAD_DIM + dims[None, :]
    real = (token < tokens)[:, None] & (dims < HEAD_DIM)[None, :]
    q = tl.load(q_ptr + rows * q_stride + columns, real, 0.0)
    start, end = tl.maximum(position + 1 - window, 0) // KEYS * KEYS, position + tokens
    first_key, last_key, count = start, end, 1
    if not EXACT:
        part, count, tiles = tl.load(block + 4), tl.load(block + 5), tl.cdiv(end - start, KEYS)
        first_key = start + tiles * part // count * KEYS
        last_key = tl.minimum(start + tiles * (part + 1) // count * KEYS, end)
    peak, total, acc = _attend_keys(
        q, tl.minimum(position + token, end - 1), cache + kv_head * (PAGE * HEAD_DIM), words + table, first_key,
        last_key, end - window, position + 1, window, scale, KV_HEADS, HEAD_DIM, PAGE, KEYS, EXACT, True,
    )  # fmt: skip
    out += rows * (KV_HEADS * GROUP * HEAD_DIM) + columns
    if EXACT or count == 1:
        tl.store(out, acc * (1 / total)[:, None], real)
    else:
        part = tl.load(block + 4, volatile=True)  # again, since the loop has no register to keep it in
        arrived, first = arrivals + tl.load(block + 6) * KV_HEADS + kv_head, tl.load(block + 7) * KV_HEADS + kv_head
        if _hand_in(sums, stats, first + part * KV_HEADS, peak, total, acc, arrived, count, QUERIES):
            folded = _fold_partials(sums, stats, first, count, QUERIES, QUERIES, DIMS, KV_HEADS, 1)
            tl.store(out, folded[1] * (1 / folded[0])[:, None], real)


@triton.jit
def _store_heads(out: tl.tensor, total: tl.tensor, acc: tl.tensor, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr) -> None:
    heads, dims = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    tl.store(out + heads * HEAD_DIM + dims, acc * (1 / total)[:, None], (heads < GROUP) & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["window"])
def _decode_kernel(
    q_ptr: tl.tensor, cache: tl.tensor, out: tl.tensor, words: tl.tensor, arrivals: tl.tensor, sums: tl.tensor,
    stats: tl.tensor, q_stride: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, EXACT: tl.constexpr, FOLD_QUERIES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Programs stride over the splits, so any grid serves any batch. A row's last split to finish folds them all."""
    heads, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)
    for item in range(tl.program_id(0), tl.load(words) * KV_HEADS, tl.num_programs(0)):
        kv_head = item % KV_HEADS
        split = words + HEADER_WORDS + item // KV_HEADS * SPLIT_WORDS
        row, position, table = tl.load(split).to(tl.int64), tl.load(split + 1), tl.load(split + 2)
        index, count, counter = tl.load(split + 3), tl.load(split + 4), tl.load(split + 5)
        start = tl.maximum(position + 1 - window, 0) // KEYS * KEYS
        first_key, end, first_partial = tl.load(split + 6), tl.load(split + 7), tl.load(split + 8) * KV_HEADS + kv_head
        if not EXACT:  # noqa: SIM102
            if start > 0:  # the plan knows no window, so share out what is left
                tiles = tl.cdiv(position + 1 - start, KEYS)
                first_key, end = start + tiles * index // count * KEYS, start + tiles * (index + 1) // count * KEYS
        start = tl.maximum(start, first_key)
        if EARLY:  # no kernel writes the plan
            gdc_wait()
        q_heads = q_ptr + row * q_stride + (kv_head * GROUP + heads)[:, None] * HEAD_DIM
        q = tl.load(q_heads + dims[None, :], (heads < GROUP)[:, None] & (dims < HEAD_DIM)[None, :], 0.0)
        peak, total, acc = _attend_keys(
            q, tl.full([QUERIES], position, tl.int32), cache + kv_head * (PAGE * HEAD_DIM), words + table,
            start, tl.minimum(end, position + 1), 0, 0, window, scale, KV_HEADS, HEAD_DIM, PAGE, KEYS, EXACT, False,
        )  # fmt: skip
        out_heads = out + (row * KV_HEADS + kv_head) * (GROUP * HEAD_DIM)
        if count == 1:
            _store_heads(out_heads, total, acc, GROUP, HEAD_DIM)
        else:
            place, arrived = first_partial + index * KV_HEADS, arrivals + counter * KV_HEADS + kv_head
            if _hand_in(sums, stats, place, peak, total, acc, arrived, count, GROUP):
                folded = _fold_partials(sums, stats, first_partial, count, GROUP, FOLD_QUERIES, DIMS, KV_HEADS, 4)
                _store_heads(out_heads, folded[0], folded[1], GROUP, HEAD_DIM)
    if EARLY:  # or an idle grid would end, and release the next kernel, before the last one has
        gdc_wait()


def attend(
    q: torch.Tensor, cache: torch.Tensor, geometry: Geometry, work: GpuWork, scale: float, window: int
) -> torch.Tensor:
    plan = work.plan
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    dims = max(16, triton.next_power_of_2(geometry.head_dim))
    scalars = (q.stride(0), window, scale * math.log2(math.e))

    def options(tile: Tile) -> dict[str, int | None]:
        return {
            "KV_HEADS": geometry.kv_heads,
            "GROUP": geometry.group,
            "HEAD_DIM": geometry.head_dim,
            "PAGE": geometry.page_size,
            "QUERIES": tile.queries,
            "KEYS": tile.keys,
            "DIMS": dims,
            "EXACT": geometry.exact,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "maxnreg": tile.registers,
            "enable_fp_fusion": False,
        }

    def workspace(queries: int) -> list[torch.Tensor]:
        return [work.arrivals, *(q.new_empty(queries, width, dtype=torch.float32) for width in (dims, 2))]

    if plan.blocks:
        partials = workspace(plan.block_partials * geometry.kv_heads * plan.block_tile.queries)
        _prefill_kernel[(plan.blocks * geometry.kv_heads,)](
            q, cache, out, work.words, *partials, *scalars, **options(plan.block_tile)
        )
    if plan.split_programs:
        early = launches_early(q)
        _decode_kernel[(plan.split_programs,)](
            q, cache, out, work.words, *workspace(plan.partials * geometry.heads), *scalars,
            EARLY=early, launch_pdl=early, FOLD_QUERIES=triton.next_power_of_2(geometry.group),
            **options(plan.split_tile),
        )  # fmt: skip
    return out
