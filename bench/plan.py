"""A run: a warm-up, then one shape of load at each of several levels, or at those that a search picks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from baton.bench.load import Load, open_session
from baton.bench.measure import Measurement, Targets, measure, measure_waves
from baton.bench.report import LEVEL_NAMES, Shape
from baton.bench.search import Bounds, search
from baton.bench.workload import Request, Workload, poisson
from baton.cluster.errors import StartError


@dataclass(frozen=True)
class Plan:
    shape: Shape
    levels: list[float]
    targets: Targets | None
    # Whether the one level is only where a search starts.
    search: bool
    waves: int
    # A closed loop or a Poisson load stops sending at whichever comes first.
    count: int | None
    duration_s: float | None
    trace: Sequence[Request]


async def run_plan(
    plan: Plan, workload: Workload, url: str, api_key: str | None, progress: Callable[[str], None]
) -> tuple[list[Measurement], Bounds | None]:
    measurements: list[Measurement] = []

    async def run(level: float) -> bool:
        label = f"{LEVEL_NAMES[plan.shape]} {level:g}"
        measurements.append(row := await _run_level(plan, workload, load, level, label))
        verdict = {None: "", True: " and met the targets", False: " and missed the targets"}[row.meets_targets]
        progress(f"{label} took {row.duration_s:.1f} s{verdict}")
        return bool(row.meets_targets)

    async with open_session(api_key) as session:
        load = Load(session, url, workload)
        if error := (await load.warm_up(plan.trace[0] if plan.trace else next(workload.requests()))).error:
            raise StartError(f"the first request failed: {error} (for other servers, see --prompt-format, --allow-eos)")
        if plan.search:
            bounds = await search(plan.levels[0], run)
            return sorted(measurements, key=lambda row: row.level), bounds
        for level in plan.levels:
            await run(level)
        return measurements, None


async def _run_level(plan: Plan, workload: Workload, load: Load, level: float, label: str) -> Measurement:
    if plan.shape == "trace":
        async with load.level(label, len(plan.trace)):
            return measure(level, await load.open_loop(plan.trace, speed=level), plan.targets)
    requests, duration_s = islice(workload.requests(), plan.count), plan.duration_s or math.inf
    if plan.shape == "waves":
        async with load.level(label, int(level) * plan.waves):
            return measure_waves([await load.wave(requests, int(level)) for _ in range(plan.waves)], plan.targets)
    async with load.level(label, plan.count):
        if plan.shape == "closed loop":
            streams = await load.closed_loop(requests, int(level), duration_s)
        else:
            arrivals = poisson(requests, level, workload.seed)
            streams = await load.open_loop(takewhile(lambda request: request.at_s < duration_s, arrivals))
    return measure(level, streams, plan.targets)
