"""The requests of a simulated run, made from traces."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from baton.bench.trace import MAX_REQUESTS
from baton.bench.workload import Request
from baton.cluster.errors import StartError


def replayed(trace: Sequence[Request], speed: float) -> list[Request]:
    return [replace(request, at_s=request.at_s / speed) for request in trace]


def alternating(
    traces: Sequence[Sequence[Request]], rate_per_s: float, period_s: float, duration_s: float, seed: int = 0
) -> list[Request]:
    """Poisson arrivals, with the lengths of each trace in turn for `period_s`. Prompts share nothing.

    Lengths are drawn from the whole trace, and one seed gives one pattern at every rate.
    """
    if rate_per_s * duration_s > MAX_REQUESTS:
        raise StartError(f"{rate_per_s:g} requests a second for {duration_s:g} s are more than {MAX_REQUESTS}")
    rng, at_s, requests = random.Random(seed), 0.0, []
    shuffled = [cycle(rng.sample(trace, len(trace))) for trace in traces]
    while at_s < duration_s:
        like = next(shuffled[int(at_s / period_s) % len(traces)])
        requests.append(Request(like.input_len, like.output_len, at_s))
        at_s += rng.expovariate(rate_per_s)
    return requests
