"""Picks one token from each row of logits, with no sort.

A row's scores are its logits after a processor, penalties, biases and a mask. Each token's score, over the temperature,
gets Gumbel noise, and the best sum among the tokens that the filters keep wins, which is a draw from their softmax. The
noise is a hash of seed, position and token id, so a draw depends on nothing else.

The filters come in Transformers' order (top-k, top-p, min-p), and each keeps the scores above some floor, so tokens of
equal score stay or go together. Top-p's floor is never computed. We take the winner and weigh the tokens that score
higher: if they fill the nucleus, the winner is out, and the race is held again among them with the same noise.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_TOP_LOGPROBS = 20
# Scores are held within this, and NaN counts as the lowest, so that any difference of two is finite.
SCORE_LIMIT = 1e38
# The score of a token that must not be picked. It loses to every other, at any temperature.
BANNED = -2 * SCORE_LIMIT
# The columns of `Logprobs.values` after the picked token's, which is the first.
TOP_COLUMN, ENTROPY_COLUMN, LISTED_COLUMN = 1, 1 + MAX_TOP_LOGPROBS, 2 + MAX_TOP_LOGPROBS

# What one row asks for. The GPU reads these records as 32-bit words.
ROW = np.dtype(
    [
        ("seed", "u8"),
        ("position", "i4"),
        ("inverse_temperature", "f4"),  # 0 is greedy
        ("top_k", "i4"),  # 0 is off; below the vocabulary's size
        ("top_p", "f4"),  # 1 is off; above 0
        ("log_min_p", "f4"),  # -inf is off
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("seen_start", "i4"),  # this row's part of `seen`
        ("seen_end", "i4"),
        ("logprobs", "i4"),  # 0 or 1
        ("logprob_scale", "f4"),  # logprobs are of the logits times this; 0 is off
        ("top_logprobs", "i4"),  # at most MAX_TOP_LOGPROBS and the vocabulary's size
        ("entropy", "i4"),  # 0 or 1; needs `logprobs`, as listed tokens do
        ("listed_start", "i4"),  # this row's part of `Extras.listed`
        ("listed_end", "i4"),
        ("bias_start", "i4"),  # and of `Extras.biases`
        ("bias_end", "i4"),
        ("mask", "i4"),  # 0 for none, or 1 + its row in `Extras.masks`
        ("processed", "i4"),  # 1 if it is in `Extras.processed`
    ]
)

# A bias of -inf bans its token.
BIAS = np.dtype([("token", "i4"), ("value", "f4")])

# The multipliers of SplitMix64, which keys a row, and of MurmurHash3's finaliser, which hashes a token id.
KEY_STEP = 0x9E3779B97F4A7C15
KEY_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
TOKEN_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)

Floats = NDArray[np.float32]


class Extras(NamedTuple):
    """What few requests need. The ROW records point into it."""

    listed: NDArray[np.int32]
    # BIAS records, with no token twice for one row.
    biases: NDArray[np.void]
    # [masks, words]: bit `t % 32` of word `t // 32` allows token t. Each mask allows some token.
    masks: NDArray[np.int32]
    # By row: float32 scores that take the place of its logits, except in its logprobs.
    processed: Mapping[int, Tensor]


NO_EXTRAS = Extras(np.empty(0, np.int32), np.empty(0, BIAS), np.empty((0, 0), np.int32), {})


class Logprobs(NamedTuple):
    """Of the raw logits, times `logprob_scale`. Entries that a row did not ask for hold anything."""

    # [rows, LISTED_COLUMN + the most listed tokens]: the picked token's, the top ones', the entropy, the listed ones'.
    values: Tensor
    # [rows, MAX_TOP_LOGPROBS]: best first, and the lowest id first among equals.
    top_tokens: Tensor

    @classmethod
    def empty(cls, rows: int, device: torch.device, listed: int = 0) -> "Logprobs":
        return cls(
            torch.empty((rows, LISTED_COLUMN + listed), dtype=torch.float32, device=device),
            torch.empty((rows, MAX_TOP_LOGPROBS), dtype=torch.int32, device=device),
        )


def sample(
    logits: Tensor, rows: NDArray[np.void], seen: NDArray[np.int32], extras: Extras = NO_EXTRAS
) -> tuple[Tensor, Logprobs | None]:
    """Returns int32 tokens on the logits' device, and logprobs if any row asks. `logits` is left as it was.

    `rows` has a ROW for each row of logits. `seen` is [entries, 2]: a token to penalise, once for each row, and how
    often that row has output it.
    """
    _check_rows(logits, rows)
    if seen.shape[1:] != (2,) or seen.dtype != np.int32:
        raise ValueError("seen must be int32 [entries, 2]")
    if len(extras.masks) and extras.masks.shape[1] * 32 < logits.shape[1]:
        raise ValueError(f"masks of {extras.masks.shape[1]} words do not cover {logits.shape[1]} tokens")
    if logits.is_cuda:
        from baton.kernels import sampling_triton

        return sampling_triton.sample(logits, rows, seen, extras)
    picked = []
    # Row by row: a row stays in the processor's cache through all its passes, and cannot depend on its batch.
    with np.errstate(over="ignore"):
        for index, row in enumerate(rows):
            scores = _bounded((extras.processed[index] if row["processed"] else logits[index]).float().numpy())
            scores = _penalised(scores, row, seen[row["seen_start"] : row["seen_end"]])
            picked.append(_pick(_restricted(scores, row, extras), row))
    tokens = torch.tensor(picked, dtype=torch.int32)
    return tokens, score(logits, rows, tokens, extras.listed) if rows["logprobs"].any() else None


def score(logits: Tensor, rows: NDArray[np.void], tokens: Tensor, listed: NDArray[np.int32]) -> Logprobs:
    """The logprobs that `sample` would give, had it picked these int32 tokens."""
    _check_rows(logits, rows)
    if logits.is_cuda:
        from baton.kernels import sampling_triton

        return sampling_triton.score(logits, rows, tokens, listed)
    logprobs = Logprobs.empty(len(rows), logits.device, most_listed(rows))
    for index in np.flatnonzero(rows["logprobs"]).tolist():
        row, values = rows[index], logprobs.values.numpy()[index]
        raw = _bounded(logits[index].float().numpy())
        shifted = _scaled(raw - raw.max(), row["logprob_scale"])
        weights = np.exp(shifted)
        total = weights.sum()
        top_tokens, own = _top_tokens(raw, row["top_logprobs"]), listed[row["listed_start"] : row["listed_end"]]
        logprobs.top_tokens.numpy()[index, : len(top_tokens)] = top_tokens
        values[: TOP_COLUMN + len(top_tokens)] = shifted[[int(tokens[index]), *top_tokens]] - np.log(total)
        values[LISTED_COLUMN : LISTED_COLUMN + len(own)] = shifted[own] - np.log(total)
        if row["entropy"]:
            values[ENTROPY_COLUMN] = np.log(total) - (weights * shifted).sum() / total
    return logprobs


def most_listed(rows: NDArray[np.void]) -> int:
    return int((rows["listed_end"] - rows["listed_start"]).max(initial=0))


def _check_rows(logits: Tensor, rows: NDArray[np.void]) -> None:
    if logits.ndim != 2 or rows.shape != logits.shape[:1] or rows.dtype != ROW:
        raise ValueError(f"logits {list(logits.shape)} must be [rows, vocabulary] for {len(rows)} ROW records")


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.uint32]) -> Floats:
    key = _mix_key((_mix_key(seed) + (position + 1) * KEY_STEP) % 2**64)
    bits = _mix_token(_mix_token(tokens ^ np.uint32(key % 2**32)) ^ np.uint32(key >> 32))
    # Winners come from the small end, where a float32 keeps all the bits.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    # numpy's log1p is scalar without AVX-512, and several times slower than torch's.
    noise: Floats = -np.log(-torch.from_numpy(-uniform).log1p_().numpy())
    return noise


def _mix_key(key: int) -> int:
    key = (key ^ key >> 30) * KEY_MULTIPLIERS[0] % 2**64
    key = (key ^ key >> 27) * KEY_MULTIPLIERS[1] % 2**64
    return key ^ key >> 31


def _mix_token(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """In place."""
    for shift, multiplier in zip((16, 13), TOKEN_MULTIPLIERS, strict=True):
        bits ^= bits >> shift
        bits *= np.uint32(multiplier)
    bits ^= bits >> 16
    return bits


def _bounded(scores: Floats) -> Floats:
    if scores.min() >= -SCORE_LIMIT and scores.max() <= SCORE_LIMIT:
        return scores
    return np.fmin(np.fmax(scores, -SCORE_LIMIT), SCORE_LIMIT)


def _scaled(shifted: Floats, scale: np.float32) -> Floats:
    """Still finite, or a weight of 0 would make the entropy NaN."""
    if not scale:
        return shifted
    with np.errstate(over="ignore"):
        return np.maximum(shifted * scale, BANNED)


def _penalised(raw: Floats, row: np.void, seen: NDArray[np.int32]) -> Floats:
    if not len(seen):
        return raw
    tokens, counts = seen[:, 0], seen[:, 1].astype(np.float32)
    values = raw[tokens]
    values = np.where(values < 0, values * row["repetition_penalty"], values / row["repetition_penalty"])
    scores = raw.copy()
    scores[tokens] = _bounded(values - counts * row["frequency_penalty"] - (counts > 0) * row["presence_penalty"])
    return scores


def _restricted(scores: Floats, row: np.void, extras: Extras) -> Floats:
    """After the row's biases and its mask."""
    if row["bias_start"] < row["bias_end"]:
        biases, scores = extras.biases[row["bias_start"] : row["bias_end"]], scores.copy()
        tokens, values = biases["token"], biases["value"]
        scores[tokens] = np.where(values > -np.inf, _bounded(scores[tokens] + values), BANNED)
    if row["mask"]:
        allowed = np.unpackbits(extras.masks[row["mask"] - 1].view(np.uint8), count=len(scores), bitorder="little")
        scores = np.where(allowed.view(bool), scores, BANNED)
    return scores


