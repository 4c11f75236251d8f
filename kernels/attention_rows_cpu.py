"""Attention on the CPU, a row at a time. A task is one row's query heads that share a key-value head.

A row's bits depend on its own sequence alone. Keys go four at a time, for all the task's heads while they are in the
L1 cache. Everything is float32, and LANES divides head_dim.
"""

import numpy as np

from baton.kernels.threads_cpu import parallel
from baton.kernels.vectors_cpu import (
    LANES,
    Array,
    exp,
    fill,
    inlined,
    kernel,
    load,
    multiply_add,
    prefetch,
    repeat,
    store,
    store_totals,
)

KEYS_AHEAD = 8


@inlined
def locate(pages: Array, first: int, keys: int, kv_head: int, cache: Array) -> Array:
    """Where each key starts in the cache. Padding repeats the last key, since unwritten positions may hold NaN."""
    _, sides, kv_heads, page_size, head_dim = cache.shape
    places = np.empty(keys + 3 + KEYS_AHEAD, np.intp)
    page, offset = first // page_size, first % page_size
    for key in range(keys):
        places[key] = ((pages[np.uintp(page)] * sides * kv_heads + kv_head) * page_size + offset) * head_dim
        page, offset = (page + 1, 0) if offset + 1 == page_size else (page, offset + 1)
    for key in range(keys, len(places)):
        places[key] = places[keys - 1]
    return places


@inlined
def key_to_value(cache: Array) -> int:
    """A latent page has one side, whose keys are also the values."""
    _, sides, kv_heads, page_size, head_dim = cache.shape
    return (sides - 1) * kv_heads * page_size * head_dim


@inlined
def weight(exponent: np.float32) -> np.float32:
    """Tiny weights count for nothing, and their products would be denormal, which is slow."""
    return np.float32(0) if exponent < np.float32(-60) else exp(exponent)


@inlined
def _score(q: Array, cache: Array, places: Array, scores: Array) -> None:
    heads, keys = scores.shape
    head_dim = cache.shape[4]
    for key in range(0, keys, 4):
        at = places[key:]
        for head in range(heads):
            a = b = c = d = fill(0)
            for i in range(0, head_dim, LANES):
                query = load(q, head * head_dim + i)
                a = multiply_add(query, load(cache, at[0] + i), a)
                b = multiply_add(query, load(cache, at[1] + i), b)
                c = multiply_add(query, load(cache, at[2] + i), c)
                d = multiply_add(query, load(cache, at[3] + i), d)
            store_totals(scores, head * keys + key, a, b, c, d)
        _fetch(cache, at, 0)


@inlined
def _fetch(cache: Array, at: Array, shift: int) -> None:
    """The processor cannot guess the next page."""
    for i in range(shift, shift + cache.shape[4], LANES):
        for key in range(KEYS_AHEAD, KEYS_AHEAD + 4):
            prefetch(cache, at[key] + i)


@kernel("f4(f4[::1])", fastmath={"reassoc"})
def _total(weights: Array) -> np.float32:
    """The compiler picks the order, from the length alone."""
    total = np.float32(0)
    for key in range(len(weights)):
        total += weights[key]
    return total


@inlined
def _softmax(scores: Array, keys: int, scale: np.float32) -> None:
    """In place. The padding after `keys` gets no weight."""
    a = b = c = d = scores[0]
    for key in range(0, len(scores), 4):
        four = scores[key:]
        a, b, c, d = max(a, four[0]), max(b, four[1]), max(c, four[2]), max(d, four[3])
    best = max(a, b, c, d)
    for key in range(len(scores)):
        scores[key] = weight((scores[key] - best) * scale)
    for key in range(keys, len(scores)):
        scores[key] = 0
    share = np.float32(1) / _total(scores)
    for key in range(len(scores)):
        scores[key] *= share


@inlined
def _mix(weights: Array, cache: Array, places: Array, out: Array) -> None:
    heads, keys = weights.shape
    head_dim, values = cache.shape[4], key_to_value(cache)
    for key in range(0, keys, 4):
        at = places[key:]
        first, second, third, fourth = at[0] + values, at[1] + values, at[2] + values, at[3] + values
        for head in range(heads):
            w = head * keys + key
            a, b, c, d = repeat(weights, w), repeat(weights, w + 1), repeat(weights, w + 2), repeat(weights, w + 3)
            for i in range(0, head_dim, LANES):
                total = multiply_add(a, load(cache, first + i), load(out, head * head_dim + i))
                total = multiply_add(b, load(cache, second + i), total)
                total = multiply_add(c, load(cache, third + i), total)
                store(out, head * head_dim + i, multiply_add(d, load(cache, fourth + i), total))
        _fetch(cache, at, values)


@parallel
def _group(
    task: int, q: Array, cache: Array, rows: Array, tables: Array, scale: np.float32, window: int, out: Array
) -> None:
    kv_head, entry = task // len(rows), rows[task % len(rows)]
    group = q.shape[1] // cache.shape[2]
    row, position, table = entry[0], entry[1], entry[2]
    keys = min(position + 1, window)
    places = locate(tables[table:], position + 1 - keys, keys, kv_head, cache)
    scores = np.empty((group, (keys + 3) // 4 * 4), np.float32)
    _score(q[row, kv_head * group], cache, places, scores)
    for head in range(group):
        _softmax(scores[head], keys, scale)
    _mix(scores, cache, places, out[row, kv_head * group])


@kernel("void(f4[:, :, :], f4[:, :, :, :, ::1], intp[:, ::1], intp[::1], f4, intp, f4[:, :, ::1], intp)")
def attend(
    q: Array, cache: Array, rows: Array, tables: Array, scale: np.float32, window: int, out: Array, threads: int
) -> None:
    """Adds to `out`. Each of `rows` is a row, its position, and where its page table starts."""
    _group(cache.shape[2] * len(rows), threads, (q, cache, rows, tables, scale, window, out))
