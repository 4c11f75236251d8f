"""Sampling on a GPU; sampling.py explains the method.

`_scan` cuts each row into blocks, one to a program, and finds each block's winner as if there were no filter. `_pick`,
one program to a row, takes the best of those, and an unfiltered row is done. For the filters, `_scan` also leaves the
highest score of each group of 64 tokens, so that `_pick` reads only the groups that reach above a floor. In a language
model's logits those are few.

Every row runs the same compiled code whatever its batch holds, so its sums are taken in the same order.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import sampling
from baton.kernels.sampling import NO_EXTRAS, Extras, Logprobs, most_listed
from baton.kernels.sampling_edits_triton import edit_scores, is_edited
from baton.kernels.sampling_logprobs_triton import take_logprobs
from baton.kernels.sampling_rows_triton import (
    BLOCK,
    GROUP,
    INVERSE_TEMPERATURE,
    LOG_MIN_P,
    TOP_K,
    TOP_P,
    best_of,
    float_field,
    gumbel_noise,
    int_field,
    load_logits,
    noise_key,
    upload,
)

# Groups that `_pick` reads at a time.
TILE = tl.constexpr(128)
# Only banned tokens do not exceed this, so the filters never read a group that a mask has emptied.
NO_FLOOR = tl.constexpr(sampling.BANNED)


@triton.jit
def _scores(source: tl.tuple, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A row's scores, and -inf where masked. `source` is its logits, its edited scores and whether it has those."""
    logits, edited, has_edits = source
    return tl.load(edited + ids, mask, -float("inf")) if has_edits else load_logits(logits, ids, mask)


