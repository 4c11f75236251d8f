import asyncio
import math
import os

import pytest

from baton.bench.measure import Goodput, Targets, measure, measure_waves
from baton.bench.plot import draw
from baton.bench.report import Report
from baton.bench.search import Bounds, search
from baton.bench.step_limit import LimitUnavailable, StepLimit, measure_step_limit
from baton.bench.stream import Stream
from baton.bench.workload import Workload


def stream(times_s, tokens_each=1, error=""):
    totals = [1 + tokens_each * index for index in range(len(times_s))]
    return Stream(100, 0.0, times_s[-1], list(times_s), totals, error=error)


def test_time_per_token_counts_tokens_and_not_chunks():
    result = measure_waves([[stream([2, 3, 4, 5], tokens_each=4)]])
    assert (result.first_token_s["p50"], result.per_token_s["p50"], result.window.step_s) == (2, 0.25, 0.25)
    assert result.output_tokens_per_s == 13 / 5


def test_the_window_leaves_out_prefill_and_the_tail():
    early, late = stream([1, 5, 10, 12, 14, 16]), stream([3, 10, 12, 14, 16, 16.5])
    result = measure_waves([[early, late]])
    assert (result.window.step_s, result.window.steps, result.window.context_tokens) == (2, 3, 200 + 4.5 + 3.5)
    report = Report(Workload("m", 9, 100, 6, 0, 0), [result], StepLimit("cpu", 792, 1, 1000), None)
    (row,) = report.to_json()["measurements"]
    assert (row["step_limit_s"], row["share_of_limit"]) == (1, 0.5)
    assert "50%" in report.to_text()


def test_streams_that_never_overlap_have_no_window():
    assert measure_waves([[stream([1, 2, 3]), stream([4, 5, 6])]]).window is None


def test_a_failed_stream_is_counted_and_not_timed():
    result = measure_waves([[stream([1, 2, 3, 4]), stream([3], error="broke")]])
    assert (result.failures, result.first_token_s["p99"], result.window) == ({"broke": 1}, 1, None)
    assert result.output_tokens_per_s == 1


def test_the_limit_says_why_it_is_unavailable():
    elsewhere = {"id": "d", "role": "decode", "host": "elsewhere.invalid", "pid": os.getpid()}
    for info, reason in ((None, "sizes"), ({"nodes": [elsewhere] * 2}, "are 2"), ({"nodes": [elsewhere]}, "machine")):
        with pytest.raises(LimitUnavailable, match=reason):
            measure_step_limit(info)


def test_a_stall_shows_between_tokens_though_a_burst_follows_it():
    result = measure(1, [Stream(100, 0.0, 12.0, [1, 2, 12], [1, 2, 21])])
    assert (result.between_tokens_s["max"], result.between_tokens_s["p50"]) == (10, 5.5)
    assert result.per_token_s["p50"] == 11 / 20


def test_goodput_counts_the_requests_that_meet_every_target():
    timely, one_token, slow_start, stalled = stream([1, 2, 3]), stream([2]), stream([5, 6]), stream([1, 2, 10])
    result = measure(1, [timely, one_token, slow_start, stalled], Targets(2, 1.5, 99))
    assert (result.goodput, result.meets_targets) == (Goodput(2, 0.2, 0.4), False)
    assert (result.requests_per_s, result.input_tokens_per_s, result.output_tokens_per_s) == (0.4, 40, 0.9)
    assert measure(1, [timely, one_token, slow_start, stalled], Targets(2, 1.5, 50)).meets_targets
    assert measure(1, [timely, stalled], Targets(2, None, 100)).goodput.requests == 2


def test_one_failure_misses_the_targets():
    result = measure(1, [stream([1, 2]), stream([1], error="busy")], Targets(9, 9, 50))
    assert (result.meets_targets, result.goodput.requests) == (False, 1)


@pytest.mark.parametrize("capacity", [0.04, 1.9, 2, 7.3, 127])
async def test_the_search_brackets_the_highest_rate_from_above_or_below(capacity):
    tried = []

    async def meets_targets(rate):
        tried.append(rate)
        return rate <= capacity

    bounds = await search(2, meets_targets)
    assert bounds.highest_met <= capacity < bounds.lowest_missed <= 1.05 * bounds.highest_met
    assert len(set(tried)) == len(tried) <= 12


@pytest.mark.parametrize(
    ("met", "bounds", "note"), [(True, Bounds(64, None), "up to 64"), (False, Bounds(None, 1 / 64), "No request rate")]
)
async def test_a_search_that_finds_no_edge_says_so(met, bounds, note):
    assert await search(1, lambda rate: asyncio.sleep(0, met)) == bounds
    rows = [measure(1, [stream([1, 2])], targets := Targets(1, None, 99))]
    assert note in Report(Workload("m", 9, 100, 2, 0, 0), rows, None, "", "poisson", targets, bounds).to_text()


def test_the_plot_orders_the_loads_and_leaves_a_gap_where_all_failed():
    rows = [measure(4, [stream([1], error="busy")]), measure(2, [stream([3, 4])]), measure(1, [stream([1, 2])])]
    median = draw(Report(Workload("m", 9, 100, 2, 0, 0), rows, None, "", "poisson")).axes[0].lines[0]
    assert list(median.get_xdata()) == [1, 2, 4]
    assert list(median.get_ydata()) == pytest.approx([1000, 3000, math.nan], nan_ok=True)
