"""Narrow weights on a GPU: a product for a few rows that widens them in registers, and a widening for cuBLAS.

In int4, a *step* of four groups is 64 words of 16 bits, and each group has its own nibble of every word. So a group's
weights come out with a shift and a mask, two at a time. A group's scale and zero share one word of 32 bits.

A layer with few outputs has too few strips to fill the GPU, so each program takes a *share* of a strip's inputs.
An exact layer has one share, and so sums in order, like cuBLASLt.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.linear_triton import INTERPRETED, launches_early
from baton.kernels.narrow import INT4_GROUP, Narrow

# Where this product, or that of `split_linear_triton`, changes its tile.
TILE_ROWS = (8, 16, 32, 64)
NIBBLES = 4
BYTE_STEP = 128
SUM_BLOCK = 512
FEW_OUTPUTS = 8192
# What is fetched of each weight row while the kernel before still runs, in cache lines.
AHEAD_LINES = tl.constexpr(16)
LINE_BYTES = tl.constexpr(128)
# The float whose last bit is worth 1, so that a nibble in its low bits adds to it.
BASES = {torch.bfloat16: 128, torch.float16: 1024}


class Packed(NamedTuple):
    values: Tensor
    scales: Tensor  # [groups / planes, out, planes], so that a strip's lie together
    inputs: int
    group: int

    @property
    def planes(self) -> int:
        """The weights in each of `values`."""
        return NIBBLES if self.values.dtype == torch.int16 else 1

    @property
    def step(self) -> int:
        """In `values`."""
        return self.group if self.planes > 1 else min(self.group, BYTE_STEP)


class Tile(NamedTuple):
    rows: int
    strip: int
    warps: int
    stages: int
    shares: int = 1


def pack(weight: Narrow, dtype: torch.dtype) -> Packed:
    values, scales, inputs = weight.values, weight.scales, weight.values.shape[1]
    if weight.zeros is None:
        group = weight.group if weight.group < inputs else max(triton.next_power_of_2(inputs), BYTE_STEP)
        return Packed(values.contiguous(), scales.float().T.contiguous()[..., None], inputs, group)
    nibbles = pad(values + 8, (0, -inputs % (NIBBLES * INT4_GROUP))).view(len(values), -1, NIBBLES, INT4_GROUP)
    words = torch.stack([nibbles[:, :, low] | nibbles[:, :, low + 1] << 4 for low in (0, 2)], dim=-1)
    pairs = torch.stack([scales.to(dtype), weight.zeros.to(dtype) + (8 + BASES[dtype])], dim=-1)
    pairs = pad(pairs.view(torch.int32).flatten(1), (0, -scales.shape[1] % NIBBLES)).unflatten(1, (-1, NIBBLES))
    return Packed(words.view(torch.int16).flatten(1), pairs.transpose(0, 1).contiguous(), inputs, INT4_GROUP)


@triton.jit
def widened(values: tl.tensor, scale: tl.tensor, PLANE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if values.dtype == tl.int16:
        base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
        if INTERPRETED:
            bits = ((values >> 4 * PLANE) & 15 | base).to(tl.int16)
        else:  # the compiler would take the words one by one
            bits = tl.inline_asm_elementwise(
                f"{{ .reg .b32 t; shr.b32 t, $1, {4 * PLANE}; lop3.b32 $0, t, 0x000f000f, {base * 0x10001}, 0xea; }}",
                "=r,r", [values], tl.int16, is_pure=True, pack=2,
            )  # fmt: skip
        zero = (scale >> 16).to(tl.int16).to(dtype, bitcast=True)
        return (bits.to(dtype, bitcast=True) - zero) * scale.to(tl.int16).to(dtype, bitcast=True)
    elif values.dtype == tl.int8:  # noqa: RET505
        # The same trick in float32, since the instruction that converts a byte is slow.
        return (((values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - (3 << 22)) * scale).to(dtype)
    else:
        return (values.to(tl.float32) * scale).to(dtype)


@triton.jit(do_not_specialize=["rows"])
def _narrow_linear(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor | None, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PLANES: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, SHARE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the transpose, so that a few rows take the narrow side of the tensor cores' tile."""
    outputs, row = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, ROWS)[None, :]
    own, share = tl.minimum(outputs, OUT - 1), tl.program_id(1) if SHARE < WIDTH else 0
    values += own.to(tl.int64) * WIDTH
    if EARLY:
        line: tl.constexpr = LINE_BYTES * 8 // values.dtype.element_ty.primitive_bitwidth
        lines = values + tl.minimum(share * SHARE + tl.arange(0, AHEAD_LINES) * line, WIDTH - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
        gdc_wait()
        gdc_launch_dependents()
    words, inner = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    total = tl.zeros([STRIP, ROWS], tl.float32)
    for first in range(0, SHARE, STEP):
        start = share * SHARE + first
        tile = tl.load(values + start + words, start + words < WIDTH, 0.0, eviction_policy="evict_first")
        for plane in tl.static_range(PLANES):
            at = start * PLANES + plane * STEP
            scale = tl.load(scales + (tl.minimum(start, WIDTH - 1) // GROUP * OUT + own) * PLANES + plane)
            x_tile = tl.load(x + row * IN + at + inner, (row < rows) & (at + inner < IN), 0.0)
            total = tl.dot(widened(tile, scale, plane, x_tile.dtype), x_tile, total)
    if bias is not None:
        # Triton would move a plain addition into a short product, and so add the bias first and not last.
        total = tl.fma(total, 1.0, tl.load(bias + own).to(tl.float32))
    tl.store(out + (share * rows + row) * OUT + outputs, total, (row < rows) & (outputs < OUT))


@triton.jit
def _add_shares(
    sums: tl.tensor, bias: tl.tensor | None, out: tl.tensor, OUT: tl.constexpr, SHARES: tl.constexpr,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    row, outputs = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32) if bias is None else tl.load(bias + outputs, outputs < OUT).to(tl.float32)
    for share in tl.static_range(SHARES):
        total += tl.load(sums + (share * tl.num_programs(0) + row) * OUT + outputs, outputs < OUT)
    tl.store(out + row * OUT + outputs, total, outputs < OUT)


@triton.jit
def _widen(
    values: tl.tensor, scales: tl.tensor, out: tl.tensor, OUT: tl.constexpr, IN: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, PLANES: tl.constexpr, STEP: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    outputs = (tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None]).to(tl.int64)
    start, words, own = tl.program_id(0) * STEP, tl.arange(0, STEP)[None, :], tl.minimum(outputs, OUT - 1)
    tile = tl.load(values + own * WIDTH + start + words, start + words < WIDTH, 0.0)
    for plane in tl.static_range(PLANES):
        at = start * PLANES + plane * STEP
        scale = tl.load(scales + (start // GROUP * OUT + own) * PLANES + plane)
        wide = widened(tile, scale, plane, out.dtype.element_ty)
        tl.store(out + outputs * IN + at + words, wide, (outputs < OUT) & (at + words < IN))


def choose_tile(rows: int, outputs: int, of_bytes: bool, exact: bool) -> Tile:
    """Every strip reads all of x, so strips are wide where that leaves enough programs."""
    # Triton permutes the inputs of a small tile that was loaded as bytes, which changes the order of its sum.
    if rows <= 8 and not (exact and of_bytes):
        return Tile(8, 32, 2, 4)
    rows = 32 if rows <= 32 else 64
    if outputs > FEW_OUTPUTS:
        return Tile(rows, 128, 4, 2) if rows == 64 and not of_bytes else Tile(rows, 128, 8, 3)
    if exact or of_bytes:
        return Tile(rows, 64, 4, 3, 1 if exact else 4)
    return Tile(rows, 128, 8, 3, 4)


def _sizes(weight: Packed) -> tuple[int, ...]:
    outputs, width = weight.values.shape
    return outputs, weight.inputs, width, weight.group, weight.planes, weight.step


def linear(x: Tensor, weight: Packed, bias: Tensor | None, exact: bool) -> Tensor:
    """x is contiguous, and its rows fit the largest of `TILE_ROWS`."""
    (outputs, width), early = weight.values.shape, launches_early(x)
    out, tile = x.new_empty(len(x), outputs), choose_tile(len(x), outputs, weight.planes == 1, exact)
    share = triton.cdiv(width, tile.shares * weight.step) * weight.step
    shares = triton.cdiv(width, share)
    sums, own_bias = (out, bias) if shares == 1 else (x.new_empty(shares, *out.shape, dtype=torch.float32), None)
    _narrow_linear[triton.cdiv(outputs, tile.strip), shares](
        x, weight.values, weight.scales, own_bias, sums, len(x), *_sizes(weight), tile.rows, tile.strip, share, early,
        launch_pdl=early, num_warps=tile.warps, num_stages=tile.stages if early else 2,  # Hopper's shared memory
    )  # fmt: skip
    if shares > 1:
        grid = len(x), triton.cdiv(outputs, SUM_BLOCK)
        _add_shares[grid](sums, bias, out, outputs, shares, SUM_BLOCK, early, launch_pdl=early)
    return out


def widen(weight: Packed, dtype: torch.dtype) -> Tensor:
    (outputs, width), strip = weight.values.shape, 32
    out = weight.values.new_empty(outputs, weight.inputs, dtype=dtype)
    grid = triton.cdiv(width, weight.step), triton.cdiv(outputs, strip)
    _widen[grid](weight.values, weight.scales, out, *_sizes(weight), strip)
    return out
