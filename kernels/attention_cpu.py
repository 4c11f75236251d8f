"""Paged attention on the CPU.

A step is cut into *groups*: decode rows of similar length, or a run of one chunk's tokens. A layer costs each group
one gather and a few batched calls. Indexes and masks are made once a step, for each window.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

from baton.kernels.attention_work import Geometry, Ints, Spans

CHUNK_GROUP_TOKENS = 256
# Rows join a group while its gathered keys and values stay in the cache, and while padding one to the longest
# costs less than a call of its own.
GROUP_VALUES = 1 << 19
PADDING_VALUES = 1 << 16

# The exact path multiplies matrices of one shape only, so the BLAS has no choice that a batch could sway.
TILE_QUERIES = 8
TILE_KEYS = 128
EXACT_PART_SCORES = 1 << 21


class Group(NamedTuple):
    rows: torch.Tensor  # [sequences * tokens]
    gather: torch.Tensor  # [2, sequences, kv_heads, keys]; where keys and values lie among the cache's vectors
    mask: torch.Tensor  # [sequences, 1, tokens, keys]; 0 or -inf
    bags: torch.Tensor | None = None  # [sequences * heads, keys]; each head's values, for summing them in place


class CpuWork:
    def __init__(self, geometry: Geometry, spans: Spans) -> None:
        self._geometry = geometry
        self._spans = spans
        self._groups: dict[int, list[Group]] = {}

    def groups(self, window: int) -> list[Group]:
        if window not in self._groups:
            self._groups[window] = [*self._decode_groups(window), *self._chunk_groups(window)]
        return self._groups[window]

    def _key_range(self, starts: Ints, ends: Ints, window: int) -> tuple[Ints, Ints]:
        """The first key and the number of keys to gather for these tokens; whole tiles when exact."""
        tile = TILE_KEYS if self._geometry.exact else 1
        firsts = np.maximum(starts + 1 - window, 0) // tile * tile
        return firsts, (ends - firsts + (tile - 1)) // tile * tile

    def _gather(self, chosen: Ints, keys: Ints, ends: Ints) -> torch.Tensor:
        """Keys past a sequence's end repeat its last one, since unwritten positions may hold NaN."""
        kv_heads, page_size = self._geometry.kv_heads, self._geometry.page_size
        keys = np.minimum(keys, ends[:, None] - 1)
        pages = self._spans.tables[self._spans.table_starts[chosen, None] + keys // page_size].astype(np.int64)
        vectors = pages * (2 * kv_heads * page_size) + keys % page_size
        planes = np.arange(2 * kv_heads).reshape(2, 1, kv_heads, 1) * page_size
        return torch.from_numpy(vectors[None, :, None, :] + planes)

    def _mask(self, distances: Ints, window: int) -> torch.Tensor:
        visible = (distances >= 0) & (distances < window)
        return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)))

    def _decode_groups(self, window: int) -> Iterator[Group]:
        spans = self._spans
        values_per_key = 2 * self._geometry.kv_heads * self._geometry.head_dim
        firsts, counts = self._key_range(spans.starts, spans.ends, window)
        waiting = (spans.ends - spans.starts == 1).nonzero()[0]
        waiting = waiting[np.argsort(-counts[waiting])]
        while len(waiting):
            longest = int(counts[waiting[0]])
            fitting = waiting[: max(1, GROUP_VALUES // (longest * values_per_key))]
            chosen = fitting[(longest - counts[fitting]) <= PADDING_VALUES // values_per_key]
            waiting = waiting[len(chosen) :]
            keys = firsts[chosen, None] + np.arange(longest)
            mask = self._mask(spans.starts[chosen, None] - keys, window)[:, None, None, :]
            gather = self._gather(chosen, keys, spans.ends[chosen])
            bags = None if self._geometry.exact else gather[1].flatten(0, 1).repeat_interleave(self._geometry.group, 0)
            yield Group(torch.from_numpy(spans.first_rows[chosen]), gather, mask, bags)

    def _chunk_groups(self, window: int) -> Iterator[Group]:
        spans = self._spans
        for span in (spans.ends - spans.starts > 1).nonzero()[0]:
            span_start, span_end = int(spans.starts[span]), int(spans.ends[span])
            for start in range(span_start, span_end, CHUNK_GROUP_TOKENS):
                end = min(start + CHUNK_GROUP_TOKENS, span_end)
                (first,), (count,) = self._key_range(np.array([start]), np.array([end]), window)
                gather = self._gather(np.array([span]), first + np.arange(count)[None], np.array([end]))
                # With the tokens in reverse, each row of the mask is the row above moved left by one key,
                # so the whole mask is a view of one line.
                line = self._mask(end - 1 - first - np.arange(count + end - start), window)
                mask = line.as_strided((1, 1, end - start, int(count)), (0, 0, 1, 1))
                rows = torch.arange(end - 1, start - 1, -1) + (int(spans.first_rows[span]) - span_start)
                yield Group(rows, gather, mask)


def attend(
    q: torch.Tensor, cache: torch.Tensor, geometry: Geometry, work: CpuWork, scale: float, window: int
) -> torch.Tensor:
    vectors = cache.view(-1, geometry.head_dim)
    out = q.new_zeros(q.shape)
    for rows, gather, mask, bags in work.groups(window):
        queries = q.index_select(0, rows).float().mul_(scale)
        if bags is not None and cache.dtype == q.dtype:
            result = _attend_rows(queries, _select(vectors, gather[0]), vectors, mask, bags)
        else:
            k, v = _select(vectors, gather)
            result = (_attend_exactly if geometry.exact else _attend_gathered)(queries, k, v, mask)
        out.index_copy_(0, rows, result.reshape(queries.shape).to(q.dtype))
    return out


def _select(vectors: torch.Tensor, indexes: torch.Tensor) -> torch.Tensor:
    return torch.embedding(vectors, indexes).float()


def _attend_rows(
    q: torch.Tensor, k: torch.Tensor, vectors: torch.Tensor, mask: torch.Tensor, bags: torch.Tensor
) -> torch.Tensor:
    """Decode is bound by memory, and an embedding bag is a weighted sum that reads the values where they lie."""
    scores = q.view(*k.shape[:2], -1, k.shape[3]) @ k.mT
    weights = scores.add_(mask).softmax(3).view(bags.shape).to(vectors.dtype)
    return embedding_bag(bags, vectors, mode="sum", per_sample_weights=weights)


def _attend_gathered(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    q = q.unflatten(0, (len(k), -1)).transpose(1, 2)
    return scaled_dot_product_attention(q, k, v, mask, scale=1, enable_gqa=True).transpose(1, 2)


def _attend_exactly(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    sequences, kv_heads, keys, head_dim = k.shape
    tokens, group = mask.shape[2], q.shape[1] // kv_heads
    q = q.view(sequences, tokens, kv_heads, group, head_dim)
    if tokens == 1:
        return _attend_tiles(q, k, v, mask)
    # A chunk's scores grow with tokens times keys, so it goes in parts.
    out = torch.empty_like(q)
    step = max(TILE_QUERIES, EXACT_PART_SCORES // (group * keys))
    for head, start in product(range(kv_heads), range(0, tokens, step)):
        part, one = slice(start, start + step), slice(head, head + 1)
        out[:, part, one] = _attend_tiles(q[:, part, one], k[:, one], v[:, one], mask[:, :, part])
    return out


def _attend_tiles(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """q is [sequences, tokens, kv_heads, group, head_dim], as is the result.

    A query's maximum is the same in any order. Its sums run within a tile of keys, then over the tiles from first to
    last, where a tile that it cannot see adds exactly zero.
    """
    sequences, tokens, kv_heads, group, head_dim = q.shape
    pairs, tiles, queries = sequences * kv_heads, k.shape[2] // TILE_KEYS, tokens * group
    q = pad(q.transpose(1, 2).reshape(pairs, 1, queries, head_dim), (0, 0, 0, -queries % TILE_QUERIES))
    k = k.reshape(pairs, tiles, TILE_KEYS, head_dim)
    scores = _tile_products(q.expand(-1, tiles, -1, -1), k.transpose(2, 3))  # [pairs, tiles, padded queries, TILE_KEYS]
    weights = scores[:, :, :queries]
    mask = mask.unflatten(3, (tiles, TILE_KEYS)).transpose(2, 3).unsqueeze(4)
    weights.view(sequences, kv_heads, tiles, tokens, group, TILE_KEYS).add_(mask)
    weights.sub_(weights.amax(3, keepdim=True).amax(1, keepdim=True)).exp_()
    totals = scores.sum(3, keepdim=True)[:, :, :queries].cumsum(1)[:, -1]
    sums = _tile_products(scores, v.reshape(pairs, tiles, TILE_KEYS, head_dim))[:, :, :queries].cumsum(1)[:, -1]
    return (sums / totals).view(sequences, kv_heads, tokens, group, head_dim).transpose(1, 2)


def _tile_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right` over two batch dimensions, TILE_QUERIES rows at a time."""
    pairs, tiles, rows, inner = left.shape
    left, right = left.flatten(0, 1), right.flatten(0, 1)
    if rows == TILE_QUERIES:
        return torch.bmm(left, right).unflatten(0, (pairs, tiles))
    blocks = rows // TILE_QUERIES
    out = torch.empty(pairs * tiles, blocks, TILE_QUERIES, right.shape[2])
    for a, b, result in zip(left, right, out, strict=True):
        torch.bmm(a.view(blocks, TILE_QUERIES, inner), b.expand(blocks, -1, -1), out=result)
    return out.view(pairs, tiles, rows, -1)
