"""Picks one token from each row of logits, with no sort.

A row's scores are its logits after penalties. Each token's score, over the temperature, gets Gumbel noise, and the best
sum among the tokens that the filters keep wins, which is a draw from their softmax. The noise is a hash of seed,
position and token id, so a draw depends on nothing else.

The filters come in Transformers' order (top-k, top-p, min-p), and each keeps the scores above some floor, so tokens of
equal score stay or go together. Top-p's floor is never computed. We take the winner and weigh the tokens that score
higher: if they fill the nucleus, the winner is out, and the race is held again among them with the same noise.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_TOP_LOGPROBS = 20
# Scores are held within this, and NaN counts as the lowest, so that any difference of two is finite.
SCORE_LIMIT = 1e38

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
        ("top_logprobs", "i4"),  # at most MAX_TOP_LOGPROBS and the vocabulary's size
    ]
)

# The multipliers of SplitMix64, which keys a row, and of MurmurHash3's finaliser, which hashes a token id.
KEY_STEP = 0x9E3779B97F4A7C15
KEY_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
TOKEN_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)

Floats = NDArray[np.float32]


class Logprobs(NamedTuple):
    """Of the raw logits. Entries that a row did not ask for hold anything."""

    # [rows, 1 + MAX_TOP_LOGPROBS]: the picked token's, then the top tokens'.
    values: Tensor
    # [rows, MAX_TOP_LOGPROBS]: best first, and the lowest id first among equals.
    top_tokens: Tensor

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> "Logprobs":
        return cls(
            torch.empty((rows, 1 + MAX_TOP_LOGPROBS), dtype=torch.float32, device=device),
            torch.empty((rows, MAX_TOP_LOGPROBS), dtype=torch.int32, device=device),
        )


def sample(logits: Tensor, rows: NDArray[np.void], seen: NDArray[np.int32]) -> tuple[Tensor, Logprobs | None]:
    """Returns int32 tokens on the logits' device, and logprobs if any row asks. `logits` is left as it was.

    `rows` has a ROW for each row of logits. `seen` is [entries, 2]: a token to penalise, once for each row, and how
    often that row has output it.
    """
    if logits.ndim != 2 or rows.shape != logits.shape[:1] or rows.dtype != ROW:
        raise ValueError(f"logits {list(logits.shape)} must be [rows, vocabulary] for {len(rows)} ROW records")
    if seen.shape[1:] != (2,) or seen.dtype != np.int32:
        raise ValueError("seen must be int32 [entries, 2]")
    if logits.is_cuda:
        from baton.kernels import sampling_triton

        return sampling_triton.sample(logits, rows, seen)
    tokens = []
    logprobs = Logprobs.empty(len(rows), logits.device) if rows["logprobs"].any() else None
    # Row by row: a row stays in the processor's cache through all its passes, and cannot depend on its batch.
    with np.errstate(over="ignore"):
        for index, row in enumerate(rows):
            raw = _bounded(logits[index].float().numpy())
            tokens.append(_pick(_penalised(raw, row, seen[row["seen_start"] : row["seen_end"]]), row))
            if logprobs is not None and row["logprobs"]:
                top_tokens = _top_tokens(raw, row["top_logprobs"])
                shifted = raw - raw.max()
                values = shifted[[tokens[-1], *top_tokens]] - np.log(np.exp(shifted).sum())
                logprobs.values.numpy()[index, : len(values)] = values
                logprobs.top_tokens.numpy()[index, : len(top_tokens)] = top_tokens
    return torch.tensor(tokens, dtype=torch.int32), logprobs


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


def _penalised(raw: Floats, row: np.void, seen: NDArray[np.int32]) -> Floats:
    if not len(seen):
        return raw
    tokens, counts = seen[:, 0], seen[:, 1].astype(np.float32)
    values = raw[tokens]
    values = np.where(values < 0, values * row["repetition_penalty"], values / row["repetition_penalty"])
    scores = raw.copy()
    scores[tokens] = _bounded(values - counts * row["frequency_penalty"] - (counts > 0) * row["presence_penalty"])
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
