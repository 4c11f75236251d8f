"""Divides a step's attention into work for the GPU. numpy only, with no loop over sequences.

A span of one token is cut along its keys into *splits*, since one row cannot fill the GPU. A longer span is cut
along its tokens into *blocks*, and if those are too few, each along its keys too. The kernels read both, and the page
tables, from one array of words:

    [number of splits, of blocks, 0, 0] [splits, 9 words each] [blocks, 8 words each] [page tables, end to end]
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Ints = npt.NDArray[np.signedinteger[Any]]

HEADER_WORDS = 4
# Row, position, table, index among the row's splits, their number, the row's arrival counter, first key, end of keys,
# and the place of the row's first partial result.
SPLIT_WORDS = 9
# First row, first position, table, tokens. Then as for a split: index among those of the same tokens, their number,
# their arrival counter, and the place of their first partial result.
BLOCK_WORDS = 8

# Exact attention cuts keys into segments at fixed positions. A segment's size doubles once its start reaches
# SEGMENT_GROWTH sizes, which keeps a context of 128k to 28 partial results.
FIRST_SEGMENT_TOKENS = 512
SEGMENT_GROWTH = 8

# Folding a row's splits takes a few microseconds, so rows are cut only to fill the GPU or to even out the work.
LEAST_SPLIT_TOKENS = 128
MOST_SPLITS = 32
LEAST_BLOCK_KEYS = 1024
# A wave is one program on each processor.
RESIDENT_WAVES = 2  # the waves that the registers hold at once
MOST_WAVES = 4
PROGRAMS_PER_PROCESSOR = 32
# A graph launches a block for the ragged end of each chunk that it may hold, and even an idle block takes time.
MOST_PADDED_CHUNKS = 16
KEPT_LAYOUTS = 8

HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype
    exact: bool
    fp8_cache: bool = False
    # A position is one vector of `head_dim`, which is every head's key and value.
    latent: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads or self.group > 128:
            raise ValueError(f"{self.heads} heads must be 1 to 128 times the {self.kv_heads} key-value heads")
        if not self.latent and not 1 <= self.head_dim <= 256:
            raise ValueError(f"head_dim must be from 1 to 256, not {self.head_dim}")
        if not 1 <= self.page_size <= 256:
            raise ValueError(f"page_size must be from 1 to 256, not {self.page_size}")
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"attention does not support {self.dtype}")

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype


class Tile(NamedTuple):
    queries: int  # a query is one head of one token
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # for each thread; the compiler chooses if None


class Spans(NamedTuple):
    starts: Ints
    ends: Ints
    first_rows: Ints
    table_starts: Ints
    tables: Ints

    def select(self, chosen: npt.NDArray[np.bool_]) -> "Spans":
        return Spans(
            self.starts[chosen], self.ends[chosen], self.first_rows[chosen], self.table_starts[chosen], self.tables
        )


class GpuPlan(NamedTuple):
    arrivals: Ints  # zeros, one for each counter and KV head, in which splits and blocks count themselves off
    words: Ints
    split_tile: Tile
    split_programs: int
    partials: int
    block_tile: Tile
    blocks: int
    block_partials: int = 0


class GpuWork(NamedTuple):
    plan: GpuPlan
    arrivals: torch.Tensor
    words: torch.Tensor


def ranks(counts: Ints) -> tuple[Ints, Ints]:
    """For groups of these sizes laid end to end: each member's group, and its index in that group."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def choose_tiles(geometry: Geometry, shared_bytes: int) -> tuple[Tile, Tile]:
    """The tiles of a split and of a block. Exact attention needs both to take the same number of keys."""
    queries = max(16, 1 << (geometry.group - 1).bit_length())
    if geometry.dtype == torch.float32:
        return Tile(queries, 32, 4, 2), Tile(max(queries, 32), 32, 8, 2)
    if shared_bytes < HOPPER_SHARED_BYTES:
        keys = 32 if geometry.head_dim > 128 else 64
        return Tile(queries, keys, 4, 2), Tile(max(queries, 64), keys, 4, 2)
    if geometry.head_dim > 128:
        return Tile(queries, 32, 4, 3), Tile(max(queries, 64), 32, 8, 3)
    if geometry.exact:  # its second accumulator leaves registers for fewer keys
        return Tile(queries, 64, 4, 3), Tile(128, 64, 8, 5)
    if geometry.fp8_cache:
        return Tile(queries, 128, 4, 3), Tile(128, 128, 8, 3)
    # Left to itself the compiler may fit a third program on each processor, which is slower than RESIDENT_WAVES.
    return Tile(queries, 128, 4, 2, registers=255), Tile(128, 128, 8, 3)


