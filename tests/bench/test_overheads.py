import json
import subprocess

from baton.bench import placements, scaling
from baton.bench.frontend.readers import _count_sse
from tests.running import BATON


def test_the_front_end_is_measured_through_real_processes():
    flags = ["--streams=4", "--duration=0.2", "--num-requests=3", "--json"]
    report = json.loads(subprocess.run([*BATON, "bench", "frontend", *flags], check=True, capture_output=True).stdout)
    assert {row["server"] for row in report["throughput"]} == {"bare Starlette", "gateway", "router"}
    assert all(0 < row["events_per_s"] <= row["tokens_per_s"] for row in report["throughput"])
    assert [row["prompt_tokens"] for row in report["first_token"] if row["p50_s"] > 0] == [128, 8192]


def test_tokens_that_share_an_event_count_as_one_event():
    assert _count_sse([b'data: {"token_ids":[1]}\n\ndata: {"token_', b'ids":[2,3,4]}\n\n']) == (2, 4)


def test_every_scaling_row_runs_at_both_sizes(monkeypatch):
    for name, value in {"QUEUE": 10, "CACHE_PAGES": 500, "NODES": 2, "ROUNDS": 1}.items():
        monkeypatch.setattr(scaling, name, value)
    rows = scaling.measure()
    assert len(scaling.to_text(rows).splitlines()) == 5 and all(row.time_s and row.grown_time_s for row in rows)


def test_a_full_fleet_is_indexed_whole_while_it_fits(monkeypatch):
    monkeypatch.setattr(placements, "TRIALS", 3)
    report = placements.FullFleet(3).measure()
    assert report.stride == 1 and report.indexed_pages > report.announced_pages * 2 / 3
    assert len(report.to_text().splitlines()) == 6 and all(row.place_s for row in report.timings)
