"""A mixture of experts on a GPU. Grids depend on the number of rows alone, so a CUDA graph can hold it.

A *pair* is a row and one of its choices. The router appends each pair to its expert's list, so nothing is sorted. The
products cut every list into tiles, and a program finds its own from the lists' lengths. It computes the transpose, so
that weights fill the fixed side of the tensor cores' tile. The order within a list varies, and changes no result:
a pair's sums involve no other pair, and a row's pairs are added up in the order of its choices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.experts import ExpertWeights, Routing, Shared, Stack
from baton.kernels.experts_choice_triton import choose, routing_constants, weigh
from baton.kernels.experts_row_triton import RowTiles, mix_row
from baton.kernels.fp8 import FP8
from baton.kernels.linear_triton import Tile, launches_early
from baton.kernels.norm_triton import rms_norm

ROUTER_ROWS = 16
ROUTER_TILE_BYTES = 2**15
SUM_BLOCK = 1024


class Tiles(NamedTuple):
    gate_up: Tile
    down: Tile


FEW = Tiles(Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 3))
SOME = Tiles(Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 4))
MANY = Tiles(Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 8, 3))


@triton.jit(do_not_specialize=["rows"])
def _expert_lists(
    normed: tl.tensor, router: tl.tensor, bias: tl.tensor | None, slots: tl.tensor, lengths: tl.tensor,
    lists: tl.tensor, gates: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    FIRST: tl.constexpr, HELD: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr, NORMALISE: tl.constexpr, SCALE: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A pair that this rank does not compute gets a gate of 0."""
    row, every = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, EXPERTS_BLOCK)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    logits = tl.zeros([ROWS, EXPERTS_BLOCK], tl.float32)
    for first in range(0, HIDDEN, STEP):
        inner = first + tl.arange(0, STEP)[None, :]
        x = tl.load(normed + row.to(tl.int64) * HIDDEN + inner, (row < rows) & (inner < HIDDEN), 0.0)
        weights = tl.load(router + every[:, None] * HIDDEN + inner, (every[:, None] < EXPERTS) & (inner < HIDDEN), 0.0)
        logits = tl.dot(x, weights.T, logits, input_precision="ieee")
    places = choose(logits, bias, EXPERTS, CHOSEN, GROUPS, CHOSEN_GROUPS)
    picked = (places >= 0) & (tl.load(slots + row, row < rows, -1) >= 0)
    pairs, expert = row * CHOSEN + places, tl.broadcast_to(every[None, :] - FIRST, places.shape)
    wanted = picked & (expert >= 0) & (expert < HELD)
    own_gates = weigh(logits, places, EXPERTS, bias is not None, NORMALISE, SCALE)
    tl.store(gates + pairs, tl.where(wanted, own_gates, 0.0), (places >= 0) & (row < rows))
    tl.store(lists + expert * rows + tl.atomic_add(lengths + expert, 1, wanted, sem="relaxed"), pairs, wanted)
    tl.atomic_add(counts + every, tl.sum(picked.to(tl.int32), 0).to(tl.int64), every < EXPERTS, sem="relaxed")