def segment_bounds(context_length: int) -> Ints:
    bounds, size = [0], FIRST_SEGMENT_TOKENS
    while bounds[-1] < context_length:
        bounds.append(bounds[-1] + size)
        if bounds[-1] >= SEGMENT_GROWTH * size:
            size *= 2
    return np.array(bounds)


class WorkPlanner:
    _least_split_tokens = LEAST_SPLIT_TOKENS

    def __init__(self, geometry: Geometry, context_length: int, processors: int, shared_bytes: int) -> None:
        self._geometry = geometry
        self._split_tile, self._block_tile = choose_tiles(geometry, shared_bytes)
        self._block_tokens = self._block_tile.queries // geometry.group
        self._bounds = segment_bounds(context_length)
        self._wave_splits = max(1, processors // geometry.kv_heads)
        self._resident_splits = max(1, RESIDENT_WAVES * processors // geometry.kv_heads)
        self._most_programs = processors * PROGRAMS_PER_PROCESSOR
        self._most_block_partials = 0 if geometry.exact else self._wave_splits
        # Rows are cut anew only when one reaches a new tile. The GPU waits for this plan if a step has drafts.
        self._layout = lru_cache(KEPT_LAYOUTS)(self._lay_out)

    def most_words(self, rows: int, tokens: int) -> int:
        """Bounds a padded batch's arrivals and words, apart from its page tables."""
        lists = SPLIT_WORDS * self._most_splits(rows) + BLOCK_WORDS * self._most_blocks(tokens)
        return (rows + self._most_block_partials) * self._geometry.kv_heads + HEADER_WORDS + lists

    def _most_blocks(self, tokens: int) -> int:
        return min(tokens, tokens // self._block_tokens + MOST_PADDED_CHUNKS)

    def _most_splits(self, rows: int) -> int:
        if self._geometry.exact:
            return rows * (len(self._bounds) - 1)
        return min(rows * MOST_SPLITS, rows + self._resident_splits)

    def plan(self, spans: Spans, graph_rows: int, graph_tokens: int) -> GpuPlan:
        """A graph's plan has room for `graph_rows` spans of one token and `graph_tokens` tokens of longer ones."""
        single = spans.ends - spans.starts == 1
        splits = self._splits(spans, single.nonzero()[0])
        blocks = self._blocks(spans, (~single).nonzero()[0])
        counters, block_partials = graph_rows or int(single.sum()), self._most_block_partials
        if len(blocks) and block_partials:
            # A graph's grid has no room set aside, since most of that for ragged ends is usually free.
            spare = self._most_blocks(graph_tokens) - len(blocks) if graph_tokens else block_partials
            blocks = _cut_deep_blocks(blocks, min(block_partials, spare + 1), counters)
        if not graph_tokens:
            block_partials = int(np.count_nonzero(blocks[:, 5] > 1))
        first_block_word = HEADER_WORDS + splits.size
        splits[:, 2] += first_block_word + blocks.size
        blocks[:, 2] += first_block_word + blocks.size
        header = np.array([len(splits), len(blocks), 0, 0], np.int32)
        words = np.concatenate((header, splits.ravel(), blocks.ravel(), spans.tables))
        # A graph's grid and workspace must serve any contexts.
        room = self._most_splits(graph_rows) if graph_rows else len(splits)
        kv_heads = self._geometry.kv_heads
        arrivals = np.zeros((counters + block_partials) * kv_heads, np.int32)
        programs = min(room * kv_heads, self._most_programs)
        if graph_tokens:  # most of its rows are chunks, so most of those programs would be idle
            programs = min(programs, MOST_WAVES * self._wave_splits * kv_heads)
        block_room = self._most_blocks(graph_tokens) if graph_tokens else len(blocks)
        return GpuPlan(arrivals, words, self._split_tile, programs, room, self._block_tile, block_room, block_partials)

    def _split_tokens(self, ends: Ints) -> Ints:
        """The keys in each row's splits, of which the last may have fewer."""
        total, longest, keys = int(ends.sum()), int(ends.max(initial=0)), self._split_tile.keys
        if len(ends) > 1.5 * self._wave_splits and longest < 1.25 * total / len(ends):
            tokens = longest  # enough rows, and of nearly one length
        else:
            # The full splits all start at once and end together, while the rests pass through the other places.
            tiles = int(((ends + (keys - 1)) // keys).sum())
            tokens = max(self._least_split_tokens, -(-tiles // self._resident_splits) * keys)
        return -(-np.maximum(tokens, -(-ends // MOST_SPLITS)) // keys) * keys

    def _cut(self, ends: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each split's row, its index in that row, its first key and its end."""
        if self._geometry.exact:
            owner, index = ranks(self._bounds.searchsorted(ends))
            return owner, index, self._bounds[index], self._bounds[index + 1]
        tokens = self._split_tokens(ends)
        owner, index = ranks(-(-ends // tokens))
        return owner, index, index * tokens[owner], (index + 1) * tokens[owner]

    def _lay_out(self, tiles: bytes) -> tuple[Ints, Ints]:
        """For rows of so many whole tiles, in int32: each split's row, and its words apart from that row's own."""
        ends = np.frombuffer(tiles, np.int32) * self._split_tile.keys
        owner, index, first, end = self._cut(ends)
        end, first_partial = np.minimum(end, ends[owner]), np.arange(len(owner)) - index
        blanks = np.zeros((3, len(owner)), np.int32)
        columns = (*blanks, index, np.bincount(owner)[owner], owner, first, end, first_partial)
        order = np.argsort(first - end, kind="stable")  # longest first, so that short work fills the tail
        return owner[order], np.stack(columns, axis=1, dtype=np.int32)[order]

    def _splits(self, spans: Spans, chosen: Ints) -> Ints:
        tiles = spans.starts[chosen] // self._split_tile.keys + 1
        owner, layout = self._layout(tiles.astype(np.int32, copy=False).tobytes())
        span, splits = chosen[owner], layout.copy()
        splits[:, 0], splits[:, 1], splits[:, 2] = spans.first_rows[span], spans.starts[span], spans.table_starts[span]
        splits[:, 7] = np.minimum(layout[:, 7], spans.ends[span])
        return splits

    def _blocks(self, spans: Spans, chosen: Ints) -> Ints:
        if not len(chosen):
            return np.zeros((0, BLOCK_WORDS), np.int32)
        tokens = self._block_tokens
        owner, index = ranks((spans.ends[chosen] - spans.starts[chosen] + (tokens - 1)) // tokens)
        span = chosen[owner]
        positions = spans.starts[span] + index * tokens
        rows = spans.first_rows[span] + index * tokens
        blocks = np.zeros((len(span), BLOCK_WORDS), np.int32)
        blocks[:, :4].T[:] = rows, positions, spans.table_starts[span], np.minimum(spans.ends[span] - positions, tokens)
        blocks[:, 5] = 1
        return blocks[np.argsort(-positions)]


def _cut_deep_blocks(blocks: Ints, places: int, first_counter: int) -> Ints:
    """Shares `places` out among the blocks by their keys. At most that many of the results are partial."""
    keys = blocks[:, 1].astype(np.int64) + blocks[:, 3]
    # To the nearest, or the blocks of one chunk would get different numbers. If that gives too many, then downwards.
    shares = np.minimum(keys * places / keys.sum(), keys // LEAST_BLOCK_KEYS)
    counts = np.maximum(shares.round(), 1).astype(np.int32)
    if counts[counts > 1].sum() > places:
        counts = np.maximum(shares, 1).astype(np.int32)
    if counts.max() == 1:
        return blocks
    owner, index = ranks(counts)
    partials = np.where(counts > 1, counts, 0)
    first, blocks = (partials.cumsum() - partials)[owner], blocks[owner]
    blocks[:, 4:].T[:] = index, counts[owner], first_counter + first, first
    return blocks
