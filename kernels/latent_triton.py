"""Absorbed queries attend to paged latents: splits of decode rows, blocks of a chunk's tokens, and the splits' fold.

A tile of latents is read once, for the scores and for the values. Both products are transposed, with the queries as
columns: there are few of them, and so the latents fill the fixed side of Hopper's tensor-core tile from shared memory.
A result is as wide as its absorbed query, and takes its place.

EXACT rounds as in `attention_triton.py`: fixed tiles, in fixed segments, folded from first to last.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import attention_work, latent_work
from baton.kernels.attention_triton import (
    BLOCK_WORDS,
    FIRST_SEGMENT_TOKENS,
    HEADER_WORDS,
    NO_PEAK,
    SPLIT_WORDS,
    next_segment,
)
from baton.kernels.attention_work import Geometry, Tile
from baton.kernels.latent import LatentLayer, Queries
from baton.kernels.latent_heads_triton import await_inputs, load_weights, padded, to_values
from baton.kernels.latent_work import LatentWork
from baton.kernels.linear_triton import LINE, launches_early

FOLD_WORDS = tl.constexpr(latent_work.FOLD_WORDS)
MOST_SPLITS = tl.constexpr(attention_work.MOST_SPLITS)
FOLD_STRIP = tl.constexpr(16)
# Up to this many rows, the fold applies the values' weights too, which saves a launch but reads them for each row.
FEW_ROWS = 4


@triton.jit
def _empty(DIMS: tl.constexpr, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax in progress: each query's peak score, total weight and weighted sum of latents."""
    peak = tl.full([QUERIES], NO_PEAK, tl.float32)
    return peak, tl.zeros([QUERIES], tl.float32), tl.zeros([DIMS, QUERIES], tl.float32)


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor, next_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, tl.fma(next_total, new, total * old), tl.fma(next_acc, new[None, :], acc * old[None, :])


