"""Narrow weights on the CPU. A thread widens one panel of 16 outputs into its cache, and multiplies every row by it.

Each result is one chain of multiply-adds along `in`, whatever the batch and the threads.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.narrow import Narrow
from baton.kernels.threads_cpu import parallel
from baton.kernels.vectors_cpu import (
    LANES,
    Array,
    fill,
    inlined,
    kernel,
    load,
    multiply_add,
    nibbles,
    repeat,
    signed_bytes,
    store,
)

HALF = LANES // 2
INT8, INT4, FP8 = range(3)
TILE_ROWS = 4


class Panels:
    """Codes are [panels, in, 16] bytes, or for int4 8, whose low halves are the first 8 outputs."""

    def __init__(self, weight: Narrow) -> None:
        self._outputs, self._inputs = weight.values.shape
        codes, scales = _by_panel(weight.values.view(torch.uint8)), _by_panel(weight.scales.float())
        zeros = torch.zeros(1, 1, LANES, dtype=torch.uint8)
        self._kind = FP8 if weight.values.is_floating_point() else INT8 if weight.zeros is None else INT4
        if weight.zeros is not None:
            codes, zeros = (codes + 8) & 15, _by_panel((weight.zeros + 8).view(torch.uint8))
            codes = codes[..., :HALF] | codes[..., HALF:] << 4
        self._arrays = codes.numpy(), scales.numpy(), zeros.numpy()
        self._group = weight.group
        self.nbytes = sum(array.nbytes for array in self._arrays)

    def multiply(self, x: Tensor) -> Tensor:
        out = np.empty((len(x), len(self._arrays[0]) * LANES), np.float32)
        _multiply(x.contiguous().numpy(), *self._arrays, self._group, self._kind, out, torch.get_num_threads())
        return torch.from_numpy(out)[:, : self._outputs].contiguous()

    def widened(self) -> Tensor:
        wide = np.empty((len(self._arrays[0]), self._inputs, LANES), np.float32)
        for panel, own in enumerate(wide):
            _widen(*self._arrays, self._group, self._kind, panel, own)
        return torch.from_numpy(wide).transpose(1, 2).flatten(0, 1)[: self._outputs]


def _by_panel(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, 0, 0, -len(matrix) % LANES)).unflatten(0, (-1, LANES)).transpose(1, 2).contiguous()


_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_WEIGHT = "u1[:, :, ::1], f4[:, :, ::1], u1[:, :, ::1], intp, intp"


@kernel(f"void({_WEIGHT}, intp, f4[:, ::1])")
def _widen(codes: Array, scales: Array, zeros: Array, group: int, kind: int, panel: int, wide: Array) -> None:
    for index in range(scales.shape[1]):
        at, inputs = (panel * scales.shape[1] + index) * LANES, len(wide)
        scale, offset = load(scales, at), signed_bytes(zeros, at) if kind == INT4 else fill(0)
        for i in range(index * group, min((index + 1) * group, inputs)):
            if kind == INT4:
                values = multiply_add(offset, fill(-1), nibbles(codes, (panel * inputs + i) * HALF))
            elif kind == INT8:
                values = signed_bytes(codes, (panel * inputs + i) * LANES)
            else:
                for lane in range(LANES):
                    wide[i, lane] = _E4M3[codes[panel, i, lane]]
                values = load(wide, i * LANES)
            store(wide, i * LANES, multiply_add(values, scale, fill(0)))


@inlined
def _tile(x: Array, wide: Array, out: Array, row: int, panel: int, rows: int) -> None:
    """`rows` is 1 or TILE_ROWS, and a constant at each call."""
    inputs = len(wide)
    a = b = c = d = fill(0)
    for i in range(inputs):
        weights, at = load(wide, i * LANES), row * inputs + i
        a = multiply_add(repeat(x, at), weights, a)
        if rows > 1:
            b = multiply_add(repeat(x, at + inputs), weights, b)
            c = multiply_add(repeat(x, at + 2 * inputs), weights, c)
            d = multiply_add(repeat(x, at + 3 * inputs), weights, d)
    sums = (a, b, c, d)
    for index in range(rows):
        store(out, (row + index) * out.shape[1] + panel * LANES, sums[index])


@parallel
def _share(
    share: int, x: Array, codes: Array, scales: Array, zeros: Array, group: int, kind: int, out: Array, shares: int
) -> None:
    wide = np.empty((x.shape[1], LANES), np.float32)
    tiled = len(x) - len(x) % TILE_ROWS
    for panel in range(len(codes) * share // shares, len(codes) * (share + 1) // shares):
        _widen(codes, scales, zeros, group, kind, panel, wide)
        for row in range(0, tiled, TILE_ROWS):
            _tile(x, wide, out, row, panel, np.intp(TILE_ROWS))
        for row in range(tiled, len(x)):
            _tile(x, wide, out, row, panel, np.intp(1))


@kernel(f"void(f4[:, ::1], {_WEIGHT}, f4[:, ::1], intp)")
def _multiply(
    x: Array, codes: Array, scales: Array, zeros: Array, group: int, kind: int, out: Array, threads: int
) -> None:
    _share(threads, threads, (x, codes, scales, zeros, group, kind, out, threads))
