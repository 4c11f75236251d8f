"""Long prompt chunks under latent attention: their sequences' latents are expanded, and attended to head by head.

The keys and values last only for this call, and a long context makes them for a few heads at a time.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from baton.kernels.attention_triton import BLOCK_WORDS, NO_PEAK
from baton.kernels.latent import LatentLayer
from baton.kernels.latent_heads_triton import padded
from baton.kernels.latent_work import LatentWork

# Positions times heads: 256 MiB at DeepSeek's sizes.
MOST_EXPANDED = 2**19


@triton.jit(do_not_specialize=["first_head", "heads"])
def _long_kernel(
    q_ptr: tl.tensor, expanded: tl.tensor, latents: tl.tensor, out: tl.tensor, blocks: tl.tensor,
    q_stride: tl.tensor, first_head: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr,
    NOPE_DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """`expanded` is [keys, heads, NOPE + VALUE], for `heads` heads from `first_head` on."""
    block, head = blocks + tl.program_id(0) // heads * BLOCK_WORDS, tl.program_id(0) % heads
    row, position, first_key, tokens = tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)
    token, lanes, end = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS), position + tokens
    nope, rope, value = (
        tl.arange(0, NOPE_DIMS)[None, :],
        tl.arange(0, ROPE_DIMS)[None, :],
        tl.arange(0, VALUE_DIMS)[None, :],
    )
    rows = (row + token).to(tl.int64)
    queries = q_ptr + rows * q_stride + (first_head + head) * (NOPE + ROPE)
    q = tl.load(queries + nope, (token < tokens) & (nope < NOPE), 0.0)
    q_rope = tl.load(queries + NOPE + rope, (token < tokens) & (rope < ROPE), 0.0)
    peak, total = tl.full([QUERIES], NO_PEAK, tl.float32), tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, VALUE_DIMS], tl.float32)
    for first in range(0, end, KEYS):
        keys, written = (first_key + first + lanes)[:, None], (first + lanes < end)[:, None]
        own = expanded + (keys * heads + head) * (NOPE + VALUE)
        k = tl.load(own + nope, written & (nope < NOPE), 0.0)
        k_rope = tl.load(latents + keys * (RANK + ROPE) + RANK + rope, written & (rope < ROPE), 0.0)
        v = tl.load(own + NOPE + value, written & (value < VALUE), 0.0)
        scores = tl.dot(q, k.T, tl.dot(q_rope, k_rope.T, input_precision="ieee"), input_precision="ieee")
        if first + KEYS > position + 1:
            scores = tl.where((first + lanes)[None, :] <= position + token, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    results = out + (rows * HEADS + first_head + head) * VALUE
    tl.store(results + value, acc * (1 / total)[:, None], (token < tokens) & (value < VALUE))


def attend(q: Tensor, layer: LatentLayer, cache: Tensor, work: LatentWork, out: Tensor) -> None:
    """Fills the long chunks' rows of `out`."""
    latents = cache.view(-1, cache.shape[4]).index_select(0, work.long_slots).to(q.dtype)
    tile, blocks = work.plan.long_tile, len(work.long_blocks) // BLOCK_WORDS.value
    sizes, at_once = (layer.nope, layer.rope, layer.value_dim), max(1, MOST_EXPANDED // len(latents))
    for index, weights in enumerate(layer.widened().split(at_once)):
        _long_kernel[(blocks * len(weights),)](
            q, linear(latents[:, : layer.rank], weights.flatten(0, 1)), latents, out, work.long_blocks,
            q.stride(0), index * at_once, len(weights), layer.softmax_scale * math.log2(math.e),
            q.shape[1], *sizes, layer.rank, *map(padded, sizes), tile.queries, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
