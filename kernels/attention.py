"""Causal attention over the paged KV cache, for any mix of decode rows and prefill chunks."""

import torch

from baton.kernels import attention_cpu
from baton.kernels.attention_work import GpuWork
from baton.kernels.batch import Batch

NO_WINDOW = 1 << 30


def attention(
    q: torch.Tensor, cache: torch.Tensor, batch: Batch, *, scale: float | None = None, window: int | None = None
) -> torch.Tensor:
    """Returns a contiguous [rows, heads, head_dim], in which padding rows may hold anything.

    q is [rows, heads, head_dim] and may be a view of a fused projection. cache is one layer's
    [pages, 2, kv_heads, page_size, head_dim], and already holds the keys and values of the whole step. A row sees the
    last `window` positions, its own included. `scale` is head_dim ** -0.5 unless given. A library's share of the
    batch has no window, so a model that needs one must use no library.
    """
    geometry = batch.geometry
    q_shape = (len(batch.positions), geometry.heads, geometry.head_dim)
    page_shape = (2, geometry.kv_heads, geometry.page_size, geometry.head_dim)
    if q.shape != q_shape or q.stride()[1:] != (geometry.head_dim, 1):
        raise ValueError(f"q must be {q_shape} with contiguous rows, not {tuple(q.shape)} with strides {q.stride()}")
    if cache.shape[1:] != page_shape or not cache.is_contiguous():
        raise ValueError(f"cache must be contiguous pages of {page_shape}, not {tuple(cache.shape)}")
    if (q.dtype, cache.dtype) != (geometry.dtype, geometry.cache_dtype):
        raise ValueError(
            f"q and cache must be {geometry.dtype} and {geometry.cache_dtype}, not {q.dtype} and {cache.dtype}"
        )
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if scale is not None and scale <= 0:
        raise ValueError(f"scale must be positive, not {scale}")
    scale = scale or geometry.head_dim**-0.5
    window = min(window or NO_WINDOW, NO_WINDOW)
    if isinstance(batch.work, attention_cpu.CpuWork):
        return attention_cpu.attend(q, cache, geometry, batch.work, scale, window)
    from baton.kernels import attention_triton

    assert isinstance(batch.work, GpuWork)
    out = attention_triton.attend(q, cache, geometry, batch.work, scale, window)
    for share in batch.shares:
        out = share.attend(q, cache, out, scale)
    return out
