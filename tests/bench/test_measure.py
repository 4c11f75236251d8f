import os

import pytest

from baton.bench.load import Workload
from baton.bench.measure import measure
from baton.bench.report import Report
from baton.bench.step_limit import LimitUnavailable, StepLimit, measure_step_limit
from baton.bench.stream import Stream


def stream(times_s, tokens_each=1, error=""):
    totals = [1 + tokens_each * index for index in range(len(times_s))]
    return Stream(100, 0.0, times_s[-1], list(times_s), totals, error=error)


def test_time_per_token_counts_tokens_and_not_chunks():
    result = measure([[stream([2, 3, 4, 5], tokens_each=4)]])
    assert (result.first_token_s["p50"], result.per_token_s["p50"], result.window.step_s) == (2, 0.25, 0.25)
    assert result.output_tokens_per_s == 13 / 5


def test_the_window_leaves_out_prefill_and_the_tail():
    early, late = stream([1, 5, 10, 12, 14, 16]), stream([3, 10, 12, 14, 16, 16.5])
    result = measure([[early, late]])
    assert (result.window.step_s, result.window.steps, result.window.context_tokens) == (2, 3, 200 + 4.5 + 3.5)
    report = Report(Workload("m", 9, 100, 6, 0, 0), [result], StepLimit("cpu", 792, 1, 1000), None)
    (row,) = report.to_json()["measurements"]
    assert (row["step_limit_s"], row["share_of_limit"]) == (1, 0.5)
    assert "50%" in report.to_text()


def test_streams_that_never_overlap_have_no_window():
    assert measure([[stream([1, 2, 3]), stream([4, 5, 6])]]).window is None


def test_a_failed_stream_is_counted_and_not_timed():
    result = measure([[stream([1, 2, 3, 4]), stream([3], error="broke")]])
    assert (result.failures, result.first_token_s["p99"], result.window) == ({"broke": 1}, 1, None)
    assert result.output_tokens_per_s == 1


def test_the_limit_says_why_it_is_unavailable():
    elsewhere = {"id": "d", "role": "decode", "host": "elsewhere.invalid", "pid": os.getpid()}
    for info, reason in ((None, "sizes"), ({"nodes": [elsewhere] * 2}, "are 2"), ({"nodes": [elsewhere]}, "machine")):
        with pytest.raises(LimitUnavailable, match=reason):
            measure_step_limit(info)