@triton.jit
def _source(logits: tl.tensor, edited: tl.tensor, rows: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    return logits + row * VOCAB, edited + row * VOCAB, is_edited(rows, row)


@triton.jit
def _scan(
    logits: tl.tensor,
    edited: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,  # [rows, blocks, 4]: highest score, then weight and best race relative to it, then winner
    group_tops: tl.tensor,  # [rows, groups]
    VOCAB: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    groups = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    scores = _scores(_source(logits, edited, rows, row, VOCAB), ids, ids < VOCAB)
    tops = tl.max(scores, 1)
    top = tl.max(tops)
    summary = summaries + (row * tl.num_programs(1) + block) * 4
    inverse_temperature = float_field(rows, row, INVERSE_TEMPERATURE)
    race = scores - top
    if inverse_temperature > 0:
        log_weights = race * inverse_temperature
        race = log_weights + gumbel_noise(noise_key(rows, row), ids)
        tl.store(group_tops + row * tl.num_programs(1) * (BLOCK // GROUP) + groups, tops)
        if float_field(rows, row, TOP_P) < 1:
            tl.store(summary + 1, tl.sum(tl.exp(log_weights)))
    best, winner = best_of(race, ids)
    tl.store(summary, top)
    tl.store(summary + 2, best)
    tl.store(summary + 3, winner.to(tl.float32, bitcast=True))


@triton.jit
def _list_groups(listed: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Writes the indices at which `chosen` holds to `listed`, and counts them."""
    flags = chosen.to(tl.int32)
    tl.debug_barrier()  # the last list has been read
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _tile(source: tl.tuple, listed: tl.tensor, start: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Scores and ids of the listed groups from `start` on."""
    entries = start + tl.arange(0, TILE)
    ids = tl.load(listed + entries, entries < count, VOCAB)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return _scores(source, ids, ids < VOCAB), ids


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """Numbers the floats in their order, both zeros as 0, so that bisection ends within 32 steps."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _ranked(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, 2**31 - rank, rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _top_k_floor(source: tl.tuple, listed: tl.tensor, tops: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A value that just the k best scores, and their equals, exceed. `low` rises only while k scores exceed it."""
    low, ceiling = _rank(tl.full((), NO_FLOOR, tl.float32)), _rank(tl.max(tops))
    # First roughly, on the groups' tops, which are in registers: k groups above a value hold k scores above it.
    high = ceiling if k < tops.shape[0] else low
    while high - low > 2**16:
        middle = (low + high) >> 1
        groups = tl.sum((tops > _ranked(middle)).to(tl.int32))
        low, high = tl.where(groups >= k, middle, low), tl.where(groups > k, high, middle)
    count = _list_groups(listed, tops > _ranked(low))
    high = ceiling
    while high - low > 1:
        pivot = _ranked((low + high) >> 1)
        higher, start = tl.zeros((TILE,), tl.int32), 0
        next_up, next_down = tl.full((TILE,), float("inf"), tl.float32), tl.full((TILE,), -float("inf"), tl.float32)
        while start < count:
            scores = _tile(source, listed, start, count, VOCAB)[0]
            higher += tl.sum((scores > pivot).to(tl.int32), 1)
            next_up = tl.minimum(next_up, tl.min(tl.where(scores > pivot, scores, float("inf")), 1))
            next_down = tl.maximum(next_down, tl.max(tl.where(scores > pivot, -float("inf"), scores), 1))
            start += TILE
        # The bounds jump to the nearest scores, so the steps go by the number of distinct scores, and not of bits.
        found = tl.sum(higher)
        if found >= k:
            low = _rank(tl.min(next_up)) - 1
            high = tl.where(found == k, low, high)
        else:
            high = _rank(tl.max(next_down))
    return _ranked(low)


@triton.jit
def _weight_above(
    source: tl.tuple, listed: tl.tensor, tops: tl.tensor, floor: tl.tensor, softmax: tl.tuple, VOCAB: tl.constexpr
) -> tl.tensor:
    top, inverse_temperature = softmax
    count = _list_groups(listed, tops > floor)
    weights, start = tl.zeros((TILE, GROUP), tl.float32), 0
    while start < count:
        scores = _tile(source, listed, start, count, VOCAB)[0]
        weights += tl.where(scores > floor, tl.exp((scores - top) * inverse_temperature), 0.0)
        start += TILE
    return tl.sum(weights)


@triton.jit
def _race_above(
    source: tl.tuple,
    listed: tl.tensor,
    tops: tl.tensor,
    floor: tl.tensor,
    softmax: tl.tuple,
    log_min_p: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The winner among the scores that exceed `floor` and pass min-p, of which the row's highest is always one."""
    top, inverse_temperature = softmax
    count = _list_groups(listed, (tops > floor) & ((tops - top) * inverse_temperature >= log_min_p))
    best, winner, start = -float("inf"), 0, 0
    while start < count:
        scores, ids = _tile(source, listed, start, count, VOCAB)
        log_weights = (scores - top) * inverse_temperature
        kept = (scores > floor) & (log_weights >= log_min_p)
        tile_best, tile_winner = best_of(tl.where(kept, log_weights + gumbel_noise(key, ids), -float("inf")), ids)
        best, winner = tl.maximum(best, tile_best), tl.where(tile_best > best, tile_winner, winner)
        start += TILE
    return winner


@triton.jit
def _pick(
    logits: tl.tensor,
    edited: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    group_tops: tl.tensor,
    group_lists: tl.tensor,  # [rows, groups], scratch
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    inverse_temperature = float_field(rows, row, INVERSE_TEMPERATURE)
    top_k, top_p = int_field(rows, row, TOP_K), float_field(rows, row, TOP_P)
    log_min_p = float_field(rows, row, LOG_MIN_P)
    blocks = tl.arange(0, PADDED_BLOCKS)
    summary, real = summaries + (row * BLOCKS + blocks) * 4, blocks < BLOCKS
    block_tops, block_bests = tl.load(summary, real, -float("inf")), tl.load(summary + 2, real, 0.0)
    block_winners = tl.load(summary + 3, real, 0.0).to(tl.int32, bitcast=True)
    top = tl.max(block_tops)
    shifts = (block_tops - top) * tl.where(inverse_temperature > 0, inverse_temperature, 1.0)
    winner = best_of(block_bests + shifts, block_winners)[1]

    if (inverse_temperature > 0) & ((top_k > 0) | (top_p < 1) | (log_min_p > -float("inf"))):
        source, softmax, key = (
            _source(logits, edited, rows, row, VOCAB),
            (top, inverse_temperature),
            noise_key(rows, row),
        )
        group_count: tl.constexpr = BLOCKS * (BLOCK // GROUP)
        groups, listed = tl.arange(0, PADDED_BLOCKS * (BLOCK // GROUP)), group_lists + row * group_count
        tops = tl.load(group_tops + row * group_count + groups, groups < group_count, -float("inf"))
        floor, nucleus = tl.full((), NO_FLOOR, tl.float32), float("inf")
        if top_k > 0:
            floor = _top_k_floor(source, listed, tops, top_k, VOCAB)
            if top_p < 1:
                nucleus = top_p * _weight_above(source, listed, tops, floor, softmax, VOCAB)
        elif top_p < 1:
            nucleus = top_p * tl.sum(tl.load(summary + 1, real, 0.0) * tl.exp(shifts))
        score = _scores(source, winner, winner < VOCAB)
        kept = False
        # Each round but the first raises the floor to the loser's score, and the highest score is always kept.
        while not kept:
            if (score <= floor) | ((score - top) * inverse_temperature < log_min_p):
                winner = _race_above(source, listed, tops, floor, softmax, log_min_p, key, VOCAB)
                score = _scores(source, winner, winner < VOCAB)
            kept = (top_p >= 1) | (score >= top)
            if not kept:
                kept = _weight_above(source, listed, tops, score, softmax, VOCAB) < nucleus
            floor = score
    tl.store(tokens + row, winner)


def sample(
    logits: Tensor, rows: NDArray[np.void], seen: NDArray[np.int32], extras: Extras = NO_EXTRAS
) -> tuple[Tensor, Logprobs | None]:
    count, vocab = logits.shape
    tokens = logits.new_empty(count, dtype=torch.int32)
    if not count:
        return tokens, None
    logits, records = _aligned(logits), upload(rows, logits.device)
    blocks = triton.cdiv(vocab, BLOCK.value)
    groups = blocks * BLOCK.value // GROUP.value
    summaries = logits.new_empty((count, blocks, 4), dtype=torch.float32)
    group_tops = logits.new_empty((count, groups), dtype=torch.float32)
    group_lists = logits.new_empty((count, groups), dtype=torch.int32)
    edited = summaries  # a stand-in of the right type, which no row reads
    if len(seen) or len(extras.biases) or len(extras.masks) or extras.processed:
        edited = edit_scores(logits, records, seen, extras)
    shared = logits, edited, records, summaries, group_tops
    # Without fused multiply-adds, an expression has one value in all these kernels, and it is the CPU's.
    _scan[count, blocks](*shared, vocab, enable_fp_fusion=False)
    padded_blocks = triton.next_power_of_2(blocks)
    _pick[(count,)](*shared, group_lists, tokens, vocab, blocks, padded_blocks, num_warps=16, enable_fp_fusion=False)
    if not rows["logprobs"].any():
        return tokens, None
    return tokens, take_logprobs(logits, records, tokens, extras.listed, most_listed(rows))


def score(logits: Tensor, rows: NDArray[np.void], tokens: Tensor, listed: NDArray[np.int32]) -> Logprobs:
    return take_logprobs(_aligned(logits), upload(rows, logits.device), _aligned(tokens), listed, most_listed(rows))


def _aligned(tensor: Tensor) -> Tensor:
    """Another alignment would compile another kernel, which might sum in another order."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
