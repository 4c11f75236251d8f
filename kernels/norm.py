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
    if x.dtype == weight.dtype == torch.float32:
        return _rms_norm_float32(x, residual, weight, eps)
    total = x if residual is None else x + residual
    return normalise(total, weight, eps), total


def _rms_norm_float32(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from baton.kernels import rows_cpu

    rows, weights = x.contiguous().numpy(), weight.contiguous().numpy()
    out = np.empty_like(rows)
    if residual is None:
        rows_cpu.rms_norm(rows, weights, eps, out)
        return torch.from_numpy(out), x
    total = np.empty_like(rows)
    rows_cpu.add_and_rms_norm(rows, residual.contiguous().numpy(), weights, eps, total, out)
    return torch.from_numpy(out), torch.from_numpy(total)


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. As in Transformers, it rounds to x's dtype before the weight is applied."""
    wide = x.float()
    scale = (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)
