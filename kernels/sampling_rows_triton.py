"""How the sampling kernels read a row: its record, its logits and its noise."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import sampling

# Tokens to a program: 63 programs share one row of a 128k vocabulary.
BLOCK = tl.constexpr(2048)
# Tokens whose highest score is kept, so that a later pass can skip them together.
GROUP = tl.constexpr(64)

SCORE_LIMIT = tl.constexpr(sampling.SCORE_LIMIT)
BANNED = tl.constexpr(sampling.BANNED)
ROW_WORDS = tl.constexpr(sampling.ROW.itemsize // 4)
KEY_STEP = tl.constexpr(sampling.KEY_STEP)
KEY_MULTIPLIER_0, KEY_MULTIPLIER_1 = map(tl.constexpr, sampling.KEY_MULTIPLIERS)
TOKEN_MULTIPLIER_0, TOKEN_MULTIPLIER_1 = map(tl.constexpr, sampling.TOKEN_MULTIPLIERS)

# Where each field of a ROW starts, in words.
_WORDS = {name: tl.constexpr(field[1] // 4) for name, field in (sampling.ROW.fields or {}).items()}
SEED = _WORDS["seed"]
POSITION = _WORDS["position"]
INVERSE_TEMPERATURE = _WORDS["inverse_temperature"]
TOP_K = _WORDS["top_k"]
TOP_P = _WORDS["top_p"]
LOG_MIN_P = _WORDS["log_min_p"]
REPETITION_PENALTY = _WORDS["repetition_penalty"]
PRESENCE_PENALTY = _WORDS["presence_penalty"]
FREQUENCY_PENALTY = _WORDS["frequency_penalty"]
SEEN_START = _WORDS["seen_start"]
SEEN_END = _WORDS["seen_end"]
LOGPROBS = _WORDS["logprobs"]
LOGPROB_SCALE = _WORDS["logprob_scale"]
TOP_LOGPROBS = _WORDS["top_logprobs"]
ENTROPY = _WORDS["entropy"]
LISTED_START = _WORDS["listed_start"]
LISTED_END = _WORDS["listed_end"]
BIAS_START = _WORDS["bias_start"]
BIAS_END = _WORDS["bias_end"]
MASK = _WORDS["mask"]
PROCESSED = _WORDS["processed"]


def upload(records: NDArray[Any], device: torch.device) -> Tensor:
    """As 32-bit words.

    torch does not reuse a pinned buffer until the copies queued from it have run, so the host may run ahead.
    """
    words = records.view(np.int32)
    staged = torch.empty(words.shape, dtype=torch.int32, pin_memory=device.type == "cuda")
    staged.numpy()[:] = words
    return staged.to(device, non_blocking=True)


@triton.jit
def int_field(rows: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(rows + row * ROW_WORDS + FIELD)


@triton.jit
def float_field(rows: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return int_field(rows, row, FIELD).to(tl.float32, bitcast=True)


@triton.jit
def bounded(scores: tl.tensor) -> tl.tensor:
    # NaN fails the comparison.
    return tl.where(scores > -SCORE_LIMIT, tl.minimum(scores, SCORE_LIMIT), -SCORE_LIMIT)


@triton.jit
def load_logits(logits: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Finite float32, and -inf where masked, so that padding loses to every token."""
    return tl.where(mask, bounded(tl.load(logits + ids, mask, 0.0).to(tl.float32)), -float("inf"))


@triton.jit
def best_of(values: tl.tensor, ids: tl.tensor) -> tl.tuple:
    """The highest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 2**31 - 1))


@triton.jit
def _mix_key(key: tl.tensor) -> tl.tensor:
    key = (key ^ key >> 30) * KEY_MULTIPLIER_0
    key = (key ^ key >> 27) * KEY_MULTIPLIER_1
    return key ^ key >> 31


@triton.jit
def _mix_token(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * TOKEN_MULTIPLIER_0
    bits = (bits ^ bits >> 13) * TOKEN_MULTIPLIER_1
    return bits ^ bits >> 16


@triton.jit
def noise_key(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    low = int_field(rows, row, SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = int_field(rows, row, SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    return _mix_key(_mix_key(high << 32 | low) + (int_field(rows, row, POSITION).to(tl.uint64) + 1) * KEY_STEP)


@triton.jit
def gumbel_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`sampling.gumbel_noise`: the same bits, and the same value but for the rounding of logarithms."""
    bits = _mix_token(_mix_token(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u's bits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))
