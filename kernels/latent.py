"""Attention over a cache of latents, as in DeepSeek V2 and V3.

A position is stored as one vector: a latent of `rank` numbers, then a rotary key of `rope` that all heads share. A
head's key and value are linear in the latent. So its query is *absorbed*, which is to multiply it by the key's weights,
attends to the latents as they are, and the result is multiplied by the value's weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels import attention_cpu
from baton.kernels.batch import Batch
from baton.kernels.latent_work import LatentWork
from baton.kernels.norm import rms_norm

# What a GPU's programs hold at once.
MOST_RANK, MOST_ROPE, MOST_HEAD_DIM = 512, 64, 128


class LatentLayer(NamedTuple):
    """Kernels read these tensors at every step and keep nothing derived from them, so they may be written."""

    # [heads, nope + value_dim, rank]: for each head, from a latent to the key's unrotated part and to the value.
    expansion: Tensor
    # float32 [heads, nope + value_dim, 1], if the expansion is in FP8.
    scales: Tensor | None
    nope: int
    norm: Tensor  # [rank]
    eps: float
    rotations: Tensor  # a `rope_table`
    interleaved: bool
    softmax_scale: float

    @property
    def rank(self) -> int:
        return self.expansion.shape[2]

    @property
    def rope(self) -> int:
        return self.rotations.shape[1]

    @property
    def value_dim(self) -> int:
        return self.expansion.shape[1] - self.nope

    def widened(self) -> Tensor:
        return self.expansion if self.scales is None else (self.expansion.float() * self.scales).to(self.norm.dtype)


class Queries(NamedTuple):
    rotated: Tensor  # [rows, heads, nope + rope]
    absorbed: Tensor  # [rows that need it, heads, rank]


def absorb_and_store(q: Tensor, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> Queries:
    """Rotates q in place, and writes each row of `kv` to its slot, normed and rotated. Slot -1 writes nothing.

    q is [rows, heads, nope + rope] and kv [rows, rank + rope]; both may be views of one projection. `cache` is one
    layer's [pages, 1, 1, page_size, rank + rope]. In float8_e4m3fn it takes the nearest value, with no scale.
    """
    _check(q, kv, layer, cache, batch)
    if isinstance(batch.work, LatentWork):
        from baton.kernels import latent_heads_triton

        rows = batch.work.plan.absorbed_rows
        return Queries(q, latent_heads_triton.absorb_and_store(q, kv, layer, cache, batch.positions, batch.slots, rows))
    cos_sin = layer.rotations.index_select(0, batch.positions)
    q[..., layer.nope :] = _rotated(q[..., layer.nope :], cos_sin[:, None], layer.interleaved)
    latents = rms_norm(kv[:, : layer.rank], None, layer.norm, layer.eps)[0]
    stored = torch.cat([latents, _rotated(kv[:, layer.rank :], cos_sin, layer.interleaved)], dim=1)
    if cache.dtype == torch.float8_e4m3fn:
        limit = torch.finfo(cache.dtype).max
        stored = stored.clamp_(-limit, limit).to(cache.dtype)
    written = batch.slots >= 0
    cache.view(-1, cache.shape[4])[batch.slots[written]] = stored[written]
    return Queries(q, _by_head(q[..., : layer.nope], layer.widened()[:, : layer.nope], batch.geometry.exact))


def latent_attention(queries: Queries, layer: LatentLayer, cache: Tensor, batch: Batch) -> Tensor:
    """Returns a contiguous [rows, heads, value_dim], in which padding rows may hold anything. It uses up `queries`."""
    work, geometry = batch.work, batch.geometry
    if isinstance(work, attention_cpu.CpuWork):
        q = torch.cat([queries.absorbed, queries.rotated[..., layer.nope :]], dim=2)
        mixed = attention_cpu.attend(q, cache, geometry, work, layer.softmax_scale, len(layer.rotations))
        return _by_head(mixed[..., : layer.rank], layer.widened()[:, layer.nope :].mT, geometry.exact)
    from baton.kernels import latent_long_triton, latent_triton

    assert isinstance(work, LatentWork)
    out = queries.rotated.new_empty(*queries.rotated.shape[:2], layer.value_dim)
    if work.plan.absorbed_rows:
        latent_triton.attend(queries, layer, cache, geometry, work, out)
    if len(work.long_blocks):
        latent_long_triton.attend(queries.rotated, layer, cache, work, out)
    return out


def _rotated(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """In float32, rounded once."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = first * cos - second * sin, second * cos + first * sin
    return torch.stack(pair, dim=-1 if interleaved else -2).flatten(-2).to(x.dtype)


def _by_head(x: Tensor, weights: Tensor, exact: bool) -> Tensor:
    """[rows, heads, in] by [heads, in, out]."""
    if not exact:
        return torch.bmm(x.transpose(0, 1), weights).transpose(0, 1).contiguous()
    from baton.kernels import latent_cpu

    out = x.new_zeros(*x.shape[:2], weights.shape[2])
    latent_cpu.add_products(x.numpy(), weights.contiguous().numpy(), out.numpy())
    return out


def _check(q: Tensor, kv: Tensor, layer: LatentLayer, cache: Tensor, batch: Batch) -> None:
    geometry, rows, width = batch.geometry, len(batch.positions), layer.rank + layer.rope
    if not geometry.latent or (geometry.heads, geometry.head_dim) != (len(layer.expansion), width):
        raise ValueError(f"the batch must be built for {len(layer.expansion)} heads on latents of {width}")
    q_shape = (rows, geometry.heads, layer.nope + layer.rope)
    if q.shape != q_shape or q.stride()[1:] != (q_shape[2], 1) or kv.shape != (rows, width) or kv.stride(1) != 1:
        raise ValueError(f"q and kv must be {q_shape} and {(rows, width)}, with contiguous rows")
    if cache.shape[1:] != (1, 1, geometry.page_size, width) or not cache.is_contiguous():
        raise ValueError(f"cache must be contiguous pages of {(1, 1, geometry.page_size, width)}")
    if (q.dtype, kv.dtype, cache.dtype) != (geometry.dtype, geometry.dtype, geometry.cache_dtype):
        raise ValueError(f"q and kv must be {geometry.dtype}, and the cache {geometry.cache_dtype}")
