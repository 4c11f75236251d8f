"""Attention for a chunk's tokens on the CPU, 16 at a time: each token has a lane, so both products are dense.

Keys pass in runs that stay in the cache, under a running softmax. The order of summation follows the chunking, so
exact batches do not come here.
"""

import numpy as np

from baton.kernels.attention_rows_cpu import key_to_value, locate, weight
from baton.kernels.threads_cpu import parallel
from baton.kernels.vectors_cpu import LANES, Array, fill, inlined, kernel, load, maximum, multiply_add, repeat, store

RUN_KEYS = 64


@inlined
def _score(queries: Array, cache: Array, places: Array, keys: int, scores: Array) -> None:
    """queries is [head_dim, LANES], and scores [keys, LANES]."""
    for key in range(0, keys, 4):
        first, second, third, fourth = places[key], places[key + 1], places[key + 2], places[key + 3]
        a = b = c = d = fill(0)
        for i in range(len(queries)):
            query = load(queries, i * LANES)
            a = multiply_add(repeat(cache, first + i), query, a)
            b = multiply_add(repeat(cache, second + i), query, b)
            c = multiply_add(repeat(cache, third + i), query, c)
            d = multiply_add(repeat(cache, fourth + i), query, d)
        for index, score in enumerate((a, b, c, d)):
            store(scores, (key + index) * LANES, score)


@inlined
def _hide(scores: Array, keys: int, distance: int, window: int) -> None:
    """`distance` is from the first key to the first token."""
    if distance < keys - 1 or distance + LANES > window:
        for key in range(keys):
            for lane in range(LANES):
                if not 0 <= distance + lane - key < window:
                    scores[key, lane] = -np.inf


@inlined
def _weigh(scores: Array, keys: int, best: Array, total: Array) -> None:
    """Turns scores into weights. The row after the last key gets the factor by which earlier weights shrink."""
    highest = load(best, 0)
    store(scores, keys * LANES, highest)
    for key in range(keys):
        highest = maximum(load(scores, key * LANES), highest)
    store(best, 0, highest)
    for key in range(keys + 1):
        store(scores, key * LANES, multiply_add(highest, fill(-1), load(scores, key * LANES)))
    flat = scores.ravel()
    for i in range((keys + 1) * LANES):
        flat[i] = weight(flat[i])
    running = multiply_add(load(total, 0), load(scores, keys * LANES), fill(0))
    for key in range(keys):
        running = multiply_add(load(scores, key * LANES), fill(1), running)
    store(total, 0, running)


@inlined
def _mix(weights: Array, keys: int, cache: Array, places: Array, sums: Array) -> None:
    """sums is [head_dim, LANES]."""
    values = key_to_value(cache)
    for i in range(0, len(sums), 4):
        a = b = c = d = fill(0)
        for key in range(keys):
            at, lanes = places[key] + values + i, load(weights, key * LANES)
            a = multiply_add(repeat(cache, at), lanes, a)
            b = multiply_add(repeat(cache, at + 1), lanes, b)
            c = multiply_add(repeat(cache, at + 2), lanes, c)
            d = multiply_add(repeat(cache, at + 3), lanes, d)
        for index, added in enumerate((a, b, c, d)):
            at = (i + index) * LANES
            store(sums, at, multiply_add(load(sums, at), load(weights, keys * LANES), added))


@parallel
def _block(
    task: int, q: Array, cache: Array, blocks: Array, tables: Array, scale: np.float32, window: int, out: Array
) -> None:
    kv_head, block = task // len(blocks), blocks[task % len(blocks)]
    row, position, table, tokens = block[0], block[1], block[2], block[3]
    group, head_dim = q.shape[1] // cache.shape[2], q.shape[2]
    first = max(position + 1 - window, 0)
    count = position + tokens - first
    places = locate(tables[table:], first, count, kv_head, cache)

    queries, sums = np.zeros((group, head_dim, LANES), np.float32), np.zeros((group, head_dim, LANES), np.float32)
    best, total = np.empty((group, LANES), np.float32), np.zeros((group, LANES), np.float32)
    scores = np.empty((RUN_KEYS + 1, LANES), np.float32)
    for head in range(group):
        store(best, head * LANES, fill(-1e38))  # finite, since a window may hide a whole run
        for token in range(tokens):
            for i in range(head_dim):
                queries[head, i, token] = q[row + token, kv_head * group + head, i] * scale

    for start in range(0, count, RUN_KEYS):
        keys, run = min(RUN_KEYS, count - start), places[start:]
        for head in range(group):
            _score(queries[head], cache, run, keys, scores)
            _hide(scores, keys, position - first - start, window)
            _weigh(scores, keys, best[head], total[head])
            _mix(scores, keys, cache, run, sums[head])

    for head in range(group):
        for token in range(tokens):
            share = np.float32(1) / total[head, token]
            for i in range(head_dim):
                out[row + token, kv_head * group + head, i] = sums[head, i, token] * share


@kernel("void(f4[:, :, :], f4[:, :, :, :, ::1], intp[:, ::1], intp[::1], f4, intp, f4[:, :, ::1], intp)")
def attend(
    q: Array, cache: Array, blocks: Array, tables: Array, scale: np.float32, window: int, out: Array, threads: int
) -> None:
    """A block is its first row, that row's position, where its page table starts, and up to LANES tokens."""
    _block(cache.shape[2] * len(blocks), threads, (q, cache, blocks, tables, scale, window, out))
