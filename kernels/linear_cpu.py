"""A float32 matrix product on the CPU.

Weights are packed into *panels* of 16 outputs, [panels, in, 16], so that a thread reads its share as one stream. Each
result is one chain of multiply-adds along `in`, whatever the batch and the threads.

Most checkpoints are bfloat16, which leaves the low half of every float32 zero. A matrix like that is packed without
those halves, [panels, in, 8] words, and widened in registers: no bit of a result changes, and a step reads half.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from baton.kernels.threads_cpu import parallel
from baton.kernels.vectors_cpu import LANES, Array, inlined, kernel, load, multiply_add, prefetch, repeat, store

# A tile's sums take 12 of AVX2's 16 registers.
TILE_ROWS = 6
# These rows of x stay in the L2 cache while the panels pass.
BLOCK_ROWS = 8 * TILE_ROWS


class PackedWeight:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._outputs = len(weight)
        padding = -self._outputs % LANES
        bits = (pad(weight, (0, 0, 0, padding)) if padding else weight).numpy().view(np.uint32)
        self._panels = _packed(bits, _is_narrow(bits))
        self._bias = np.zeros(len(bits), np.float32) if bias is None else pad(bias, (0, padding)).numpy()

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    @property
    def bias(self) -> torch.Tensor:
        """A view, which may be written."""
        return torch.from_numpy(self._bias[: self._outputs])

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(self._outputs)
        bits = _unpacked(self._panels[start // LANES : -(-stop // LANES)])
        return torch.from_numpy(bits.view(np.float32)[start % LANES :][: stop - start])

    def __setitem__(self, rows: slice, values: torch.Tensor) -> None:
        """Leaves the matrix packed as it would be if it had been made with these values."""
        start, stop, _ = rows.indices(self._outputs)
        panels = slice(start // LANES, -(-stop // LANES))
        bits = values.float().contiguous().numpy().view(np.uint32)
        if start % LANES or stop % LANES:
            own, bits = bits, _unpacked(self._panels[panels])
            bits[start % LANES :][: len(own)] = own
        narrow, was_narrow = _is_narrow(bits), self._panels.dtype == np.uint32
        if narrow != was_narrow and stop - start == self._outputs:
            self._panels = _packed(bits, narrow)
            return
        if was_narrow and not narrow:  # widening keeps the order, so nothing need be unpacked
            words = self._panels
            self._panels = torch.empty(*words.shape[:2], LANES).numpy()
            np.left_shift(words, 16, out=self._panels.view(np.uint32)[..., : LANES // 2])
            np.bitwise_and(words, 0xFFFF0000, out=self._panels.view(np.uint32)[..., LANES // 2 :])
        _pack(bits, self._panels[panels].view(np.uint32))
        if narrow and not was_narrow and _is_narrow(self._panels.view(np.uint32)):
            self._panels = _packed(_unpacked(self._panels), narrow=True)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.contiguous().numpy()
        out = np.empty((len(rows), len(self._bias)), np.float32)
        _multiply(rows, self._panels, self._bias, out, torch.get_num_threads())
        return torch.from_numpy(out if len(self._bias) == self._outputs else out[:, : self._outputs].copy())


def _is_narrow(bits: Array) -> bool:
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


def _packed(bits: Array, narrow: bool) -> Array:
    shape = (len(bits) // LANES, bits.shape[1], LANES // 2 if narrow else LANES)
    panels = torch.empty(shape, dtype=torch.uint32).numpy()  # torch aligns to a cache line
    _pack(bits, panels)
    return panels if narrow else panels.view(np.float32)


def _unpacked(panels: Array) -> Array:
    """A copy: [outputs, in] words."""
    words = panels.view(np.uint32).transpose(0, 2, 1)
    bits = np.empty((len(panels), LANES, panels.shape[1]), np.uint32)
    if words.shape[1] == LANES:
        bits[:] = words
    else:
        np.left_shift(words, 16, out=bits[:, : LANES // 2])
        np.bitwise_and(words, 0xFFFF0000, out=bits[:, LANES // 2 :])
    return bits.reshape(-1, panels.shape[1])


@kernel("void(u4[:, ::1], u4[:, :, ::1])")
def _pack(bits: Array, panels: Array) -> None:
    count, inputs, words = panels.shape
    for panel in range(count):
        for word in range(words):
            low = bits[panel * LANES + word]
            if words == LANES:
                for i in range(inputs):
                    panels[panel, i, word] = low[i]
            else:
                high = bits[panel * LANES + words + word]
                for i in range(inputs):
                    panels[panel, i, word] = high[i] | low[i] >> 16


@inlined
def _tile(
    x: Array, panels: Array, bias: Array, out: Array, row: int, panel: int, part: int, parts: int, rows: int
) -> None:
    """`rows` is a constant at each call, so the branches compile away.

    The tiles that share a panel each fetch one of the `parts` of the next, which keeps memory busy all the time.
    """
    inputs, outputs = x.shape[1], out.shape[1]
    words = panels.shape[2]
    at, ahead, stride = panel * inputs * words, (panel + 1) * inputs * words, (words + parts - 1) // parts
    ahead += part * inputs * stride
    a = b = c = d = e = f = load(bias, panel * LANES)
    for i in range(row * inputs, (row + 1) * inputs):
        weights = load(panels, at)
        prefetch(panels, ahead)
        at, ahead = at + words, ahead + stride
        a = multiply_add(repeat(x, i), weights, a)
        b = multiply_add(repeat(x, i + inputs), weights, b) if rows > 1 else b
        c = multiply_add(repeat(x, i + 2 * inputs), weights, c) if rows > 2 else c
        d = multiply_add(repeat(x, i + 3 * inputs), weights, d) if rows > 3 else d
        e = multiply_add(repeat(x, i + 4 * inputs), weights, e) if rows > 4 else e
        f = multiply_add(repeat(x, i + 5 * inputs), weights, f) if rows > 5 else f
    sums = (a, b, c, d, e, f)
    for index in range(rows):
        store(out, (row + index) * outputs + panel * LANES, sums[index])


@inlined
def _row(x: Array, panels: Array, bias: Array, out: Array, panel: int) -> None:
    """A lone row takes four panels at once, since memory gives a core more in four streams than in one."""
    _, inputs, words = panels.shape
    size = inputs * words
    at, first = panel * size, panel * LANES
    a, b = load(bias, first), load(bias, first + LANES)
    c, d = load(bias, first + 2 * LANES), load(bias, first + 3 * LANES)
    for i in range(inputs):
        value = repeat(x, i)
        a = multiply_add(value, load(panels, at), a)
        b = multiply_add(value, load(panels, at + size), b)
        c = multiply_add(value, load(panels, at + 2 * size), c)
        d = multiply_add(value, load(panels, at + 3 * size), d)
        at += words
    for index, total in enumerate((a, b, c, d)):
        store(out, first + index * LANES, total)


@parallel
def _block(task: int, x: Array, panels: Array, bias: Array, out: Array, shares: int) -> None:
    """One block of rows by one share of the panels."""
    start, share = task // shares * BLOCK_ROWS, task % shares
    end = min(start + BLOCK_ROWS, len(x))
    parts = (end - start + TILE_ROWS - 1) // TILE_ROWS
    first_panel, end_panel = len(panels) * share // shares, len(panels) * (share + 1) // shares
    while len(x) == 1 and first_panel + 4 <= end_panel:
        _row(x, panels, bias, out, first_panel)
        first_panel += 4
    for panel in range(first_panel, end_panel):
        for part in range(parts):
            row = start + part * TILE_ROWS
            if end - row >= 6:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(6))
            elif end - row == 5:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(5))
            elif end - row == 4:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(4))
            elif end - row == 3:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(3))
            elif end - row == 2:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(2))
            else:
                _tile(x, panels, bias, out, row, panel, part, parts, np.intp(1))


@kernel(*(f"void(f4[:, ::1], {word}[:, :, ::1], f4[::1], f4[:, ::1], intp)" for word in ("f4", "u4")))
def _multiply(x: Array, panels: Array, bias: Array, out: Array, threads: int) -> None:
    _block((len(x) + BLOCK_ROWS - 1) // BLOCK_ROWS * threads, threads, (x, panels, bias, out, threads))
