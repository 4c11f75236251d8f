"""A matrix product for a few rows, where the only cost is reading the weights once.

Each program takes a narrow strip of outputs, so that even a small layer fills the GPU, and sums the whole inner
dimension in order. That is also the order of cuBLASLt without split-K, so the two agree bit for bit, whatever the tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# A strip this wide fills the fixed side of Hopper's tensor-core tile, so such a program computes the transpose.
WIDE_STRIP = tl.constexpr(64)
# A layer with this many outputs has wide strips for half of the GPU.
NARROW_OUTPUTS = 4096
# The inputs of each weight row that are fetched while the kernel before still runs, and those in a cache line.
AHEAD = tl.constexpr(512)
LINE = tl.constexpr(64)
# The interpreter runs no assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    rows: int
    strip: int
    step: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    if EARLY:
        starts = tl.minimum(outputs, OUT - 1).to(tl.int64)[:, None] * IN
        lines = weight + starts + tl.minimum(tl.arange(0, AHEAD // LINE) * LINE, IN - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
        gdc_wait()
        gdc_launch_dependents()
    inner = tl.arange(0, STEP)[None, :]
    x += row * IN + inner
    weight += outputs.to(tl.int64)[:, None] * IN + inner
    acc = tl.zeros([STRIP, ROWS] if STRIP == WIDE_STRIP else [ROWS, STRIP], tl.float32)
    for first in range(0, IN, STEP):
        inside = inner < IN - first
        x_tile = tl.load(x + first, (row < rows) & inside, 0.0)
        weight_tile = tl.load(weight + first, (outputs < OUT)[:, None] & inside, 0.0, eviction_policy="evict_first")
        acc = tl.dot(weight_tile, x_tile.T, acc) if STRIP == WIDE_STRIP else tl.dot(x_tile, weight_tile.T, acc)
    if STRIP == WIDE_STRIP:
        acc = acc.T
    if bias is not None:
        # Triton would move a plain addition into a short product, and so add the bias first and not last.
        acc = tl.fma(acc, 1.0, tl.load(bias + outputs, outputs < OUT).to(tl.float32)[None, :])
    tl.store(out + row * OUT + outputs[None, :], acc, (row < rows) & (outputs < OUT)[None, :])


def launches_early(tensor: torch.Tensor) -> bool:
    """From Hopper on, a kernel may launch before the last one has ended, if it calls `gdc_wait` before any access."""
    return tensor.is_cuda and torch.cuda.get_device_properties(tensor.device).major >= 9


def tile_rows(weight: torch.Tensor) -> tuple[int, ...]:
    """The sizes of tile with which this kernel beats cuBLAS. The larger ones need an H100's shared memory."""
    return (16, 32, 64) if torch.cuda.get_device_properties(weight.device).major == 9 else (16,)


def choose_tile(rows: int, outputs: int) -> Tile:
    """Every strip reads all of x, so more rows need wider strips. Fewer strips must each keep more on the way."""
    if rows <= 16:
        return Tile(16, 16, 512, 2, 3)
    if rows <= 32:
        return Tile(32, 64, 128, 4, 6)
    if outputs <= NARROW_OUTPUTS:
        return Tile(64, 32, 128, 4, 8)
    return Tile(64, 64, 128, 4, 6 if outputs <= 2 * NARROW_OUTPUTS else 3)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """All are contiguous and of one 16-bit dtype, and x's rows fit the largest of `tile_rows`."""
    out_features, in_features = weight.shape
    out = x.new_empty(len(x), out_features)
    tile, early = choose_tile(len(x), out_features), launches_early(x)
    _linear_kernel[(triton.cdiv(out_features, tile.strip),)](
        x, weight, bias, out, len(x), out_features, in_features, tile.rows, tile.strip, tile.step, early,
        launch_pdl=early, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
