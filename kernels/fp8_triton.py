"""FP8 on a GPU: kernels that quantise the row they compute, and a matrix product for a few rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels import fp8
from baton.kernels.linear_triton import launches_early
from baton.kernels.norm_triton import normed_row

LARGEST = tl.constexpr(fp8.LARGEST)
LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)
STRIP = 64
NARROW_OUTPUTS = 4096


@triton.jit
def _store_quantised(row: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> None:
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, row.shape[0])
    scale = tl.maximum(tl.max(tl.abs(row)), LEAST_PEAK) / LARGEST
    tl.store(scales + index, scale)
    tl.store(values + index * WIDTH + columns, row * (1 / scale), columns < WIDTH)


@triton.jit
def _quantise(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
    _store_quantised(row.to(tl.float32), values, scales, WIDTH)


@triton.jit
def _rms_norm_fp8(
    x: tl.tensor, residual: tl.tensor | None, weight: tl.tensor, total: tl.tensor, eps: float,
    values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = normed_row(x, residual, weight, total, eps, WIDTH, BLOCK, EARLY)
    _store_quantised(row.to(x.dtype.element_ty).to(tl.float32), values, scales, WIDTH)


@triton.jit
def _silu_and_mul_fp8(
    gate_up: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    columns = tl.arange(0, BLOCK)
    gates = gate_up + tl.program_id(0).to(tl.int64) * 2 * WIDTH + columns
    gate = tl.load(gates, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    _store_quantised(gate / (1 + tl.exp(-gate)) * up, values, scales, WIDTH)


def _launch(kernel: triton.JITFunction, width: int, x: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    values = torch.empty(len(x), width, dtype=fp8.FP8, device=x.device)
    scales = torch.empty(len(x), 1, dtype=torch.float32, device=x.device)
    block, early = triton.next_power_of_2(width), launches_early(x)
    warps = min(max(block // 512, 1), 16)
    kernel[(len(x),)](x, *arguments, values, scales, width, block, early, launch_pdl=early, num_warps=warps)
    return values, scales


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    return _launch(_quantise, x.shape[1], x.contiguous())


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x = total = x.contiguous()
    if residual is not None:
        residual, total = residual.contiguous(), torch.empty_like(x)
    return *_launch(_rms_norm_fp8, x.shape[1], x, residual, weight, total, eps), total


def silu_and_mul(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return _launch(_silu_and_mul_fp8, gate_up.shape[1] // 2, gate_up.contiguous())


@triton.jit(do_not_specialize=["rows"])
def _fp8_linear(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor | None,
    out: tl.tensor, rows: tl.tensor, OUT: tl.constexpr, IN: tl.constexpr,
    ROWS: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the transpose, so that a strip of weights fills the side of the tensor cores' tile that is fixed."""
    row, outputs = tl.arange(0, ROWS), tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    inner = tl.arange(0, STEP)[None, :]
    x += row[:, None] * IN + inner
    weight += outputs.to(tl.int64)[:, None] * IN + inner
    output_scales = tl.load(weight_scales + outputs, outputs < OUT)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    row_scales = tl.load(x_scales + row, row < rows)
    acc = tl.zeros([STRIP, ROWS], tl.float32)
    for first in range(0, IN, STEP):
        inside = inner < IN - first
        weight_tile = tl.load(weight + first, (outputs < OUT)[:, None] & inside, 0.0, eviction_policy="evict_first")
        acc = tl.dot(weight_tile, tl.load(x + first, (row < rows)[:, None] & inside, 0.0).T, acc)
    acc *= output_scales[:, None] * row_scales[None, :]
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < OUT).to(tl.float32)[:, None]
    tl.store(out + row[None, :] * OUT + outputs[:, None], acc, (row < rows)[None, :] & (outputs < OUT)[:, None])


def linear_pipeline(rows: int, outputs: int, hopper: bool) -> tuple[int, int]:
    """Inputs in a tile, and tiles in flight. Too few strips to fill the GPU must each keep more on the way."""
    if not hopper:  # less shared memory
        return 128, 4
    return 256, 8 if outputs <= NARROW_OUTPUTS and rows <= 32 else 4


def linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out_features, in_features = weight.shape
    out = torch.empty(len(x), out_features, dtype=dtype, device=x.device)
    rows, early = max(16, triton.next_power_of_2(len(x))), launches_early(x)
    step, stages = linear_pipeline(rows, out_features, hopper=early)
    _fp8_linear[(triton.cdiv(out_features, STRIP),)](
        x, x_scales, weight, scales, bias, out, len(x), out_features, in_features, rows, STRIP, step, early,
        launch_pdl=early, num_warps=4, num_stages=stages,
    )  # fmt: skip
    return out
