"""From streams to figures. A failed stream is counted, and left out of every other figure."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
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
class Measurement:
    concurrency: int
    requests: int
    failures: dict[str, int]
    duration_s: float
    output_tokens_per_s: float
    cached_tokens: int
    # p50 and p99 over requests; empty if there were none.
    first_token_s: dict[str, float]
    per_token_s: dict[str, float]
    window: Window | None


def measure(waves: list[list[Stream]]) -> Measurement:
    streams = [stream for wave in waves for stream in wave]
    good = [stream for stream in streams if not stream.error]
    duration_s = sum(max(each.ended_s for each in wave) - min(each.started_s for each in wave) for wave in waves)
    per_token_s = [
        (each.times_s[-1] - each.times_s[0]) / (each.totals[-1] - each.totals[0])
        for each in good
        if len(each.times_s) > 1
    ]
    return Measurement(
        concurrency=len(waves[0]),
        requests=len(streams),
        failures=dict(Counter(stream.error for stream in streams if stream.error)),
        duration_s=duration_s,
        output_tokens_per_s=sum(stream.totals[-1] for stream in good) / duration_s,
        cached_tokens=sum(stream.cached_tokens for stream in good),
        first_token_s=_percentiles([stream.times_s[0] - stream.started_s for stream in good]),
        per_token_s=_percentiles(per_token_s),
        window=_combine([window for wave in waves if (window := _window(wave))]),
    )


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


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 99) if values}
