"""From streams to figures. A failed stream is counted, and left out of every other figure."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from baton.bench.stream import Stream


@dataclass(frozen=True)
class Window:
    """The time in which every stream of a wave was decoding, so that a token of each took one step."""

    step_s: float
    steps: float
    # Of all streams together, on average over the window.
    context_tokens: float


@dataclass(frozen=True)
class Targets:
    """Limits on latency, each at `percentile`. None is no limit."""

    first_token_s: float | None
    between_tokens_s: float | None
    percentile: float

    def met_by(self, streams: list[Stream]) -> bool:
        """One test for a single request and for a whole load."""
        if any(stream.error for stream in streams):
            return False
        return all(
            target_s is None or not len(times_s) or np.percentile(times_s, self.percentile) <= target_s
            for target_s, times_s in (
                (self.first_token_s, _first_token_s(streams)),
                (self.between_tokens_s, _between_tokens_s(streams)),
            )
        )


@dataclass(frozen=True)
class Goodput:
    """Of the requests that met the targets on their own."""

    requests: int
    requests_per_s: float
    output_tokens_per_s: float


@dataclass(frozen=True)
class Measurement:
    # The concurrency, request rate or trace speed.
    level: float
    requests: int
    failures: dict[str, int]
    duration_s: float
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    # Percentiles; empty if there was nothing to time.
    first_token_s: dict[str, float]
    between_tokens_s: dict[str, float]
    per_token_s: dict[str, float]
    request_s: dict[str, float]
    send_delay_s: dict[str, float]
    goodput: Goodput | None
    meets_targets: bool | None
    window: Window | None


def measure_waves(waves: list[list[Stream]], targets: Targets | None = None) -> Measurement:
    streams = [stream for wave in waves for stream in wave]
    measurement = _measure(len(waves[0]), streams, sum(map(_span_s, waves)), targets)
    return replace(measurement, window=_combine([window for wave in waves if (window := _window(wave))]))


def measure(level: float, streams: list[Stream], targets: Targets | None = None) -> Measurement:
    return _measure(level, streams, _span_s(streams), targets)


def _measure(level: float, streams: list[Stream], duration_s: float, targets: Targets | None) -> Measurement:
    good = [stream for stream in streams if not stream.error]
    input_tokens, output_tokens = sum(stream.prompt_tokens for stream in good), _output_tokens(good)
    per_token_s = [
        (each.times_s[-1] - each.times_s[0]) / (each.totals[-1] - each.totals[0])
        for each in good
        if len(each.times_s) > 1
    ]
    return Measurement(
        level=level,
        requests=len(streams),
        failures=dict(Counter(stream.error for stream in streams if stream.error).most_common()),
        duration_s=duration_s,
        requests_per_s=len(good) / duration_s,
        input_tokens_per_s=input_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=sum(stream.cached_tokens for stream in good),
        first_token_s=_summary(_first_token_s(good)),
        between_tokens_s=_summary(_between_tokens_s(good)),
        per_token_s=_summary(per_token_s),
        request_s=_summary([stream.ended_s - stream.started_s for stream in good]),
        send_delay_s=_summary([stream.late_s for stream in streams]),
        goodput=_goodput(good, duration_s, targets) if targets else None,
        meets_targets=targets.met_by(streams) if targets else None,
        window=None,
    )


def _goodput(streams: list[Stream], duration_s: float, targets: Targets) -> Goodput:
    timely = [stream for stream in streams if targets.met_by([stream])]
    return Goodput(len(timely), len(timely) / duration_s, _output_tokens(timely) / duration_s)


def _span_s(streams: list[Stream]) -> float:
    return max(stream.ended_s for stream in streams) - min(stream.started_s for stream in streams)


def _output_tokens(streams: list[Stream]) -> int:
    return sum(round(stream.totals[-1]) for stream in streams)


def _first_token_s(streams: list[Stream]) -> list[float]:
    return [stream.times_s[0] - stream.started_s for stream in streams]


def _between_tokens_s(streams: list[Stream]) -> list[float]:
    """Tokens that come together count as one arrival, or a stall followed by a burst would look smooth."""
    return [later - earlier for stream in streams for earlier, later in pairwise(stream.times_s)]


def _window(wave: list[Stream]) -> Window | None:
    if any(stream.error or len(stream.times_s) < 3 for stream in wave):
        return None
    # A first token comes from the prefill node. Only the second shows that a stream has joined the batch.
    start_s, end_s = max(stream.times_s[1] for stream in wave), min(stream.times_s[-1] for stream in wave)
    seconds = tokens = context_tokens = 0.0
    for stream in wave:
        first, last = bisect_left(stream.times_s, start_s), bisect_right(stream.times_s, end_s) - 1
        if last <= first:
            return None
        seconds += stream.times_s[last] - stream.times_s[first]
        tokens += stream.totals[last] - stream.totals[first]
        context_tokens += stream.prompt_tokens + (stream.totals[first] + stream.totals[last]) / 2
    return Window(seconds / tokens, tokens / len(wave), context_tokens)


def _combine(windows: list[Window]) -> Window | None:
    if not windows:
        return None
    steps = [window.steps for window in windows]
    step_s = fmean([window.step_s for window in windows], steps)
    return Window(step_s, sum(steps), fmean([window.context_tokens for window in windows], steps))


def _summary(values: list[float]) -> dict[str, float]:
    if not values:
        return {}
    ranks = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    return {"mean": fmean(values)} | dict(zip(ranks, np.percentile(values, list(ranks.values())).tolist(), strict=True))