@triton.jit
def _pages(table: tl.tensor, keys: tl.tensor, end: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.load(table + keys.to(tl.uint32) // PAGE, keys < end, 0)


@triton.jit
def _prefetch(
    cache: tl.tensor, table: tl.tensor, keys: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Starts these keys' latents on their way into the L2 cache. Any key from `end` on stands for the last."""
    keys = tl.minimum(keys, end - 1).to(tl.uint32)
    starts = (tl.load(table + keys // PAGE).to(tl.int64) * PAGE + keys % PAGE) * WIDTH
    lines = cache + starts[:, None] + tl.minimum(tl.arange(0, 16) * LINE, WIDTH - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def _attend_keys(
    absorbed: tl.tensor, rotated: tl.tensor, real: tl.tensor, positions: tl.tensor, cache: tl.tensor, table: tl.tensor,
    start: tl.tensor, end: tl.tensor, scale: tl.tensor,
    RANK: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr, SEGMENTS: tl.constexpr, EARLY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`absorbed` and `rotated` point at each query's two parts. They attend to keys `start` up to `end`."""
    QUERIES: tl.constexpr = real.shape[0]
    dims, rope_dims, lanes = tl.arange(0, DIMS)[None, :], tl.arange(0, ROPE_DIMS)[None, :], tl.arange(0, KEYS)
    # Page numbers are read a tile ahead, which leaves every pipeline stage to the latents.
    pages = _pages(table, start + lanes, end, PAGE)
    if EARLY:
        _prefetch(cache, table, start + lanes, end, PAGE, RANK + ROPE)
    await_inputs(EARLY)
    q = tl.load(absorbed[:, None] + dims, real[:, None] & (dims < RANK), 0.0)
    q_rope = tl.load(rotated[:, None] + rope_dims, real[:, None] & (rope_dims < ROPE), 0.0)
    if cache.dtype.element_ty.is_fp8() and q.dtype.is_bf16():
        q, q_rope = q.to(tl.float16), q_rope.to(tl.float16)  # a GPU widens FP8 to this in one instruction
    peak, total, acc = _empty(DIMS, QUERIES)
    done_peak, done_total, done_acc = _empty(DIMS, QUERIES)
    segment_end, segment_tokens = FIRST_SEGMENT_TOKENS, FIRST_SEGMENT_TOKENS
    for first in range(start, end, KEYS):
        keys = first + lanes
        stored = cache + ((pages.to(tl.int64) * PAGE + keys.to(tl.uint32) % PAGE) * (RANK + ROPE))[:, None]
        pages = _pages(table, keys + KEYS, end, PAGE)
        latents = tl.load(stored + dims, (keys < end)[:, None] & (dims < RANK), 0.0).to(q.dtype)
        k_rope = tl.load(stored + RANK + rope_dims, (keys < end)[:, None] & (rope_dims < ROPE), 0.0).to(q.dtype)
        if EARLY:  # with two stages, the next tile's copy starts only once this one has been used
            _prefetch(cache, table, keys + KEYS, end, PAGE, RANK + ROPE)
        if SEGMENTS:  # noqa: SIM102
            if first == segment_end:
                done_peak, done_total, done_acc = _fold(done_peak, done_total, done_acc, peak, total, acc)
                peak, total, acc = _empty(DIMS, QUERIES)
                segment_end, segment_tokens = next_segment(segment_end, segment_tokens)
        scores = tl.dot(latents, q.T, tl.dot(k_rope, q_rope.T, input_precision="ieee"), input_precision="ieee")
        scores = tl.where(keys[:, None] <= positions[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0) * scale)
        weights, decay = tl.exp2(tl.fma(scores, scale, -new_peak[None, :])), tl.exp2(peak - new_peak)
        peak, total = new_peak, tl.fma(total, decay, tl.sum(weights, 0))
        acc = tl.dot(latents.T, weights.to(q.dtype), acc * decay[None, :], input_precision="ieee")
    if SEGMENTS:
        peak, total, acc = _fold(done_peak, done_total, done_acc, peak, total, acc)
    return peak, total, acc


@triton.jit
def _block_kernel(
    absorbed: tl.tensor, rotated: tl.tensor, cache: tl.tensor, words: tl.tensor, q_stride: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, RANK: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid may have more blocks than the batch, so that a graph's grid serves any batch."""
    index, group = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    block = words + HEADER_WORDS + tl.load(words) * SPLIT_WORDS + index * BLOCK_WORDS
    if index >= tl.load(words + 1):
        return
    row, position, table, tokens = tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)
    token, heads = tl.arange(0, QUERIES) // GROUP, group * GROUP + tl.arange(0, QUERIES) % GROUP
    rows, real, end = (row + token).to(tl.int64), token < tokens, position + tokens
    own = absorbed + (rows * HEADS + heads) * RANK
    _, total, acc = _attend_keys(
        own, rotated + rows * q_stride + heads * (NOPE + ROPE) + NOPE, real, tl.minimum(position + token, end - 1),
        cache, words + table, 0, end, scale, RANK, ROPE, PAGE, KEYS, DIMS, ROPE_DIMS, EXACT, False,
    )  # fmt: skip
    dims = tl.arange(0, DIMS)[:, None]
    tl.store(own[None, :] + dims, acc * (1 / total)[None, :], real[None, :] & (dims < RANK))


@triton.jit
def _split_kernel(
    absorbed: tl.tensor, rotated: tl.tensor, cache: tl.tensor, words: tl.tensor, q_stride: tl.tensor, scale: tl.tensor,
    sums: tl.tensor, stats: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, RANK: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Programs stride over the splits, so any grid serves any batch."""
    GROUPS: tl.constexpr = HEADS // GROUP
    real, dims = tl.arange(0, QUERIES) < GROUP, tl.arange(0, DIMS)[:, None]
    for item in range(tl.program_id(0), tl.load(words) * GROUPS, tl.num_programs(0)):
        split, heads = (
            words + HEADER_WORDS + item // GROUPS * SPLIT_WORDS,
            item % GROUPS * GROUP + tl.arange(0, QUERIES),
        )
        row, position, table = tl.load(split).to(tl.int64), tl.load(split + 1), tl.load(split + 2)
        at = (tl.load(split + 8) + tl.load(split + 3)).to(tl.int64) * HEADS + heads
        peak, total, acc = _attend_keys(
            absorbed + (row * HEADS + heads) * RANK, rotated + row * q_stride + heads * (NOPE + ROPE) + NOPE, real,
            tl.full([QUERIES], position, tl.int32), cache, words + table, tl.load(split + 6), tl.load(split + 7), scale,
            RANK, ROPE, PAGE, KEYS, DIMS, ROPE_DIMS, False, EARLY,
        )  # fmt: skip
        tl.store(stats + 2 * at, peak, real)
        tl.store(stats + 2 * at + 1, total, real)
        tl.store(sums + at[None, :] * DIMS + dims, acc, real[None, :])
    await_inputs(EARLY)  # or an idle grid would end, and release the next kernel, before the last one has


@triton.jit
def _fold_in_order(
    sums: tl.tensor, stats: tl.tensor, first: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    peak, total, acc = _empty(DIMS, 1)
    for index in range(count):
        at = first + index * HEADS + tl.arange(0, 1)
        next_acc = tl.load(sums + at[None, :] * DIMS + tl.arange(0, DIMS)[:, None])
        peak, total, acc = _fold(peak, total, acc, tl.load(stats + 2 * at), tl.load(stats + 2 * at + 1), next_acc)
    return tl.reshape(acc * (1 / total)[None, :], [DIMS])


@triton.jit
def _fold_at_once(
    sums: tl.tensor, stats: tl.tensor, first: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    at, real = first + tl.arange(0, MOST_SPLITS) * HEADS, tl.arange(0, MOST_SPLITS) < count
    partials = tl.load(sums + at[:, None] * DIMS + tl.arange(0, DIMS)[None, :], real[:, None], 0.0)
    peaks, totals = tl.load(stats + 2 * at, real, NO_PEAK), tl.load(stats + 2 * at + 1, real, 0.0)
    weights = tl.exp2(peaks - tl.max(peaks))
    return tl.sum(partials * weights[:, None], 0) * (1 / tl.sum(weights * totals))


@triton.jit
def _fold_kernel(
    folds: tl.tensor, sums: tl.tensor, stats: tl.tensor, out: tl.tensor, expansion: tl.tensor | None,
    scales: tl.tensor | None, HEADS: tl.constexpr, NOPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr,
    DIMS: tl.constexpr, EXACT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row. With `expansion`, it stores a strip of the head's value and not its mix of latents."""
    dtype = out.dtype.element_ty
    entry, head, dims = folds + tl.program_id(0) * FOLD_WORDS, tl.program_id(1), tl.arange(0, DIMS)
    row, first, count = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64) * HEADS + head, tl.load(entry + 2)
    if expansion is not None:
        outputs = tl.program_id(2) * FOLD_STRIP + tl.arange(0, FOLD_STRIP)
        lines = head * (NOPE + VALUE) + NOPE + outputs
        weights = load_weights(expansion, scales, lines, outputs < VALUE, dims, RANK, dtype)
    await_inputs(EARLY)
    if count > 0:
        if EXACT:
            mixed = _fold_in_order(sums, stats, first, count, HEADS, DIMS)
        else:
            mixed = _fold_at_once(sums, stats, first, count, HEADS, DIMS)
        if expansion is None:
            tl.store(out + (row * HEADS + head) * RANK + dims, mixed, dims < RANK)
        else:
            values = tl.sum(weights.to(tl.float32) * mixed[None, :], 1)
            tl.store(out + (row * HEADS + head) * VALUE + outputs, values, outputs < VALUE)


def attend(
    queries: Queries, layer: LatentLayer, cache: Tensor, geometry: Geometry, work: LatentWork, out: Tensor
) -> None:
    """Fills the rows of `out` that the plan has split or put in blocks, and may spoil any other."""
    (rotated, absorbed), plan, heads = queries, work.plan.absorbed, geometry.heads
    dims, early = padded(layer.rank), launches_early(out)
    arguments = absorbed, rotated, cache, work.words, rotated.stride(0), layer.softmax_scale * math.log2(math.e)

    def options(tile: Tile) -> dict[str, int | None]:
        sizes = {"HEADS": heads, "GROUP": work.plan.group, "NOPE": layer.nope, "ROPE": layer.rope, "RANK": layer.rank}
        tiling = {"QUERIES": tile.queries, "KEYS": tile.keys, "DIMS": dims, "ROPE_DIMS": padded(layer.rope)}
        launch = {
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "maxnreg": tile.registers,
            "enable_fp_fusion": False,
        }
        return {"PAGE": geometry.page_size, **sizes, **tiling, **launch}

    if plan.blocks:
        grid = (plan.blocks * heads // work.plan.group,)
        _block_kernel[grid](*arguments, EXACT=geometry.exact, **options(plan.block_tile))
    fused = len(absorbed) <= FEW_ROWS and not plan.blocks and not geometry.exact
    if plan.split_programs:
        sums = torch.empty(plan.partials, heads, dims, dtype=torch.float32, device=out.device)
        stats = torch.empty(plan.partials, heads, 2, dtype=torch.float32, device=out.device)
        _split_kernel[(plan.split_programs,)](
            *arguments, sums, stats, EARLY=early, launch_pdl=early, **options(plan.split_tile)
        )
        strips = triton.cdiv(layer.value_dim, FOLD_STRIP.value) if fused else 1
        _fold_kernel[len(work.folds) // FOLD_WORDS.value, heads, strips](
            work.folds, sums, stats, *((out, layer.expansion, layer.scales) if fused else (absorbed, None, None)),
            heads, layer.nope, layer.value_dim, layer.rank, dims, geometry.exact, early,
            launch_pdl=early, num_warps=8, enable_fp_fusion=False,
        )  # fmt: skip
    if not fused:
        to_values(absorbed, layer, out)
