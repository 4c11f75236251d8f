"""What one HTTP request adds to the gateway's counts, and which cell of a row holds each count."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, product
from time import monotonic

from baton.cluster.metrics import ERRORS, FINISHES, LATENCY_BUCKETS_S, TOKEN_BUCKETS_S
from baton.gateway.reply import FINISH_REASONS
from baton.gateway.tally import ROW_CELLS, Row
from baton.proto import inference_pb2 as pb

OUTCOMES = (*FINISHES, "disconnected", *ERRORS)
MAX_ROUTES = 24


@dataclass(frozen=True, slots=True)
class Buckets:
    """A histogram's cells: one for each bound, one for what is beyond them, and the sum."""

    bounds_s: tuple[float, ...]
    first: int
    total: int

    def observe(self, row: Row, seconds: float) -> None:
        row[self.first + bisect_left(self.bounds_s, seconds)] += 1
        row[self.total] += seconds


def _buckets(first: int, bounds_s: tuple[float, ...]) -> Buckets:
    return Buckets(bounds_s, first, first + len(bounds_s) + 1)


OPEN, WORKER_UP, WORKER_DEATHS, PROMPT_TOKENS, CACHED_TOKENS, FIRST_TOKENS = range(6)
# It also counts the completion tokens that are not among the first, which spares each token a write.
BETWEEN_TOKENS = _buckets(FIRST_TOKENS + 1, TOKEN_BUCKETS_S)
PER_TOKEN = _buckets(BETWEEN_TOKENS.total + 1, TOKEN_BUCKETS_S)
FIRST_TOKEN = _buckets(PER_TOKEN.total + 1, LATENCY_BUCKETS_S)
DURATION = _buckets(FIRST_TOKEN.total + 1, LATENCY_BUCKETS_S)
REFUSALS = dict(zip(ERRORS, count(DURATION.total + 1)))
# By the route's number and the outcome.
REQUESTS = dict(zip(product(range(MAX_ROUTES), OUTCOMES), count(max(REFUSALS.values()) + 1)))
assert max(REQUESTS.values()) < ROW_CELLS


class Meter:
    """A request counts once, whatever its prompts and choices. `row` is for its labels, `worker_row` for none."""

    def __init__(self, row: Row, worker_row: Row, route: int) -> None:
        self.outcome = "disconnected"
        # Choices that have not finished.
        self.unfinished = 0
        self._row = row
        self._worker_row = worker_row
        self._route = route
        self._started_at = monotonic()
        self._is_accepted = False
        self._first_choices: set[int] = set()
        self._gaps = row[BETWEEN_TOKENS.first : BETWEEN_TOKENS.total + 1]
        # When each choice's tokens came.
        self._first_at: dict[int, float] = {}
        self._latest_at: dict[int, float] = {}

    def open(self, ranges: Sequence[range]) -> None:
        """`ranges` has each prompt's choices. `close` must follow."""
        self.unfinished = ranges[-1].stop
        self._first_choices = {choices.start for choices in ranges}
        self._worker_row[OPEN] += 1

    def observe(self, event: pb.GenerateEvent) -> bool:
        """True for an event after its choice's first token and before its last. Every token comes here."""
        choice = event.choice
        if (latest_at := self._latest_at.get(choice)) is None:
            self._observe_start(event)
        elif tokens := len(event.token_ids):
            # Tokens that arrive together share the wait for them.
            now = self._latest_at[choice] = monotonic()
            wait_s, gaps = now - latest_at, self._gaps
            gaps[bisect_left(TOKEN_BUCKETS_S, wait_s / tokens)] += tokens
            gaps[-1] += wait_s
        if event.HasField("finish"):
            self._observe_finish(event)
            return False
        return latest_at is not None

    def close(self) -> None:
        self._worker_row[OPEN] -= 1
        self.end(self.outcome)

    def end(self, outcome: str) -> None:
        """For a request that never opened."""
        self._row[REQUESTS[self._route, outcome]] += 1
        if outcome in REFUSALS and not self._is_accepted:
            self._row[REFUSALS[outcome]] += 1

    def _observe_start(self, event: pb.GenerateEvent) -> None:
        self._is_accepted = True
        if tokens := len(event.token_ids):
            now = monotonic()
            if not self._first_at:
                FIRST_TOKEN.observe(self._row, now - self._started_at)
            self._first_at[event.choice] = self._latest_at[event.choice] = now
            self._row[FIRST_TOKENS] += tokens
        if event.choice in self._first_choices:
            self._row[PROMPT_TOKENS] += event.accepted.prompt_tokens

    def _observe_finish(self, event: pb.GenerateEvent) -> None:
        row, now, tokens = self._row, monotonic(), event.finish.completion_tokens
        self.unfinished -= 1
        if not self.unfinished:
            self.outcome = FINISH_REASONS[event.finish.reason]
            DURATION.observe(row, now - self._started_at)
        if tokens > 1 and event.choice in self._first_at:
            PER_TOKEN.observe(row, (now - self._first_at[event.choice]) / (tokens - 1))
        if event.choice in self._first_choices:
            row[CACHED_TOKENS] += event.cached_tokens
