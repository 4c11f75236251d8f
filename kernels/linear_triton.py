"""A matrix product for a few rows, where the only cost is reading the weights once.

Each program takes a narrow strip of outputs, so that even a small layer fills the GPU, and sums the whole inner
dimension in order. That is also the order of cuBLASLt without split-K, so the two agree bit for bit.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

ROWS = tl.constexpr(16)
STRIP = tl.constexpr(16)
STEP = tl.constexpr(512)


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if EARLY:
        gdc_wait()
    row = tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    inner = tl.arange(0, STEP)[None, :]
    x += row * IN + inner
    weight += outputs.to(tl.int64)[:, None] * IN + inner
    acc = tl.zeros([ROWS, STRIP], tl.float32)
    for first in range(0, IN, STEP):
        inside = inner < IN - first
        x_tile = tl.load(x + first, (row < rows) & inside, 0.0)
        weight_tile = tl.load(weight + first, (outputs < OUT)[:, None] & inside, 0.0, eviction_policy="evict_first")
        acc = tl.dot(x_tile, weight_tile.T, acc)
    if bias is not None:
        # Triton would move a plain addition into a short product, and so add the bias first and not last.
        acc = tl.fma(acc, 1.0, tl.load(bias + outputs, outputs < OUT).to(tl.float32)[None, :])
    tl.store(out + row * OUT + outputs[None, :], acc, (row < rows) & (outputs < OUT)[None, :])


def launches_early(tensor: torch.Tensor) -> bool:
    """From Hopper on, a kernel may launch before the last one has ended, if it calls `gdc_wait` before any access."""
    return tensor.is_cuda and torch.cuda.get_device_properties(tensor.device).major >= 9


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """All are contiguous and of one 16-bit dtype, and x has at most ROWS rows."""
    out_features, in_features = weight.shape
    out = x.new_empty(len(x), out_features)
    early = launches_early(x)
    _linear_kernel[(triton.cdiv(out_features, STRIP.value),)](
        x, weight, bias, out, len(x), out_features, in_features, early, launch_pdl=early, num_warps=2, num_stages=3
    )
    return out
