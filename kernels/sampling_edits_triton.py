"""From logits to scores on a GPU, for the rows that have a processor, a mask, penalties or biases.

A program owns one block of one row. It writes the whole block, and then corrects the tokens that the row's lists name.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.sampling import Extras
from baton.kernels.sampling_rows_triton import (
    BANNED,
    BIAS_END,
    BIAS_START,
    BLOCK,
    FREQUENCY_PENALTY,
    MASK,
    PRESENCE_PENALTY,
    PROCESSED,
    REPETITION_PENALTY,
    SEEN_END,
    SEEN_START,
    bounded,
    float_field,
    int_field,
    load_logits,
    upload,
)

# Entries of a list that a program reads at a time.
ENTRIES = tl.constexpr(512)


@triton.jit
def is_edited(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    penalised = int_field(rows, row, SEEN_START) < int_field(rows, row, SEEN_END)
    biased = int_field(rows, row, BIAS_START) < int_field(rows, row, BIAS_END)
    return penalised | biased | (int_field(rows, row, MASK) != 0) | (int_field(rows, row, PROCESSED) != 0)


@triton.jit
def _entries(pairs: tl.tensor, start: tl.tensor, end: tl.tensor, scores: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Tokens, their second words, their scores, and which of them are in this program's block and not banned."""
    entries, first = start + tl.arange(0, ENTRIES), tl.program_id(1) * BLOCK
    tokens = tl.load(pairs + 2 * entries, entries < end, -1)
    ours = (tokens >= first) & (tokens < tl.minimum(first + BLOCK, VOCAB))
    values = tl.load(scores + tokens, ours, BANNED)
    return tokens, tl.load(pairs + 2 * entries + 1, ours, 0), values, values > BANNED


@triton.jit(do_not_specialize=["mask_words"])
def _edit(
    logits: tl.tensor,
    edited: tl.tensor,
    rows: tl.tensor,
    seen: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    mask_words: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if is_edited(rows, row):
        scores, ids = edited + row * VOCAB, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        if int_field(rows, row, PROCESSED) != 0:
            block = load_logits(scores, ids, ids < VOCAB)
        else:
            block = load_logits(logits + row * VOCAB, ids, ids < VOCAB)
        mask = int_field(rows, row, MASK)
        if mask != 0:
            words = tl.load(masks + (mask - 1) * mask_words + (ids >> 5), ids < VOCAB, 0)
            block = tl.where((words >> (ids & 31)) & 1 != 0, block, BANNED)
        tl.store(scores + ids, block, ids < VOCAB)

        tl.debug_barrier()
        repetition = float_field(rows, row, REPETITION_PENALTY)
        presence, frequency = float_field(rows, row, PRESENCE_PENALTY), float_field(rows, row, FREQUENCY_PENALTY)
        start, end = int_field(rows, row, SEEN_START), int_field(rows, row, SEEN_END)
        while start < end:
            tokens, counts, values, ours = _entries(seen, start, end, scores, VOCAB)
            values = tl.where(values < 0, values * repetition, tl.div_rn(values, repetition))
            values = values - counts.to(tl.float32) * frequency - tl.where(counts > 0, presence, 0.0)
            tl.store(scores + tokens, bounded(values), ours)
            start += ENTRIES

        tl.debug_barrier()
        start, end = int_field(rows, row, BIAS_START), int_field(rows, row, BIAS_END)
        while start < end:
            tokens, bits, values, ours = _entries(biases, start, end, scores, VOCAB)
            bias = bits.to(tl.float32, bitcast=True)
            tl.store(scores + tokens, tl.where(bias > -float("inf"), bounded(values + bias), BANNED), ours)
            start += ENTRIES


def edit_scores(logits: Tensor, records: Tensor, seen: NDArray[np.int32], extras: Extras) -> Tensor:
    """Float32 scores, in the rows for which `is_edited` holds. The other rows hold anything."""
    count, vocab = logits.shape
    edited = torch.empty_like(logits, dtype=torch.float32)
    for row, scores in extras.processed.items():
        edited[row].copy_(scores)
    # `records` stands in for an empty list, which no row reads.
    lists = [upload(part, logits.device) if len(part) else records for part in (seen, extras.biases, extras.masks)]
    _edit[count, triton.cdiv(vocab, BLOCK.value)](
        logits, edited, records, *lists, extras.masks.shape[1], vocab, enable_fp_fusion=False
    )
    return edited