def _pick(scores: Floats, row: np.void) -> int:
    if row["inverse_temperature"] == 0:
        return int(scores.argmax())
    tokens = np.arange(len(scores), dtype=np.uint32)
    if row["top_k"]:
        tokens = tokens[scores >= np.partition(scores, -row["top_k"])[-row["top_k"]]]
        scores = scores[tokens]
    log_weights = (scores - scores.max()) * row["inverse_temperature"]
    weights = np.exp(log_weights) if row["top_p"] < 1 else None
    nucleus = np.inf if weights is None else row["top_p"] * weights.sum()
    if row["log_min_p"] > -np.inf:
        kept = np.flatnonzero(log_weights >= row["log_min_p"])
        tokens, scores, log_weights = tokens[kept], scores[kept], log_weights[kept]
        weights = None if weights is None else weights[kept]
    race = log_weights + gumbel_noise(int(row["seed"]), int(row["position"]), tokens)
    winner = race.argmax()
    while weights is not None and (weights * (higher := scores > scores[winner])).sum() >= nucleus:
        winner = np.where(higher, race, -np.inf).argmax()
    return int(tokens[winner])


def _top_tokens(raw: Floats, count: int) -> NDArray[np.intp]:
    if not count:
        return np.empty(0, np.intp)
    tokens = np.flatnonzero(raw >= np.partition(raw, -count)[-count])
    return tokens[np.argsort(-raw[tokens], kind="stable")[:count]]
