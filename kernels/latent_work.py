"""Divides a step's latent attention into work for the GPU. numpy only.

Decode rows and short chunks attend to the latents themselves, as the splits and blocks of `attention_work.py`. All
heads share a latent, so a *group* is just as many heads as one program has registers for.

That takes 3.4 times the arithmetic of plain attention at DeepSeek's sizes. So a *long* chunk has its sequence's latents
expanded into keys and values, which costs about what 170 of its tokens save.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from baton.kernels.attention_work import (
    BLOCK_WORDS,
    HEADER_WORDS,
    HOPPER_SHARED_BYTES,
    MOST_WAVES,
    SPLIT_WORDS,
    Geometry,
    GpuPlan,
    Ints,
    Spans,
    Tile,
    WorkPlanner,
    ranks,
)

# A row that is split: the row, the place of its first partial result, and their number, which is 0 in padding.
FOLD_WORDS = 3
LEAST_LONG_TOKENS = 256
# Bounds the copy of the latents that a step expands. Further chunks attend to them in place.
MOST_LONG_KEYS = 2**18
# Long chunks' tokens times their keys and heads, past which expanding saves more time than a graph does.
MOST_GRAPH_SCORES = 2**25


class LatentTiles(NamedTuple):
    split: Tile
    block: Tile
    long: Tile  # its queries are tokens of one head


class LatentPlan(NamedTuple):
    absorbed: GpuPlan
    group: int
    # No later row attends to the latents themselves.
    absorbed_rows: int
    folds: Ints
    long_tile: Tile
    # Each is a first row, a first position, where its sequence starts in `long_slots`, and a number of tokens.
    long_blocks: Ints
    long_slots: Ints

    @property
    def sections(self) -> tuple[Ints, ...]:
        return self.folds, self.absorbed.words, self.long_blocks, self.long_slots


class LatentWork(NamedTuple):
    plan: LatentPlan
    folds: torch.Tensor
    words: torch.Tensor
    long_blocks: torch.Tensor
    long_slots: torch.Tensor


def choose_tiles(geometry: Geometry, shared_bytes: int) -> LatentTiles:
    """Two tiles of 64 latents fill most of an H100's shared memory. Exact splits and blocks have one shape."""
    if geometry.dtype == torch.float32:
        return LatentTiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(32, 16, 8, 1))
    if shared_bytes < HOPPER_SHARED_BYTES:
        return LatentTiles(Tile(16, 32, 4, 2), Tile(16, 32, 4, 2), Tile(64, 32, 4, 2))
    narrow, wide, long = Tile(16, 64, 8, 2), Tile(32, 64, 8, 2), Tile(128, 64, 8, 3)
    if geometry.fp8_cache:  # a tile is widened in registers
        return LatentTiles(Tile(16, 32, 8, 4), Tile(16, 32, 8, 4), long)
    if geometry.exact:
        return LatentTiles(narrow, narrow, long)
    if geometry.heads > narrow.queries:
        return LatentTiles(wide, wide, long)
    # A second group of four warps would only repeat the first one's scores. The tiles above need it for its registers.
    return LatentTiles(narrow._replace(warps=4), wide, long)


class LatentPlanner(WorkPlanner):
    def __init__(self, geometry: Geometry, context_length: int, processors: int, shared_bytes: int) -> None:
        tiles = choose_tiles(geometry, shared_bytes)
        group = max(size for size in range(1, tiles.split.queries + 1) if geometry.heads % size == 0)
        super().__init__(replace(geometry, kv_heads=geometry.heads // group), context_length, processors, shared_bytes)
        self._split_tile, self._block_tile, self._long_tile = tiles
        self._block_tokens = tiles.block.queries // group
        # A processor holds one program. Folding is a kernel of its own, so even one tile is worth a split.
        self._resident_splits = self._wave_splits
        self._least_split_tokens = tiles.split.keys
        self._most_programs = MOST_WAVES * processors
        self._most_block_partials = 0

    def most_words(self, rows: int, tokens: int) -> int:
        return super().most_words(rows, tokens) + FOLD_WORDS * rows

    def plan_latent(self, spans: Spans, graph_rows: int, graph_tokens: int) -> LatentPlan:
        """A graph expands nothing, since it cannot know how many keys there are. Nor does exact attention."""
        long_blocks = long_slots = np.zeros(0, np.int32)
        absorbed_rows = graph_tokens or graph_rows
        if not absorbed_rows:
            if (long := self._are_long(spans)).any():
                long_blocks, long_slots = self._long(spans.select(long))
                spans = spans.select(~long)
            absorbed_rows = int((spans.first_rows + spans.ends - spans.starts).max(initial=0))
        plan = self.plan(spans, graph_rows, graph_tokens)
        splits = plan.words[HEADER_WORDS:][: plan.words[0] * SPLIT_WORDS].reshape(-1, SPLIT_WORDS)
        firsts = splits[splits[:, 3] == 0]
        folds = np.zeros((graph_rows or len(firsts), FOLD_WORDS), np.int32)
        folds[: len(firsts)] = firsts[:, (0, 8, 4)]
        group = self._geometry.group
        return LatentPlan(plan, group, absorbed_rows, folds.ravel(), self._long_tile, long_blocks, long_slots)

    def suits_graphs(self, spans: Spans) -> bool:
        long = spans.select(self._are_long(spans))
        return int((long.ends - long.starts) @ long.ends.astype(np.int64)) * self._geometry.heads <= MOST_GRAPH_SCORES

    def _are_long(self, spans: Spans) -> npt.NDArray[np.bool_]:
        long = (spans.ends - spans.starts >= LEAST_LONG_TOKENS) & (not self._geometry.exact)
        return long & ((spans.ends * long).cumsum() <= MOST_LONG_KEYS)

    def _long(self, spans: Spans) -> tuple[Ints, Ints]:
        tokens, page_size = self._long_tile.queries, self._geometry.page_size
        owner, index = ranks((spans.ends - spans.starts + (tokens - 1)) // tokens)
        positions = spans.starts[owner] + index * tokens
        blocks = np.zeros((len(owner), BLOCK_WORDS), np.int32)
        blocks[:, 0], blocks[:, 1] = spans.first_rows[owner] + index * tokens, positions
        blocks[:, 2] = (spans.ends.cumsum() - spans.ends)[owner]
        blocks[:, 3] = np.minimum(spans.ends[owner] - positions, tokens)
        owner, keys = ranks(spans.ends)
        slots = spans.tables[spans.table_starts[owner] + keys // page_size] * page_size + keys % page_size
        return blocks[np.argsort(-positions)].ravel(), slots