@triton.jit
def _multiply(
    acc: tl.tensor, x: tl.tensor, values: tl.tensor, scales: tl.tensor | None, zeros: tl.tensor | None,
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, IN: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the product of `x` and the matrix's `rows`, from input `first` on. A step lies within one group."""
    packing: tl.constexpr = 1 if zeros is None else 2
    inner = first // packing + tl.arange(0, x.shape[1] // packing)[None, :]
    weights = tl.load(values + rows[:, None] * (IN // packing) + inner, live[:, None] & (inner < IN // packing), 0.0)
    if GROUP:
        groups = rows * ((IN + GROUP - 1) // GROUP) + first // GROUP
        if zeros is not None:
            weights = tl.interleave(weights & 15, weights >> 4).to(tl.int8)
            weights -= (tl.load(zeros + groups, live, 0) + 8)[:, None]
        weights = weights.to(tl.float32) * tl.load(scales + groups, live, 0.0)[:, None]
    return tl.dot(weights.to(x.dtype), x.T, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def _expert_products(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor | None, zeros: tl.tensor | None, lengths: tl.tensor,
    lists: tl.tensor, out: tl.tensor, rows: tl.tensor,
    GATED: tl.constexpr, CHOSEN: tl.constexpr, HELD_BLOCK: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`out` has a row for each pair. So has `x`, unless GATED, which gives silu(gate) * up of the pair's row."""
    strips: tl.constexpr = (OUT + STRIP - 1) // STRIP
    tile, outputs = tl.program_id(0) // strips, tl.program_id(0) % strips * STRIP + tl.arange(0, STRIP)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    every = tl.arange(0, HELD_BLOCK)
    tiles = tl.cdiv(tl.load(lengths + every), ROWS)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert == HELD_BLOCK:  # the grid is for the worst case
        return
    index = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    listed, live = index < tl.load(lengths + expert), outputs < OUT
    pairs = tl.load(lists + expert * rows + index, listed, 0).to(tl.int64)
    x += (pairs // CHOSEN if GATED else pairs)[:, None] * IN
    weight_rows = expert.to(tl.int64) * (2 * OUT if GATED else OUT) + outputs
    acc, up = tl.zeros([STRIP, ROWS], tl.float32), tl.zeros([STRIP, ROWS], tl.float32)
    for first in range(0, IN, STEP):
        inner = first + tl.arange(0, STEP)[None, :]
        x_tile = tl.load(x + inner, listed[:, None] & (inner < IN), 0.0)
        acc = _multiply(acc, x_tile, values, scales, zeros, weight_rows, live, first, IN, GROUP)
        if GATED:
            up = _multiply(up, x_tile, values, scales, zeros, weight_rows + OUT, live, first, IN, GROUP)
    if scales is not None and GROUP == 0:
        acc *= tl.load(scales + weight_rows, live, 0.0)[:, None]
        if GATED:
            up *= tl.load(scales + weight_rows + OUT, live, 0.0)[:, None]
    if GATED:
        acc *= tl.sigmoid(acc) * up
    tl.store(out + pairs[None, :] * OUT + outputs[:, None], acc, listed[None, :] & live[:, None])


@triton.jit
def _expert_sums(
    parts: tl.tensor, gates: tl.tensor, base: tl.tensor | None, out: tl.tensor,
    CHOSEN: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(CHOSEN):
        gate = tl.load(gates + row * CHOSEN + place)
        part = tl.load(parts + (row * CHOSEN + place) * HIDDEN + columns, inside).to(tl.float32)
        total += tl.where(gate != 0, gate * part, 0.0)  # a part that nothing computed may hold anything
    if base is not None:
        total += tl.load(base + row * HIDDEN + columns, inside).to(tl.float32)
    tl.store(out + row * HIDDEN + columns, total, inside)


class TritonExperts:
    """With `exact`, every number of rows runs the same compiled kernels."""

    def __init__(self, weights: ExpertWeights, routing: Routing, exact: bool) -> None:
        values = weights.down.values
        if values.is_cuda and values.dtype == FP8 and torch.cuda.get_device_capability(values.device) < (8, 9):
            raise ValueError("FP8 needs a GPU of compute capability 8.9 or more")
        self._weights = weights
        self._routing = routing
        self._exact = exact
        self.row_tiles = None if exact or weights.down.zeros is not None else RowTiles()
        self.weight_bytes = weights.gate_up.nbytes + weights.down.nbytes
        self.counts = torch.zeros(routing.experts, dtype=torch.int64, device=weights.norm.device)

    def __call__(self, x: Tensor, residual: Tensor, slots: Tensor, shared: Shared | None) -> tuple[Tensor, Tensor]:
        weights, routing = self._weights, self._routing
        x, residual = x.contiguous(), residual.contiguous()
        if len(x) == 1 and self.row_tiles:
            return mix_row(x, residual, slots, shared, weights, routing, self.counts, self.row_tiles)
        (rows, hidden), held, early = x.shape, len(weights.held), launches_early(x)
        lengths = x.new_zeros(triton.next_power_of_2(held), dtype=torch.int32)
        lists, gates = lengths.new_empty(held, rows), x.new_empty(rows, routing.chosen, dtype=torch.float32)
        normed, residual = rms_norm(x, residual, weights.norm, weights.eps)
        step = min(max(ROUTER_TILE_BYTES // x.itemsize // triton.next_power_of_2(routing.experts), 16), 256)
        _expert_lists[(triton.cdiv(rows, ROUTER_ROWS),)](
            normed, weights.router, weights.bias, slots, lengths, lists, gates, self.counts, rows,
            weights.held.start, held, hidden, ROUTER_ROWS, step, early, routing.normalise, routing.scale,
            **routing_constants(routing), launch_pdl=early, num_stages=4 if early else 2,
        )  # fmt: skip
        tiles = self._choose_tiles(rows)
        gated = self._products(normed, weights.gate_up, lengths, lists, tiles.gate_up, gated=True)
        parts = self._products(gated, weights.down, lengths, lists, tiles.down, gated=False)
        base, out = shared(normed) if shared else None, torch.empty_like(x)
        _expert_sums[rows, triton.cdiv(hidden, SUM_BLOCK)](
            parts, gates, base, out, routing.chosen, hidden, SUM_BLOCK, early, launch_pdl=early
        )
        return out, residual

    def _choose_tiles(self, rows: int) -> Tiles:
        """A list that needs a second tile reads its expert twice, so a tile is well above the mean list."""
        mean = rows * self._routing.chosen / self._routing.experts
        return SOME if self._exact or 8 < mean <= 48 else FEW if mean <= 8 else MANY

    def _products(self, x: Tensor, stack: Stack, lengths: Tensor, lists: Tensor, tile: Tile, gated: bool) -> Tensor:
        (held, rows), chosen, early = lists.shape, self._routing.chosen, launches_early(x)
        outputs, inputs = len(stack.values) // held // (2 if gated else 1), stack.inputs
        group = stack.group if stack.has_groups else 0
        out = x.new_empty(rows * chosen, outputs)
        most_tiles = min(rows * chosen, held + rows * chosen // tile.rows)
        step = min(tile.step * 2 // x.itemsize, group or tile.step)
        _expert_products[(most_tiles * triton.cdiv(outputs, tile.strip),)](
            x, stack.values, stack.scales, stack.zeros, lengths, lists, out, rows,
            gated, chosen, len(lengths), outputs, inputs, group, tile.rows, tile.strip, step, early,
            launch_pdl=early, num_warps=tile.warps, num_stages=tile.stages if early else 2,  # Hopper's shared memory
        )  # fmt: skip
        return out
