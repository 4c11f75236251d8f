"""What a simulated run shows, by the definitions of `baton bench`."""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton.bench.measure import Targets
from baton.bench.workload import Request

RANKS = {"p50": 50, "p90": 90, "p99": 99}
# Times between tokens are too many to keep, so they are counted in bins this wide on a log scale.
BIN_WIDTH = 0.002
LEAST_GAP_S, BINS = 1e-6, 12_000
PENDING_GAPS = 1 << 18


class Served(NamedTuple):
    at_s: float
    first_token_s: float
    # The targets' percentile of this request's times between tokens; 0 for a reply of one token.
    between_tokens_s: float
    is_good: bool


@dataclass(frozen=True)
class Outcome:
    requests: int
    # Of those, how many ended. Fewer if the run was stopped once it had missed for certain.
    ended: int
    # The share that met the targets on their own. For a stopped run, the most that it could have been.
    good_share: float
    meets_targets: bool
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    input_tokens: int
    cached_tokens: int
    first_token_s: dict[str, float]
    between_tokens_s: dict[str, float]


class Tally:
    def __init__(self, targets: Targets, requests: int) -> None:
        self.served: list[Served] = []
        self.first_token_target_s = targets.first_token_s or math.inf
        self._gap_target_s = targets.between_tokens_s or math.inf
        self._share = targets.percentile / 100
        self._requests = requests
        self._missed = self._input_tokens = self._output_tokens = self._cached_tokens = 0
        self._first_s, self._last_s = math.inf, 0.0
        self._bins = np.zeros(BINS, np.int64)
        self._gaps: list[np.ndarray] = []
        self._pending_gaps = 0

    @property
    def has_missed(self) -> bool:
        return self._requests - self._missed < self._share * self._requests - 1e-9

    def add_late(self) -> None:
        """A request's first token is overdue."""
        self._missed += 1

    def add(self, request: Request, times_s: "array[float]", cached_tokens: int, counted_late: bool) -> None:
        assert len(times_s) == request.output_len, "a token was lost or counted twice"
        times = np.frombuffer(times_s)
        gaps = times[1:] - times[:-1]
        gaps.sort()
        first_token_s, gap_s = times_s[0] - request.at_s, _percentile(gaps, self._share)
        is_good = first_token_s <= self.first_token_target_s and gap_s <= self._gap_target_s
        self.served.append(Served(request.at_s, first_token_s, gap_s, is_good))
        self._missed += not (is_good or counted_late)
        self._input_tokens += request.input_len
        self._output_tokens += request.output_len
        self._cached_tokens += cached_tokens
        self._first_s, self._last_s = min(self._first_s, request.at_s), times_s[-1]
        self._gaps.append(gaps)
        self._pending_gaps += len(times_s)
        if self._pending_gaps > PENDING_GAPS:
            self._bin_gaps()

    def outcome(self) -> Outcome:
        self._bin_gaps()
        ended, duration_s = len(self.served), max(0.0, self._last_s - self._first_s)
        firsts_s, counts = np.sort([each.first_token_s for each in self.served]), np.cumsum(self._bins)
        gap_bins = {
            name: np.searchsorted(counts, counts[-1] * rank / 100) for name, rank in RANKS.items() if counts[-1]
        }
        return Outcome(
            requests=self._requests,
            ended=ended,
            good_share=1 - self._missed / self._requests,
            meets_targets=not self.has_missed,
            duration_s=duration_s,
            requests_per_s=ended / duration_s if ended else 0.0,
            output_tokens_per_s=self._output_tokens / duration_s if ended else 0.0,
            input_tokens=self._input_tokens,
            cached_tokens=self._cached_tokens,
            first_token_s={name: _percentile(firsts_s, rank / 100) for name, rank in RANKS.items() if ended},
            between_tokens_s={name: LEAST_GAP_S * math.exp(at * BIN_WIDTH) for name, at in gap_bins.items()},
        )

    def _bin_gaps(self) -> None:
        if self._gaps:
            logs = np.log(np.maximum(np.concatenate(self._gaps) / LEAST_GAP_S, 1))
            self._bins += np.bincount(np.minimum(np.rint(logs / BIN_WIDTH).astype(int), BINS - 1), minlength=BINS)
        self._gaps, self._pending_gaps = [], 0


def _percentile(ordered: np.ndarray, share: float) -> float:
    """As numpy's, which takes ten times as long on so few."""
    if not len(ordered):
        return 0.0
    index, weight = divmod((len(ordered) - 1) * share, 1)
    low, high = ordered.item(int(index)), ordered.item(int(index) + (weight > 0))
    return float(low + weight * (high - low))
