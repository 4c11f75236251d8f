"""Rotary embedding, on one axis or on three, and the KV write on a GPU.

A program is one warp, and takes a few heads of one token's q, k or v. At batch 1 all of them run side by side, and a
lone warp has read its heads before it overwrites any.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.linear_triton import launches_early

HEAD_BLOCK = 8


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype).to(tl.float32)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> None:
    """`x` is rounded to the model's `dtype` first. A GPU's conversion to FP8 saturates."""
    tl.store(target, x if target.dtype.element_ty == dtype else _rounded(x, dtype), mask)


@triton.jit
def _load_part(
    heads: tl.tensor, dims: tl.tensor, mask: tl.tensor, norm: tl.tensor | None, scale: tl.tensor
) -> tl.tensor:
    x = tl.load(heads + dims, mask, 0.0).to(tl.float32)
    if norm is not None:
        dtype = heads.dtype.element_ty
        weights = tl.load(norm + tl.broadcast_to(dims, x.shape), mask, 0.0).to(tl.float32)
        x = _rounded(_rounded(x * scale, dtype) * weights, dtype)
    return x


@triton.jit
def _rotate(
    source: tl.tensor,  # [heads, 1], like `target` and `live`
    target: tl.tensor,
    live: tl.tensor,
    cos_sin: tl.tensor,  # the table's row: one for all pairs, or [1, pairs]
    norm: tl.tensor | None,
    eps: float,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Rounds wherever Transformers does, which computes in the model's dtype."""
    dtype = source.dtype.element_ty
    dims, pairs = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, DIM_BLOCK // 2)[None, :]
    scale = 1.0
    if norm is not None:
        x = tl.load(source + dims, live & (dims < HEAD_DIM), 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    turning = live & (pairs < PAIRS)
    first_dims = 2 * pairs if INTERLEAVED else pairs
    second_dims = first_dims + (1 if INTERLEAVED else PAIRS)
    first = _load_part(source, first_dims, turning, norm, scale)
    second = _load_part(source, second_dims, turning, norm, scale)
    cos = _rounded(tl.load(cos_sin + pairs, pairs < PAIRS, 0.0), dtype)
    sin = _rounded(tl.load(cos_sin + PAIRS + pairs, pairs < PAIRS, 0.0), dtype)
    _store(target + first_dims, _rounded(first * cos, dtype) - _rounded(second * sin, dtype), turning, dtype)
    _store(target + second_dims, _rounded(second * cos, dtype) + _rounded(first * sin, dtype), turning, dtype)
    if 2 * PAIRS < HEAD_DIM:
        still = live & (dims >= 2 * PAIRS) & (dims < HEAD_DIM)
        tl.store(target + dims, _load_part(source, dims, still, norm, scale), still)


@triton.jit
def _pair_shifts(shifts: tl.tensor, pair_axes: tl.tensor, PAIRS: tl.constexpr, DIM_BLOCK: tl.constexpr) -> tl.tensor:
    """All three shifts are read beside the axes, so that no load waits for another."""
    pairs = tl.arange(0, DIM_BLOCK // 2)[None, :]
    axes = tl.load(pair_axes + pairs, pairs < PAIRS, 0)
    return tl.where(axes == 0, tl.load(shifts), tl.where(axes == 1, tl.load(shifts + 1), tl.load(shifts + 2)))


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    cache: tl.tensor,
    q_norm: tl.tensor | None,
    k_norm: tl.tensor | None,
    shifts: tl.tensor | None,
    pair_axes: tl.tensor | None,
    eps: float,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    q_blocks: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    places = position if shifts is None else position + _pair_shifts(shifts + 3 * token, pair_axes, PAIRS, DIM_BLOCK)
    cos_sin = table + places.to(tl.int64) * 2 * PAIRS
    slot = tl.load(slots + token).to(tl.int64)
    if block < q_blocks:
        heads = block * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        queries = q + token * q_strides[0] + heads * q_strides[1]
        _rotate(queries, queries, heads < HEADS, cos_sin, q_norm, eps, HEAD_DIM, PAIRS, DIM_BLOCK, INTERLEAVED)
    else:
        side = (block - q_blocks) % 2  # keys, or values
        heads = (block - q_blocks) // 2 * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        live = (heads < KV_HEADS) & (slot >= 0)
        target = cache + (((slot // PAGE_SIZE * 2 + side) * KV_HEADS + heads) * PAGE_SIZE + slot % PAGE_SIZE) * HEAD_DIM
        if side == 0:
            keys = k + token * k_strides[0] + heads * k_strides[1]
            _rotate(keys, target, live, cos_sin, k_norm, eps, HEAD_DIM, PAIRS, DIM_BLOCK, INTERLEAVED)
        else:
            dims = tl.arange(0, DIM_BLOCK)[None, :]
            mask = live & (dims < HEAD_DIM)
            tl.store(target + dims, tl.load(v + token * v_strides[0] + heads * v_strides[1] + dims, mask), mask)


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    cache: Tensor,
    *,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    axes: tuple[Tensor, Tensor] | None = None,
) -> None:
    (tokens, heads, head_dim), kv_heads = q.shape, k.shape[1]
    blocks = triton.cdiv(heads, HEAD_BLOCK) + 2 * triton.cdiv(kv_heads, HEAD_BLOCK)
    early = launches_early(q)
    _rope_and_store[tokens, blocks](
        *(q, k, v, positions, slots, table, cache, q_norm, k_norm, *(axes or (None, None)), eps),
        *(x.stride()[:2] for x in (q, k, v)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAIRS=table.shape[1] // 2,
        PAGE_SIZE=cache.shape[3],
        INTERLEAVED=interleaved,
        HEAD_BLOCK=HEAD_BLOCK,
        DIM_BLOCK=triton.next_power_of_2(head_dim),
        EARLY=early,
        launch_pdl=early,
        num_warps=1,
        enable_fp_fusion=False,
    )
