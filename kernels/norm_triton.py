"""RMSNorm on a GPU. One program holds a whole row in registers, so the row is read once and summed in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.linear_triton import launches_early


@triton.jit
def normed_row(
    x: tl.tensor, residual: tl.tensor | None, weight: tl.tensor, total: tl.tensor, eps: float,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's row in float32. With a residual, it stores their sum in `total`."""
    dtype = x.dtype.element_ty
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    # Loaded first, so that its latency hides behind the kernel before.
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        row = (row + tl.load(residual + offsets, inside, 0.0).to(tl.float32)).to(dtype).to(tl.float32)
        tl.store(total + offsets, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / HIDDEN + eps)
    return (row * scale).to(dtype).to(tl.float32) * weights


@triton.jit
def _rms_norm(
    x: tl.tensor, residual: tl.tensor | None, weight: tl.tensor, normed: tl.tensor, total: tl.tensor, eps: float,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = normed_row(x, residual, weight, total, eps, HIDDEN, BLOCK, EARLY), tl.arange(0, BLOCK)
    tl.store(normed + tl.program_id(0).to(tl.int64) * HIDDEN + columns, row, columns < HIDDEN)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tokens, hidden = x.shape
    normed, total = torch.empty_like(x), x
    if residual is not None:
        residual, total = residual.contiguous(), torch.empty_like(x)
    block = triton.next_power_of_2(hidden)
    warps, early = min(max(block // 512, 1), 16), launches_early(x)
    _rms_norm[(tokens,)](
        x, residual, weight.contiguous(), normed, total, eps, hidden, block, early, launch_pdl=early, num_warps=warps
    )
    return normed, total
