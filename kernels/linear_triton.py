"""A matrix product for a few rows, where the only cost is reading the weights once.

Each program takes a narrow strip of outputs, so that even a small layer fills the GPU, and sums the whole inner
dimension in order. That is also the order of cuBLASLt without split-K, so the two agree bit for bit.
"""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, weight, bias, out, rows, x_stride,
    OUT: tl.constexpr, IN: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    inner = tl.arange(0, STEP)[None, :]
    x += row * x_stride + inner
    weight += outputs.to(tl.int64)[:, None] * IN + inner
    acc = tl.zeros([ROWS, STRIP], tl.float32)
    for first in range(0, IN, STEP):
        inside = inner < IN - first
        x_tile = tl.load(x + first, (row < rows) & inside, 0.0)
        weight_tile = tl.load(weight + first, (outputs < OUT)[:, None] & inside, 0.0, eviction_policy="evict_first")
        acc = tl.dot(x_tile, weight_tile.T, acc)
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < OUT).to(tl.float32)[None, :]
    tl.store(out + row * OUT + outputs[None, :], acc, (row < rows) & (outputs < OUT)[None, :])


def _choose_tile(out_features: int) -> tuple[int, int, int, int]:
    """Outputs in a strip, inputs in a step, warps and stages."""
    return (32, 256, 4, 5) if out_features <= 8192 else (64, 128, 4, 4)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """x has at most 16 rows, and a 16-bit dtype."""
    out_features, in_features = weight.shape
    strip, step, warps, stages = _choose_tile(out_features)
    out = x.new_empty(len(x), out_features)
    _linear_kernel[(triton.cdiv(out_features, strip),)](
        x, weight, bias, out, len(x), x.stride(0), out_features, in_features, 16, strip, step,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
