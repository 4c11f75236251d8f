"""Logprobs on a GPU, in two launches like the sampling's: one over a row's blocks, and one over the rows.

The top tokens come out one at a time. The next is in the group with the highest top, and only that group is read again.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import sampling
from baton.kernels.sampling import Logprobs
from baton.kernels.sampling_rows_triton import (
    BANNED,
    BLOCK,
    ENTROPY,
    GROUP,
    LISTED_END,
    LISTED_START,
    LOGPROB_SCALE,
    LOGPROBS,
    TOP_LOGPROBS,
    best_of,
    float_field,
    int_field,
    load_logits,
    upload,
)

MAX_TOP_LOGPROBS = tl.constexpr(sampling.MAX_TOP_LOGPROBS)
TOP_COLUMN = tl.constexpr(sampling.TOP_COLUMN)
ENTROPY_COLUMN = tl.constexpr(sampling.ENTROPY_COLUMN)
LISTED_COLUMN = tl.constexpr(sampling.LISTED_COLUMN)


@triton.jit
def _scale_of(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    scale = float_field(rows, row, LOGPROB_SCALE)
    return tl.where(scale > 0, scale, 1.0)


@triton.jit
def _scaled(shifted: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Finite, also for padding, or a weight of 0 would make the entropy NaN."""
    return tl.maximum(shifted * scale, BANNED)


@triton.jit
def _weigh_groups(
    logits: tl.tensor,
    rows: tl.tensor,
    group_tops: tl.tensor,
    group_weights: tl.tensor,
    group_moments: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Each group's highest logit, and its sum of exponentials relative to that; for entropy, also of x exp(x)."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if int_field(rows, row, LOGPROBS) != 0:
        group_count: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        groups = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = load_logits(logits + row * VOCAB, ids, ids < VOCAB)
        real = groups < group_count
        tops = tl.where(real, tl.max(values, 1), 0.0)
        tl.store(group_tops + row * group_count + groups, tops, real)
        shifted = _scaled(values - tops[:, None], _scale_of(rows, row))
        weights = tl.exp(shifted)
        tl.store(group_weights + row * group_count + groups, tl.sum(weights, 1), real)
        if int_field(rows, row, ENTROPY) != 0:
            tl.store(group_moments + row * group_count + groups, tl.sum(weights * shifted, 1), real)


@triton.jit(do_not_specialize=["columns"])
def _write_logprobs(
    logits: tl.tensor,
    rows: tl.tensor,
    group_tops: tl.tensor,
    group_weights: tl.tensor,
    group_moments: tl.tensor,
    tokens: tl.tensor,
    listed: tl.tensor,
    logprobs: tl.tensor,
    top_tokens: tl.tensor,
    columns: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if int_field(rows, row, LOGPROBS) != 0:
        group_count: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        groups = tl.arange(0, PADDED_GROUPS)
        tops = tl.load(group_tops + row * group_count + groups, groups < group_count, -float("inf"))
        weights = tl.load(group_weights + row * group_count + groups, groups < group_count, 0.0)
        top, scale = tl.max(tops), _scale_of(rows, row)
        shifts = _scaled(tops - top, scale)
        shares = tl.exp(shifts)
        total = tl.sum(weights * shares)
        log_total = tl.log(total)
        row_logits, row_logprobs = logits + row * VOCAB, logprobs + row * columns
        picked = tl.load(tokens + row)
        tl.store(row_logprobs, _scaled(load_logits(row_logits, picked, picked < VOCAB) - top, scale) - log_total)
        if int_field(rows, row, ENTROPY) != 0:
            moments = tl.load(group_moments + row * group_count + groups, groups < group_count, 0.0)
            moments += weights * tl.where(shares > 0, shifts, 0.0)
            tl.store(row_logprobs + ENTROPY_COLUMN, log_total - tl.sum(shares * moments) / total)
        first, end = int_field(rows, row, LISTED_START), int_field(rows, row, LISTED_END)
        start = first
        while start < end:
            entries = start + tl.arange(0, 128)
            named = load_logits(row_logits, tl.load(listed + entries, entries < end, 0), entries < end)
            named = _scaled(named - top, scale) - log_total
            tl.store(row_logprobs + LISTED_COLUMN + (entries - first), named, entries < end)
            start += 128
        place, places, last_value, last_token = 0, int_field(rows, row, TOP_LOGPROBS), float("inf"), -1
        while place < places:
            value, group = best_of(tops, groups)
            ids = group * GROUP + tl.arange(0, GROUP)
            values = load_logits(row_logits, ids, ids < VOCAB)
            taken_up_to = tl.where(value < last_value, -1, last_token)
            token = tl.min(tl.where((values == value) & (ids > taken_up_to), ids, VOCAB))
            tl.store(row_logprobs + TOP_COLUMN + place, _scaled(value - top, scale) - log_total)
            tl.store(top_tokens + row * MAX_TOP_LOGPROBS + place, token)
            left = (values < value) | ((values == value) & (ids > token))
            tops = tl.where(groups == group, tl.max(tl.where(left, values, -float("inf"))), tops)
            place, last_value, last_token = place + 1, value, token


def take_logprobs(
    logits: Tensor, records: Tensor, tokens: Tensor, listed: NDArray[np.int32], most_listed: int
) -> Logprobs:
    count, vocab = logits.shape
    groups = triton.cdiv(vocab, GROUP.value)
    tops = logits.new_empty((count, groups), dtype=torch.float32)
    shared = logits, records, tops, torch.empty_like(tops), torch.empty_like(tops)
    logprobs = Logprobs.empty(count, logits.device, most_listed)
    inputs = tokens, upload(listed, logits.device) if most_listed else records  # a stand-in, which no row reads
    _weigh_groups[count, triton.cdiv(vocab, BLOCK.value)](*shared, vocab)
    _write_logprobs[(count,)](
        *shared, *inputs, *logprobs, logprobs.values.shape[1], vocab, triton.next_power_of_2(groups)
    )
    return logprobs
