"""Adapters in float32 on the CPU. A task is one tile and one projection; every sum's order follows from its length."""

import numpy as np

from baton.kernels.lora import ALIGN
from baton.kernels.threads_cpu import parallel
from baton.kernels.vectors_cpu import (
    LANES,
    Array,
    fill,
    inlined,
    kernel,
    load,
    multiply_add,
    repeat,
    store,
    store_totals,
)

# Ranks, and vectors of outputs, whose sums are in registers at once.
GROUP = 4


@inlined
def _shrink(x: Array, rows: Array, a: Array, rank: int, low: Array) -> None:
    """low = x[rows] @ a.T. A last, short group repeats the last rank into columns that nothing reads."""
    inputs = x.shape[1]
    whole = inputs // LANES * LANES
    for first in range(0, rank, GROUP):
        at0, at1 = first * inputs, min(first + 1, rank - 1) * inputs
        at2, at3 = min(first + 2, rank - 1) * inputs, min(first + 3, rank - 1) * inputs
        for index in range(len(rows)):
            at = rows[index] * inputs
            s0 = s1 = s2 = s3 = fill(np.float32(0))
            for i in range(0, whole, LANES):
                values = load(x, at + i)
                s0, s1 = multiply_add(values, load(a, at0 + i), s0), multiply_add(values, load(a, at1 + i), s1)
                s2, s3 = multiply_add(values, load(a, at2 + i), s2), multiply_add(values, load(a, at3 + i), s3)
            store_totals(low, index * low.shape[1] + first, s0, s1, s2, s3)
    for i in range(whole, inputs):
        for index in range(len(rows)):
            for r in range(rank):
                low[index, r] += x[rows[index], i] * a[r * inputs + i]


@inlined
def _expand(low: Array, rows: Array, b: Array, rank: int, out: Array, column: int, width: int) -> None:
    """out[rows, column : column + width] += low @ b"""
    whole = width // (GROUP * LANES) * GROUP * LANES
    for first in range(0, whole, GROUP * LANES):
        for index in range(len(rows)):
            at = rows[index] * out.shape[1] + column + first
            s0, s1, s2, s3 = load(out, at), load(out, at + LANES), load(out, at + 2 * LANES), load(out, at + 3 * LANES)
            for r in range(rank):
                value, i = repeat(low, index * low.shape[1] + r), r * width + first
                s0, s1 = multiply_add(value, load(b, i), s0), multiply_add(value, load(b, i + LANES), s1)
                s2 = multiply_add(value, load(b, i + 2 * LANES), s2)
                s3 = multiply_add(value, load(b, i + 3 * LANES), s3)
            for vector, total in enumerate((s0, s1, s2, s3)):
                store(out, at + vector * LANES, total)
    for index in range(len(rows) if whole < width else 0):
        own = out[rows[index], column:]
        for r in range(rank):
            for i in range(whole, width):  # fused as above, so that the width does not change an output's bits
                own[i] = multiply_add(low[index, r], b[r * width + i], own[i])


@parallel
def _task(
    task: int, x: Array, out: Array, tiles: Array, weights: Array, table: Array, entry: int, widths: Array
) -> None:
    tile, part = tiles[task // len(widths)], task % len(widths)
    start, rank, scale_bits = table[tile[0], entry + part]
    if tile[0] < 0 or rank == 0:
        return
    count, column = 1, 0
    while count + 1 < len(tile) and tile[count + 1] >= 0:
        count += 1
    for before in range(part):
        column += widths[before]
    rows, a, scale = tile[1 : 1 + count], weights[tile[0], start * ALIGN :], np.int32(scale_bits).view(np.float32)
    low = np.empty((count, rank + GROUP), np.float32)
    _shrink(x, rows, a, rank, low)
    for index in range(count):
        for r in range(rank):
            low[index, r] *= scale
    _expand(low, rows, a[rank * x.shape[1] :], rank, out, column, widths[part])


@kernel("void(f4[:, ::1], f4[:, ::1], i4[:, ::1], f4[:, ::1], i4[:, :, ::1], intp, intp[::1], intp)")
def add(
    x: Array, out: Array, tiles: Array, weights: Array, table: Array, entry: int, widths: Array, threads: int
) -> None:
    _task(len(tiles) * len(widths), threads, (x, out, tiles, weights, table, entry, widths))
