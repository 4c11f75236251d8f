"""Low-rank adapters: each row of a layer's output gains `scale * B @ A @ x`, with the A and B of the row's adapter.

A slot holds one adapter, packed by its own ranks so that it arrives in one copy: for each projection A [rank, in], then
B's transpose [rank, out]. A table says where each starts. A step's rows are sorted into *tiles* that share an adapter.
A row's result depends on that row and its adapter alone, bit for bit, and a row in no tile is not touched.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A projection starts at a multiple of this many numbers.
ALIGN = 16
# A table's entry: the start in units of ALIGN, the rank (0 if there is no such projection), and a float32 scale's bits.
ENTRY_WORDS = 3
# A short step is bound by latency and by reading the adapters. In a tiny one, each adapter has only a few rows.
TINY_STEP_ROWS, SHORT_STEP_ROWS = 64, 512
TINY_TILE_ROWS, SHORT_TILE_ROWS, LONG_TILE_ROWS = 4, 16, 32


class Site(NamedTuple):
    """A layer whose output is that of up to three projections, side by side. Their entries are neighbours."""

    first_entry: int
    widths: tuple[int, ...]


class Slots(NamedTuple):
    weights: Tensor  # [slots, numbers]
    table: Tensor  # int32 [slots, projections, ENTRY_WORDS]
    max_rank: int
    # By the name of their first projection.
    sites: Mapping[str, Site]


class LoraWork(NamedTuple):
    slots: Slots
    tiles: Tensor  # int32 [tiles, 1 + tile rows]: a slot and its rows, with -1 for none


def most_tiles(rows: int, slots: int) -> int:
    used = min(rows, slots)
    return used + (rows - used) // _tile_rows(rows)


def most_words(most_rows: int, slots: int) -> int:
    """Room for the tiles of any step up to that size."""
    return max(most_tiles(rows, slots) * (1 + _tile_rows(rows)) for rows in range(most_rows + 1))


def sort_into_tiles(rows_by_slot: Mapping[int, list[int]], rows: int, least_tiles: int = 0) -> NDArray[np.int32]:
    """For a step of so many `rows`, padding included."""
    size, words = _tile_rows(rows), []
    for slot, own in rows_by_slot.items():
        for start in range(0, len(own), size):
            words += [slot, *own[start : start + size]]
        words += [-1] * (-len(own) % size)
    words += [-1] * (least_tiles * (1 + size) - len(words))
    return np.array(words, np.int32).reshape(-1, 1 + size)


def _tile_rows(rows: int) -> int:
    if rows <= TINY_STEP_ROWS:
        return TINY_TILE_ROWS
    return SHORT_TILE_ROWS if rows <= SHORT_STEP_ROWS else LONG_TILE_ROWS


def adapt(x: Tensor, product: Callable[[], Tensor], work: LoraWork, site: Site) -> Tensor:
    """`product()`, which is the base layer's output for x [rows, in], with the adapters' share added in place."""
    if x.is_cuda:
        from baton.kernels import lora_triton

        return lora_triton.adapt(x, product, work, site)
    out = product()
    if x.dtype != torch.float32:
        _add_narrow(x, out, work, site)
        return out
    from baton.kernels import lora_cpu

    arrays = (tensor.numpy() for tensor in (x.contiguous(), out, work.tiles, work.slots.weights, work.slots.table))
    lora_cpu.add(*arrays, site.first_entry, np.array(site.widths, np.intp), torch.get_num_threads())
    return out


def _add_narrow(x: Tensor, out: Tensor, work: LoraWork, site: Site) -> None:
    for slot in set(work.tiles[:, 0].tolist()) - {-1}:
        rows = work.tiles[work.tiles[:, 0] == slot, 1:]
        rows = rows[rows >= 0]
        entries, own = work.slots.table[slot, site.first_entry :], x[rows]
        for part, entry in zip(out.split(list(site.widths), dim=1), entries, strict=False):
            start, rank, _ = entry.tolist()
            if rank:
                sizes = [rank * x.shape[1], rank * part.shape[1]]
                a, b = work.slots.weights[slot, start * ALIGN :][: sum(sizes)].split(sizes)
                part[rows] += (own @ a.view(rank, -1).T * entry[2].view(torch.float32)) @ b.view(rank, -1)
