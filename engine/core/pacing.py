"""How many prompt tokens a step may take: a fixed number, or as many as keep running streams to a target pace."""

from bisect import bisect_right
from collections import deque

from baton.cluster.costs import LIGHT_ROWS, Work, chunk_pairs
from baton.engine.core.step_cost import StepCost

# Prompts advance by this much even where the streams alone miss the target.
LEAST_CHUNK_TOKENS = 16
# The rest of the target is for jitter on a token's way to its reader.
TARGET_SHARE = 0.93
RECENT_STEPS = 32
# The costs are trusted for steps up to this many times the largest recent one.
MOST_GROWTH = 1.5


class Budget:
    """One step's allowance of prompt tokens."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def take(self, start: int, wanted: int) -> int:
        """How many of the `wanted` tokens from position `start` the step computes."""
        granted = min(wanted, self.tokens)
        self.tokens -= granted
        return granted


class TimedBudget(Budget):
    """Also ends where the step would take longer than `limit_s`."""

    def __init__(self, tokens: int, streams: list[int], cost: StepCost, limit_s: float, row_multiple: int) -> None:
        super().__init__(tokens)
        self.work = Work(1, 0, len(streams), max(0, len(streams) - LIGHT_ROWS), sum(streams), 0, 0)
        self._rows = len(streams)
        self._cost = cost
        self.limit_s = limit_s
        self._row_multiple = row_multiple

    def take(self, start: int, wanted: int) -> int:
        sizes = range(1, min(wanted, self.tokens) + 1)
        granted = bisect_right(sizes, self.limit_s, key=lambda size: self._cost.predict_s(self._with(start, size)))
        if self.work.decode:
            granted = max(granted, min(len(sizes), self._with(start, LEAST_CHUNK_TOKENS).rows - self._rows))
        if granted:
            self.work = self._with(start, granted)
            self._rows += granted
        self.tokens = self.tokens - granted if granted == wanted else 0
        return granted

    def _with(self, start: int, tokens: int) -> Work:
        work, rows = self.work, -(-(self._rows + tokens) // self._row_multiple) * self._row_multiple
        pairs, keys = work.chunk_pairs + chunk_pairs(start, start + tokens), work.chunk_keys + start + tokens
        return Work(0, 1, rows, max(0, rows - LIGHT_ROWS), work.stream_keys, pairs, keys)


class Pacer:
    """Keeps steps under `target_s` while streams run. The device pads a mixed step's rows to `row_multiple`."""

    def __init__(self, target_s: float, row_multiple: int = 1, cost: StepCost | None = None) -> None:
        self._target_s = target_s
        self._row_multiple = row_multiple
        self._cost = cost or StepCost()
        # The latest unbroken run of steps with streams, and when each was planned.
        self._planned: deque[tuple[TimedBudget, float]] = deque(maxlen=3)
        # Of recent mixed steps: their rows, and their times over what they were allowed.
        self._rows: deque[int] = deque([0], maxlen=RECENT_STEPS)
        self._overruns: deque[float] = deque([1.0, 1.0], maxlen=RECENT_STEPS)

    def budget(self, now: float, streams: list[int], most_tokens: int) -> Budget:
        """Call it once for every step. `streams` holds the length of each sequence that decodes in it."""
        if len(self._planned) == self._planned.maxlen:
            # Planning runs a step ahead: since the last plan, the host has waited for the step before that one.
            self._observe(self._planned[-2][0], now - self._planned[-1][1])
        if not streams:
            self._planned.clear()
            return Budget(most_tokens)
        multiple = self._row_multiple
        trusted_rows = max(int(MOST_GROWTH * max(self._rows)), len(streams) + LEAST_CHUNK_TOKENS)
        tokens = min(most_tokens, -(-trusted_rows // multiple) * multiple - len(streams))
        # One slow step may be chance. Two show how far off the costs can be.
        limit_s = TARGET_SHARE * self._target_s / max(1.0, sorted(self._overruns)[-2])
        budget = TimedBudget(tokens, streams, self._cost, limit_s, multiple)
        self._planned.append((budget, now))
        return budget

    def _observe(self, step: TimedBudget, duration_s: float) -> None:
        work = step.work
        if duration_s <= 0:
            return
        if work.mixed:
            self._rows.append(work.rows)
            if self._cost.knows(work):
                self._overruns.append(duration_s / max(step.limit_s, self._cost.predict_s(work)))
        self._cost.observe(work, duration_s)
