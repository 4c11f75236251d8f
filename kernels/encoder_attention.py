"""Attention in both directions within each of several sequences that lie end to end. There is no cache.

A sequence's result depends on that sequence alone.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

MAX_HEAD_DIM = 128


class Packing:
    """Where the sequences lie among the rows."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        # Each sequence's first row, and then the count of rows.
        self.offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int64, device=device)


def encoder_attention(qkv: Tensor, packing: Packing) -> Tensor:
    """qkv [rows, 3, heads, head_dim] -> [rows, heads, head_dim]"""
    if qkv.ndim != 4 or qkv.shape[:2] != (sum(packing.lengths), 3) or not qkv.is_contiguous():
        raise ValueError(f"qkv must be a contiguous [{sum(packing.lengths)}, 3, heads, head_dim], not {[*qkv.shape]}")
    if qkv.is_cuda:
        from baton.kernels import encoder_attention_triton

        return encoder_attention_triton.attend(qkv, packing.offsets, max(packing.lengths))
    parts = (part.permute(1, 2, 0, 3)[:, None] for part in qkv.split(packing.lengths))  # [3, 1, heads, length, dim]
    return torch.cat([scaled_dot_product_attention(q, k, v)[0].transpose(0, 1) for q, k, v in parts])
