"""RMSNorm, fused with the residual sum that comes before it."""

import numpy as np
import torch
from torch import Tensor


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. Both are [tokens, hidden]."""
    if x.ndim != 2 or weight.shape != x.shape[1:]:
        raise ValueError(f"x must be [tokens, hidden] and weight [hidden], not {list(x.shape)}, {list(weight.shape)}")
    if residual is not None and (residual.shape != x.shape or residual.dtype != x.dtype):
        raise ValueError("residual must have the shape and dtype of x")
    if x.is_cuda:
        from baton.kernels import norm_triton

        return norm_triton.rms_norm(x, residual, weight, eps)
    total = x if residual is None else x + residual
    if x.dtype == weight.dtype == torch.float32:
        from baton.kernels import rows_cpu

        rows = total.contiguous().numpy()
        out = np.empty_like(rows)
        rows_cpu.rms_norm(rows, weight.contiguous().numpy(), eps, out)
        return torch.from_numpy(out), total
    return normalise(total, weight, eps), total


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. As in Transformers, it rounds to x's dtype before the weight is applied."""
    wide = x.float()
    scale = (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)
