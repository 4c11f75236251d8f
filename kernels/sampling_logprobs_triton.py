"""Logprobs on a GPU, in two launches like the sampling's: one over a row's blocks, and one over the rows.

The top tokens come out one at a time. The next is in the group with the highest top, and only that group is read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import sampling
from baton.kernels.sampling import Logprobs
from baton.kernels.sampling_rows_triton import BLOCK, GROUP, LOGPROBS, TOP_LOGPROBS, best_of, int_field, load_logits

MAX_TOP_LOGPROBS = tl.constexpr(sampling.MAX_TOP_LOGPROBS)


@triton.jit
def _weigh_groups(
    logits: tl.tensor, rows: tl.tensor, group_tops: tl.tensor, group_weights: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Each group's highest logit, and its sum of exponentials relative to that."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if int_field(rows, row, LOGPROBS) != 0:
        group_count: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        groups = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = load_logits(logits + row * VOCAB, ids, ids < VOCAB)
        real = groups < group_count
        tops = tl.where(real, tl.max(values, 1), 0.0)
        tl.store(group_tops + row * group_count + groups, tops, real)
        tl.store(group_weights + row * group_count + groups, tl.sum(tl.exp(values - tops[:, None]), 1), real)


@triton.jit
def _write_logprobs(
    logits: tl.tensor,
    rows: tl.tensor,
    group_tops: tl.tensor,
    group_weights: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if int_field(rows, row, LOGPROBS) != 0:
        group_count: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
        groups = tl.arange(0, PADDED_GROUPS)
        tops = tl.load(group_tops + row * group_count + groups, groups < group_count, -float("inf"))
        weights = tl.load(group_weights + row * group_count + groups, groups < group_count, 0.0)
        top = tl.max(tops)
        log_total = tl.log(tl.sum(weights * tl.exp(tops - top)))
        row_logits, row_logprobs = logits + row * VOCAB, logprobs + row * (1 + MAX_TOP_LOGPROBS)
        picked = tl.load(tokens + row)
        tl.store(row_logprobs, load_logits(row_logits, picked, picked < VOCAB) - top - log_total)
        place, places, last_value, last_token = 0, int_field(rows, row, TOP_LOGPROBS), float("inf"), -1
        while place < places:
            value, group = best_of(tops, groups)
            ids = group * GROUP + tl.arange(0, GROUP)
            values = load_logits(row_logits, ids, ids < VOCAB)
            taken_up_to = tl.where(value < last_value, -1, last_token)
            token = tl.min(tl.where((values == value) & (ids > taken_up_to), ids, VOCAB))
            tl.store(row_logprobs + 1 + place, value - top - log_total)
            tl.store(top_tokens + row * MAX_TOP_LOGPROBS + place, token)
            left = (values < value) | ((values == value) & (ids > token))
            tops = tl.where(groups == group, tl.max(tl.where(left, values, -float("inf"))), tops)
            place, last_value, last_token = place + 1, value, token


def take_logprobs(logits: Tensor, records: Tensor, tokens: Tensor) -> Logprobs:
    count, vocab = logits.shape
    groups = triton.cdiv(vocab, GROUP.value)
    tops = logits.new_empty((count, groups), dtype=torch.float32)
    shared = logits, records, tops, torch.empty_like(tops)
    logprobs = Logprobs.empty(count, logits.device)
    _weigh_groups[count, triton.cdiv(vocab, BLOCK.value)](*shared, vocab)
    _write_logprobs[(count,)](*shared, tokens, *logprobs, vocab, triton.next_power_of_2(groups))
    return logprobs
