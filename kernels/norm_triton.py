"""RMSNorm on a GPU. One program holds a whole row in registers, so the row is read once and summed in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dtype = x.dtype.element_ty
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    # Loaded first, so that its latency hides behind the row's.
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    row = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        row = (row + tl.load(residual + offsets, inside, 0.0).to(tl.float32)).to(dtype).to(tl.float32)
        tl.store(total + offsets, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / HIDDEN + eps)
    tl.store(normed + offsets, (row * scale).to(dtype).to(tl.float32) * weights, inside)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tokens, hidden = x.shape
    normed, total = torch.empty_like(x), x
    if residual is not None:
        residual, total = residual.contiguous(), torch.empty_like(x)
    block = triton.next_power_of_2(hidden)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(tokens,)](x, residual, weight.contiguous(), normed, total, eps, hidden, block, num_warps=warps)
    return normed, total
