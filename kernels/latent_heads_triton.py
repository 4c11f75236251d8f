"""Latent attention's products with each head's weights: into the latents' space before it, and out of it after.

A decode step's time here goes on latency. So a launch does all that can run side by side, each program takes a small
strip of one head's weights, and it loads them while the kernel before still runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.latent import LatentLayer
from baton.kernels.linear_triton import launches_early

ROWS = tl.constexpr(32)
STRIP = tl.constexpr(64)
VALUE_STRIP = tl.constexpr(32)
STEP = tl.constexpr(128)


def padded(size: int) -> int:
    """To a side of a product's tile."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_weights(
    expansion: tl.tensor, scales: tl.tensor | None, lines: tl.tensor, real: tl.tensor, dims: tl.tensor,
    RANK: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, dims], where `lines` count through all heads."""
    weights = tl.load(expansion + lines[:, None] * RANK + dims[None, :], real[:, None] & (dims < RANK)[None, :], 0.0)
    if scales is not None:
        weights = weights.to(tl.float32) * tl.load(scales + lines, real, 0.0)[:, None]
    return weights.to(dtype)


@triton.jit
def _rotate_and_store(
    q: tl.tensor, kv: tl.tensor, slot: tl.tensor, cos_sin: tl.tensor, norm: tl.tensor, cache: tl.tensor, eps: float,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, RANK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One token."""
    dtype = q.dtype.element_ty
    dims, heads = tl.arange(0, RANK_BLOCK), tl.arange(0, HEAD_BLOCK)[:, None]
    pairs = tl.arange(0, ROPE_BLOCK // 2)[None, :]
    turning = pairs < ROPE // 2
    cos, sin = tl.load(cos_sin + pairs, turning, 0.0), tl.load(cos_sin + ROPE // 2 + pairs, turning, 0.0)
    weights = tl.load(norm + dims, dims < RANK, 0.0).to(tl.float32)
    await_inputs(EARLY)
    firsts = 2 * pairs if INTERLEAVED else pairs
    APART: tl.constexpr = 1 if INTERLEAVED else ROPE // 2
    queries, real = q + heads * (NOPE + ROPE) + NOPE + firsts, (heads < HEADS) & turning
    q_first, q_second = tl.load(queries, real, 0.0).to(tl.float32), tl.load(queries + APART, real, 0.0).to(tl.float32)
    k_first = tl.load(kv + RANK + firsts, turning, 0.0).to(tl.float32)
    k_second = tl.load(kv + RANK + firsts + APART, turning, 0.0).to(tl.float32)
    latent = tl.load(kv + dims, dims < RANK, 0.0).to(tl.float32)
    tl.debug_barrier()  # every warp has read the queries before any overwrites them
    tl.store(queries, q_first * cos - q_second * sin, real)
    tl.store(queries + APART, q_second * cos + q_first * sin, real)
    if slot >= 0:
        target = cache + slot * (RANK + ROPE)
        tl.store(target + RANK + firsts, (k_first * cos - k_second * sin).to(dtype).to(tl.float32), turning)
        tl.store(target + RANK + firsts + APART, (k_second * cos + k_first * sin).to(dtype).to(tl.float32), turning)
        normed = (latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps)).to(dtype).to(tl.float32)
        tl.store(target + dims, (normed * weights).to(dtype).to(tl.float32), dims < RANK)


@triton.jit(do_not_specialize=["tokens", "absorbed_rows"], do_not_specialize_on_alignment=["positions", "slots"])
def _absorb_and_store(
    q: tl.tensor, kv: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, norm: tl.tensor,
    expansion: tl.tensor, scales: tl.tensor | None, cache: tl.tensor, absorbed: tl.tensor,
    q_stride: tl.tensor, kv_stride: tl.tensor, tokens: tl.tensor, absorbed_rows: tl.tensor, eps: float,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, NOPE_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take a token each. The others take ROWS queries of one head, and a strip of the latent."""
    STRIPS: tl.constexpr = (RANK + STRIP - 1) // STRIP
    index = tl.program_id(0) - tokens
    if index < 0:
        token = tl.program_id(0).to(tl.int64)
        slot, cos_sin = tl.load(slots + token).to(tl.int64), table + tl.load(positions + token).to(tl.int64) * ROPE
        _rotate_and_store(
            q + token * q_stride, kv + token * kv_stride, slot, cos_sin, norm, cache, eps,
            HEADS, NOPE, ROPE, RANK, HEAD_BLOCK, ROPE_BLOCK, RANK_BLOCK, INTERLEAVED, EARLY,
        )  # fmt: skip
    else:
        head, dims, inner = (
            index // STRIPS % HEADS,
            index % STRIPS * STRIP + tl.arange(0, STRIP),
            tl.arange(0, NOPE_BLOCK),
        )
        rows = (index // (STRIPS * HEADS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        lines = head * (NOPE + VALUE) + inner
        weights = load_weights(expansion, scales, lines, inner < NOPE, dims, RANK, q.dtype.element_ty)
        await_inputs(EARLY)
        real = rows < absorbed_rows
        x = tl.load(q + rows * q_stride + head * (NOPE + ROPE) + inner[None, :], real & (inner < NOPE)[None, :], 0.0)
        product = tl.dot(x, weights, input_precision="ieee")
        tl.store(absorbed + (rows * HEADS + head) * RANK + dims[None, :], product, real & (dims < RANK)[None, :])


@triton.jit(do_not_specialize=["count"])
def _to_values(
    mixed: tl.tensor, expansion: tl.tensor, scales: tl.tensor | None, out: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, outputs = tl.program_id(1), tl.program_id(2) * VALUE_STRIP + tl.arange(0, VALUE_STRIP)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lines = head * (NOPE + VALUE) + NOPE + outputs
    await_inputs(EARLY)
    acc = tl.zeros([ROWS, VALUE_STRIP], tl.float32)
    for first in range(0, RANK, STEP):
        dims = first + tl.arange(0, STEP)
        x = tl.load(mixed + (rows * HEADS + head) * RANK + dims[None, :], (rows < count) & (dims < RANK)[None, :], 0.0)
        weights = load_weights(expansion, scales, lines, outputs < VALUE, dims, RANK, x.dtype)
        acc = tl.dot(x, weights.T, acc, input_precision="ieee")
    tl.store(out + (rows * HEADS + head) * VALUE + outputs[None, :], acc, (rows < count) & (outputs < VALUE)[None, :])


def absorb_and_store(
    q: Tensor, kv: Tensor, layer: LatentLayer, cache: Tensor, positions: Tensor, slots: Tensor, absorbed_rows: int
) -> Tensor:
    (tokens, heads, _), early = q.shape, launches_early(q)
    absorbed = torch.empty(absorbed_rows, heads, layer.rank, dtype=q.dtype, device=q.device)
    products = triton.cdiv(absorbed_rows, ROWS.value) * heads * triton.cdiv(layer.rank, STRIP.value)
    _absorb_and_store[(tokens + products,)](
        q, kv, positions, slots, layer.rotations, layer.norm, layer.expansion, layer.scales, cache, absorbed,
        q.stride(0), kv.stride(0), tokens, absorbed_rows, layer.eps,
        heads, layer.nope, layer.rope, layer.value_dim, layer.rank,
        triton.next_power_of_2(heads), padded(layer.nope), padded(layer.rope), padded(layer.rank),
        layer.interleaved, early, launch_pdl=early, num_warps=4, enable_fp_fusion=False,
    )  # fmt: skip
    return absorbed


def to_values(mixed: Tensor, layer: LatentLayer, out: Tensor) -> None:
    """From attention's results, [rows, heads, rank], into the first rows of `out`."""
    (rows, heads, rank), early = mixed.shape, launches_early(mixed)
    _to_values[triton.cdiv(rows, ROWS.value), heads, triton.cdiv(layer.value_dim, VALUE_STRIP.value)](
        mixed, layer.expansion, layer.scales, out, rows, heads, layer.nope, layer.value_dim, rank, early,
        launch_pdl=early, num_warps=4, num_stages=4 if mixed.itemsize == 2 else 2,
    )  # fmt: skip
