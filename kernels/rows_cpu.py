"""The float32 steps between a layer's products, one call each: on few rows, torch's calls cost more than their work.

They take each row by itself, on one thread. The callers have checked the shapes.
"""

import numpy as np

from baton.kernels.vectors_cpu import Array, exp, kernel


@kernel("f4(f4[::1])", fastmath={"reassoc"})
def _sum_of_squares(row: Array) -> np.float32:
    """The compiler picks the order, from the row's length alone."""
    total = np.float32(0)
    for i in range(len(row)):
        total += row[i] * row[i]
    return total


@kernel("void(f4[:, ::1], f4[::1], f4, f4[:, ::1])")
def rms_norm(x: Array, weight: Array, eps: np.float32, out: Array) -> None:
    for row in range(len(x)):
        scale = np.float32(1) / np.sqrt(_sum_of_squares(x[row]) / np.float32(len(weight)) + eps)
        for i in range(len(weight)):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel("void(f4[:, ::1], f4[:, ::1], f4[::1], f4, f4[:, ::1], f4[:, ::1])")
def add_and_rms_norm(x: Array, residual: Array, weight: Array, eps: np.float32, total: Array, out: Array) -> None:
    for row in range(len(x)):
        for i in range(len(weight)):
            total[row, i] = x[row, i] + residual[row, i]
        rms_norm(total[row : row + 1], weight, eps, out[row : row + 1])


@kernel("void(f4[:, ::1], f4[:, ::1])")
def silu_and_mul(gate_up: Array, out: Array) -> None:
    rows, width = out.shape
    for row in range(rows):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            out[row, i] = gate[i] / (exp(-gate[i]) + np.float32(1)) * up[i]


@kernel("void(f4[:], f4[::1], b1)")
def _rotate(head: Array, cos_sin: Array, interleaved: bool) -> None:
    pairs = len(cos_sin) // 2
    step, distance = (2, 1) if interleaved else (1, pairs)
    for pair in range(pairs):
        i, j = np.uintp(pair * step), np.uintp(pair * step + distance)
        cos, sin = cos_sin[pair], cos_sin[np.uintp(pairs + pair)]
        head[i], head[j] = head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin


@kernel("void(f4[:, :, :], f4[:, :, :], f4[:, :, :], i4[::1], i4[::1], f4[:, ::1], f4[:, :, :, :, ::1], b1)")
def rope_and_store(
    q: Array, k: Array, v: Array, positions: Array, slots: Array, table: Array, cache: Array, interleaved: bool
) -> None:
    pages, _, kv_heads, page_size, head_dim = cache.shape
    for token in range(len(q)):
        if not 0 <= positions[token] < len(table) or slots[token] >= pages * page_size:
            raise IndexError("a position lies outside the table, or a slot outside the cache")
        cos_sin = table[positions[token]]
        for head in range(q.shape[1]):
            _rotate(q[token, head], cos_sin, interleaved)
        if slots[token] < 0:
            continue
        page, offset = slots[token] // page_size, slots[token] % page_size
        for head in range(kv_heads):
            for i in range(head_dim):
                cache[page, 0, head, offset, i] = k[token, head, i]
                cache[page, 1, head, offset, i] = v[token, head, i]
            _rotate(cache[page, 0, head, offset], cos_sin, interleaved)
