"""A mixture of experts for one row, in three launches: the norm and the router, the gates and ups, and the downs.

A launch costs as much as a twentieth of the layer here, so none is spent on choosing, grouping or summing: each program
works the choice out again from the logits. A program is one warp, which reads a few rows of weights straight into
registers. The downs know their experts before the gates are done, and start to read while those finish.
Shared experts take the places after the chosen ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.experts import ExpertWeights, Routing, Shared
from baton.kernels.experts_choice_triton import choose, routing_constants, weigh
from baton.kernels.linear_triton import launches_early
from baton.kernels.norm_triton import normed_row


class RowTiles(NamedTuple):
    router_strip: int = 2
    gate_strip: int = 1
    gate_step: int = 2048
    gate_warps: int = 1
    # The weights that a program of the downs reads at once, of all its places.
    down_tile: int = 2048
    down_warps: int = 1
    # With no more, an H100 holds the programs for 2,048 outputs all at once.
    down_registers: int = 128


@triton.jit
def _expert_logits(
    x: tl.tensor, residual: tl.tensor, norm: tl.tensor, router: tl.tensor, normed: tl.tensor, total: tl.tensor,
    logits: tl.tensor, eps: float,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, STRIP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    expert, columns = tl.program_id(1) * STRIP + tl.arange(0, STRIP), tl.arange(0, BLOCK)
    inside = (expert < EXPERTS)[:, None] & (columns < HIDDEN)[None, :]
    weights = tl.load(router + expert[:, None] * HIDDEN + columns[None, :], inside, 0.0)
    row = normed_row(x, residual, norm, total, eps, HIDDEN, BLOCK, EARLY).to(x.dtype.element_ty)
    tl.store(normed + columns, row, (columns < HIDDEN) & (tl.program_id(1) == 0))
    tl.store(logits + expert, tl.sum(weights.to(tl.float32) * row.to(tl.float32)[None, :], 1), expert < EXPERTS)


@triton.jit
def _products(
    tile: tl.tensor, x: tl.tensor, scales: tl.tensor | None, rows: tl.tensor, wanted: tl.tensor, first: tl.tensor,
    IN: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sums of every eight inputs from `first` on. Those are one thread's, and lie within one group."""
    sums = tl.sum((tile.to(tl.float32) * x.to(tl.float32)).reshape(tile.shape[0], tile.shape[1] // 8, 8), 2)
    if GROUP:
        inner = first + tl.arange(0, sums.shape[1])[None, :] * 8
        groups = rows[:, None] * ((IN + GROUP - 1) // GROUP) + inner // GROUP
        sums *= tl.load(scales + groups, wanted[:, None] & (inner < IN), 0.0)
    return sums


@triton.jit
def _expert_row_gates(
    normed: tl.tensor, logits: tl.tensor, bias: tl.tensor | None, slots: tl.tensor, values: tl.tensor,
    scales: tl.tensor | None, shared: tl.tensor | None, gated: tl.tensor, SHARED: tl.constexpr,
    FIRST: tl.constexpr, HELD: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    STRIP: tl.constexpr, STEP: tl.constexpr, WAIT_FIRST: tl.constexpr, WAIT_LAST: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    place, outputs = tl.program_id(1), tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    is_token = tl.load(slots) >= 0
    if WAIT_FIRST:
        gdc_wait()
        gdc_launch_dependents()
    every = tl.arange(0, EXPERTS_BLOCK)[None, :]
    places = choose(tl.load(logits + every, every < EXPERTS, 0.0), bias, EXPERTS, CHOSEN, GROUPS, CHOSEN_GROUPS)
    expert = tl.sum(tl.sum(tl.where(places == place, every, 0), 1)) - FIRST
    wanted = (outputs < WIDTH) & is_token & (expert >= 0) & (expert < HELD)
    rows = expert.to(tl.int64) * 2 * WIDTH + outputs
    starts, to_up = values + rows[:, None] * HIDDEN, WIDTH * HIDDEN
    if SHARED:
        is_shared = place >= CHOSEN
        wanted = tl.where(is_shared, outputs < WIDTH, wanted)
        starts = tl.where(is_shared, shared + ((place - CHOSEN) * WIDTH + outputs)[:, None] * HIDDEN, starts)
        to_up = tl.where(is_shared, SHARED * WIDTH * HIDDEN, to_up)
    gate, up = tl.zeros([STRIP], tl.float32), tl.zeros([STRIP], tl.float32)
    for first in range(0, HIDDEN, STEP):
        inner = first + tl.arange(0, STEP)[None, :]
        gates, inside = starts + inner, wanted[:, None] & (inner < HIDDEN)
        gate_tile = tl.load(gates, inside, 0.0, eviction_policy="evict_first")
        up_tile = tl.load(gates + to_up, inside, 0.0, eviction_policy="evict_first")
        x = tl.load(normed + inner, inner < HIDDEN, 0.0)
        gate += tl.sum(_products(gate_tile, x, scales, rows, wanted, first, HIDDEN, GROUP), 1)
        up += tl.sum(_products(up_tile, x, scales, rows + WIDTH, wanted, first, HIDDEN, GROUP), 1)
    if scales is not None and GROUP == 0:
        gate *= tl.load(scales + rows, wanted, 0.0)
        up *= tl.load(scales + rows + WIDTH, wanted, 0.0)
    if WAIT_LAST:
        gdc_wait()
        gdc_launch_dependents()
    tl.store(gated + place * WIDTH + outputs, gate * tl.sigmoid(gate) * up, outputs < WIDTH)


@triton.jit
def _expert_row_downs(
    gated: tl.tensor, logits: tl.tensor, bias: tl.tensor | None, slots: tl.tensor, values: tl.tensor,
    scales: tl.tensor | None, shared: tl.tensor | None, base: tl.tensor | None, out: tl.tensor, counts: tl.tensor,
    SHARED: tl.constexpr, FIRST: tl.constexpr, HELD: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, PLACES: tl.constexpr, STEP: tl.constexpr, EARLY: tl.constexpr,
    NORMALISE: tl.constexpr, SCALE: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one output over all the chosen experts. The logits are older than the kernel before."""
    output, place, every = tl.program_id(0), tl.arange(0, PLACES), tl.arange(0, EXPERTS_BLOCK)[None, :]
    own_logits = tl.load(logits + every, every < EXPERTS, 0.0)
    places = tl.where(tl.load(slots) >= 0, choose(own_logits, bias, EXPERTS, CHOSEN, GROUPS, CHOSEN_GROUPS), -1)
    is_at = places == place[:, None]
    expert = tl.max(tl.where(is_at, every, -1), 1) - FIRST
    wanted = (expert >= 0) & (expert < HELD)
    rows = tl.where(wanted, expert, 0).to(tl.int64) * HIDDEN + output
    inner = tl.arange(0, STEP)[None, :]
    weights, gated = values + rows[:, None] * WIDTH, gated + place[:, None] * WIDTH
    is_shared = (place >= CHOSEN) & (place < CHOSEN + SHARED)
    if SHARED:
        weights = tl.where(is_shared[:, None], shared + (output * SHARED + place - CHOSEN)[:, None] * WIDTH, weights)
        wanted |= is_shared
    tile = tl.load(weights + inner, wanted[:, None] & (inner < WIDTH), 0.0, eviction_policy="evict_first")
    gates = tl.sum(tl.where(is_at, weigh(own_logits, places, EXPERTS, bias is not None, NORMALISE, SCALE), 0.0), 1)
    gates = tl.where(is_shared, 1.0, gates)
    if scales is not None and GROUP == 0:
        gates *= tl.load(scales + rows, wanted, 0.0)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    acc = tl.zeros([PLACES, STEP // 8], tl.float32)
    for first in range(0, WIDTH, STEP):
        ahead = first + STEP + inner
        next_tile = tl.load(weights + ahead, wanted[:, None] & (ahead < WIDTH), 0.0, eviction_policy="evict_first")
        x = tl.load(gated + first + inner, wanted[:, None] & (first + inner < WIDTH), 0.0)
        acc += _products(tile, x, scales, rows, wanted, first, WIDTH, GROUP)
        tile = next_tile
    total = tl.sum(tl.sum(acc, 1) * gates)
    if base is not None:
        total += tl.load(base + output).to(tl.float32)
    tl.store(out + output, total)
    if output == 0:
        tl.atomic_add(counts + every, 1, places >= 0, sem="relaxed")


def mix_row(
    x: Tensor, residual: Tensor, slots: Tensor, shared: Shared | None, weights: ExpertWeights, routing: Routing,
    counts: Tensor, tiles: RowTiles,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For any weights but int4."""
    held, hidden, width = len(weights.held), x.shape[1], weights.down.inputs
    gate_group, down_group = (stack.group if stack.has_groups else 0 for stack in (weights.gate_up, weights.down))
    extra = _shared_places(weights)
    shared_gate_up, shared_down = weights.shared if weights.shared and extra else (None, None)
    normed, total, out = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
    logits, gated = x.new_empty(routing.experts, dtype=torch.float32), x.new_empty(routing.chosen + extra, width)
    early, block, constants = launches_early(x), triton.next_power_of_2(hidden), routing_constants(routing)
    _expert_logits[1, triton.cdiv(routing.experts, tiles.router_strip)](
        x, residual, weights.norm, weights.router, normed, total, logits, weights.eps,
        routing.experts, hidden, block, tiles.router_strip, early,
        launch_pdl=early, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    # Behind the shared experts' own kernels, the gates read nothing that the kernel before writes.
    base = shared(normed) if shared and not extra else None
    _expert_row_gates[triton.cdiv(width, tiles.gate_strip), len(gated)](
        normed, logits, weights.bias, slots, weights.gate_up.values, weights.gate_up.scales, shared_gate_up, gated,
        extra, weights.held.start, held, hidden, width, gate_group, tiles.gate_strip, min(tiles.gate_step, block),
        early and base is None, early and base is not None, **constants,
        launch_pdl=early, num_warps=tiles.gate_warps, num_stages=1,
    )  # fmt: skip
    places = triton.next_power_of_2(len(gated))
    _expert_row_downs[(hidden,)](
        gated, logits, weights.bias, slots, weights.down.values, weights.down.scales, shared_down, base, out, counts,
        extra, weights.held.start, held, hidden, width, down_group, places, tiles.down_tile // places,
        early, routing.normalise, routing.scale,
        **constants, launch_pdl=early, num_warps=tiles.down_warps, num_stages=1, maxnreg=tiles.down_registers,
    )  # fmt: skip
    return out, total


def _shared_places(weights: ExpertWeights) -> int:
    """How many routed experts the shared ones amount to, or 0 if they are not of that kind."""
    if not weights.shared or weights.down.scales is not None or weights.gate_up.scales is not None:
        return 0
    places, left_over = divmod(weights.shared[1].shape[1], weights.down.inputs)
    return 0 if left_over or any(matrix.dtype != weights.norm.dtype for matrix in weights.shared) else places
