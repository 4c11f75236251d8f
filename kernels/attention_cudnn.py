"""Long prompt chunks on cuDNN, whose attention beats ours on Hopper but knows no pages.

cuDNN also stalls for 50 ms at each new shape, so it sees only a few, all built in the first step outside a graph. A
chunk is cut at multiples of BLOCK. Each piece attends to the whole blocks before it, one at a time, and to a causal
square that starts with its own block. Queries and the square are padded to a multiple of GRAIN.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.attention_blocks_triton import fold_into, gather_block
from baton.kernels.attention_work import Geometry, Spans

BLOCK = 8192
GRAIN = 1024
# In the time that cuDNN takes for one pair of a query and a key: our kernel's pair, and the extra launches of a piece.
TRITON_PAIR_COST = 1.3
PIECE_COST = 400_000


class Piece(NamedTuple):
    start: int
    end: int
    first_row: int
    table_start: int

    @property
    def base(self) -> int:
        return self.start // BLOCK * BLOCK

    def pays(self) -> bool:
        tokens = self.end - self.start
        cudnn_pairs = _padded(self.end - self.base) ** 2 / 2 + _padded(tokens) * self.base
        return cudnn_pairs + PIECE_COST < TRITON_PAIR_COST * tokens * (self.start + self.end) / 2


def suits(geometry: Geometry, device: torch.device) -> bool:
    """Only where it was measured to win."""
    hopper = torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and geometry.head_dim == 128 and geometry.dtype.itemsize == 2 and not geometry.exact


class CudnnChunks:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._built: set[tuple[int, float]] = set()

    def take(self, spans: Spans, pad_to: int) -> "tuple[_Pieces | None, Spans]":
        """Until the shapes are built there is a share even with no piece, since a warm-up may hold none that pays."""
        long = spans.ends - spans.starts > GRAIN // 2
        if pad_to or (self._built and not long.any()):
            return None, spans
        taken, left = [], list(zip(*(column[~long].tolist() for column in spans[:4]), strict=True))
        for start, end, first_row, table_start in zip(*(column[long].tolist() for column in spans[:4]), strict=True):
            for base in range(start // BLOCK * BLOCK, end, BLOCK):
                first = max(start, base)
                piece = Piece(first, min(end, base + BLOCK), first_row + first - start, table_start)
                if piece.pays():
                    taken.append(piece)
                else:
                    left.append(piece)
        if self._built and not taken:
            return None, spans
        tables = torch.tensor(spans.tables).pin_memory().to(self._device, non_blocking=True)
        starts, ends, first_rows, table_starts = np.array(left, np.int32).reshape(-1, 4).T
        return _Pieces(self, taken, tables), Spans(starts, ends, first_rows, table_starts, spans.tables)

    def build_shapes(self, q: Tensor, cache: Tensor, tables: Tensor, scale: float) -> None:
        if (q.stride(0), scale) in self._built:
            return
        self._built.add((q.stride(0), scale))
        block = gather_block(cache, tables, 0, 0, 0, BLOCK, q.dtype)
        for size in range(GRAIN, BLOCK + 1, GRAIN):
            queries = _placed(q[:0], 0, size)
            out, lse = _attend(queries, block[:, :size], scale, causal=True)
            fold_into(out, lse, *_attend(queries, block, scale, causal=False))


class _Pieces(NamedTuple):
    library: CudnnChunks
    pieces: list[Piece]
    tables: Tensor

    def attend(self, q: Tensor, cache: Tensor, out: Tensor, scale: float) -> Tensor:
        self.library.build_shapes(q, cache, self.tables, scale)
        for piece in self.pieces:
            rows = slice(piece.first_row, piece.first_row + piece.end - piece.start)
            result = self._attend_piece(piece, q[rows], cache, scale)
            if len(result) == len(out):
                return result
            out[rows] = result
        return out

    def _attend_piece(self, piece: Piece, q: Tensor, cache: Tensor, scale: float) -> Tensor:
        def block(first: int, size: int) -> Tensor:
            return gather_block(cache, self.tables, piece.table_start, first, piece.end, size, q.dtype)

        skipped, side = piece.start - piece.base, _padded(piece.end - piece.base)
        queries = _placed(q, skipped, side)
        out, lse = _attend(queries, block(piece.base, side), scale, causal=True)
        out, lse = out[skipped : skipped + len(q)], lse[:, skipped:]
        if piece.base and skipped:
            queries = _placed(q, 0, _padded(len(q)))
        for first in range(0, piece.base, BLOCK):
            fold_into(out, lse, *_attend(queries, block(first, BLOCK), scale, causal=False))
        return out


def _padded(tokens: int) -> int:
    return -(-tokens // GRAIN) * GRAIN


def _placed(q: Tensor, first: int, size: int) -> Tensor:
    """`size` rows that hold `q` from row `first` on. They keep q's strides, which are part of cuDNN's shape."""
    if len(q) == size:
        return q
    rows = torch.empty_strided((size, *q.shape[1:]), q.stride(), dtype=q.dtype, device=q.device)
    rows[:first] = 0
    rows[first : first + len(q)] = q
    rows[first + len(q) :] = 0
    return rows


def _attend(q: Tensor, keys_values: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Returns [rows, heads, head_dim], and the log of each softmax's total as [heads, rows]."""
    q_heads, keys, values = (x.transpose(0, 1).unsqueeze(0) for x in (q, *keys_values))
    out, lse = torch._scaled_dot_product_cudnn_attention(q_heads, keys, values, None, True, 0.0, causal, scale=scale)[
        :2
    ]
    return out[0].transpose(0, 1).contiguous(), lse.view(q.shape[1], len(q))
