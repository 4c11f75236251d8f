"""Flash attention over packed sequences, with no mask but each sequence's end.

A program takes one block of one sequence's queries for one head. Blocks count from the sequence's own first row and
have one size, so the order of every sum is the same in any batch.
"""

import math

import torch
import triton
import triton.language as tl

QUERIES = tl.constexpr(64)


@triton.jit
def _encoder_attention_kernel(
    qkv: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * DIM
    first_row = tl.load(offsets + tl.program_id(0))
    length = (tl.load(offsets + tl.program_id(0) + 1) - first_row).to(tl.int32)
    if tl.program_id(1) * QUERIES >= length:
        return
    queries = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    head = qkv + first_row * (3 * WIDTH) + tl.program_id(2) * DIM + dims
    q = tl.load(head + queries * (3 * WIDTH), (queries < length) & (dims < DIM), 0.0)

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for first_key in range(0, length, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        inside = (keys[:, None] < length) & (dims < DIM)
        k = tl.load(head + keys[:, None] * (3 * WIDTH) + WIDTH, inside, 0.0)
        v = tl.load(head + keys[:, None] * (3 * WIDTH) + 2 * WIDTH, inside, 0.0)
        scores = tl.where(keys[None, :] < length, tl.dot(q, k.T, input_precision="ieee") * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    target = out + (first_row + queries) * WIDTH + tl.program_id(2) * DIM + dims
    tl.store(target, acc / total[:, None], (queries < length) & (dims < DIM))


def attend(qkv: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    rows, _, heads, dim = qkv.shape
    out = qkv.new_empty(rows, heads, dim)
    grid = (len(offsets) - 1, triton.cdiv(longest, QUERIES.value), heads)
    padded_dim, keys = max(16, triton.next_power_of_2(dim)), 128 // qkv.itemsize
    scale = math.log2(math.e) / math.sqrt(dim)
    _encoder_attention_kernel[grid](qkv, offsets, out, heads, dim, padded_dim, keys, scale, num_stages=2)
    return out
