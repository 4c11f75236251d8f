"""Each shape of load, as a server sees it."""

import asyncio
import json
import re
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from aiohttp import web

from baton.bench.workload import Workload, poisson
from baton.cluster.errors import StartError
from tests.bench.scripted_server import run_bench, scripted_server

SMALL = ("--input-len=20", "--output-len=3")
TRACE = [(5000, 1100, 20, [7, 8, 9]), (5100, 1030, 10, [7, 8, 10]), (6000, 600, 30, [7, 11]), (9000, 9000, 10, [])]


@pytest.fixture
async def server():
    async with scripted_server() as server:
        yield server


@pytest.fixture
def trace(tmp_path):
    rows = [dict(zip(("timestamp", "input_length", "output_length", "hash_ids"), row, strict=True)) for row in TRACE]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"--trace-file={tmp_path / 'trace.jsonl'}"


def shared_len(prompt, other):
    return next(index for index, pair in enumerate(zip(prompt, other, strict=False)) if pair[0] != pair[1])


def hold_first_until(server, last_index):
    arrived = asyncio.Event()

    async def hold(index):
        if index == last_index:
            arrived.set()
        if index == 1:
            await asyncio.wait_for(arrived.wait(), 20)

    server.hold = hold


async def test_a_closed_loop_replaces_each_request_without_waiting_for_the_others(server):
    hold_first_until(server, 9)
    (row,) = (await server.report(*SMALL, "--concurrency=2", "--num-requests=9"))["measurements"]
    assert (row["concurrency"], row["requests"], row["output_tokens"], server.most_running) == (2, 9, 27, 2)


async def test_a_closed_loop_sends_until_its_duration_is_over(server):
    server.hold = lambda index: asyncio.sleep(0.1)
    (row,) = (await server.report(*SMALL, "--concurrency=2", "--duration=0.25"))["measurements"]
    assert 2 <= row["requests"] <= 6 and row["first_token_s"]["p50"] > 0.09


async def test_poisson_load_keeps_arriving_while_no_request_ends(server):
    everyone = asyncio.Barrier(12)
    server.hold = lambda index: asyncio.wait_for(everyone.wait(), 20) if index else asyncio.sleep(0)
    (row,) = (await server.report(*SMALL, "--request-rate=100", "--num-requests=12"))["measurements"]
    assert (row["request_rate"], row["failures"], server.most_running) == (100, {}, 12)


async def test_a_duration_sends_the_arrivals_that_fall_within_it(server):
    report = await server.report(*SMALL, "--request-rate=100", "--duration=0.2", "--seed=3")
    arrivals = islice(poisson(Workload("m", 9, 1, 1, 0, 3).requests(), 100, 3), 200)
    assert report["measurements"][0]["requests"] == sum(request.at_s < 0.2 for request in arrivals)


def test_poisson_gaps_are_exponential_with_the_given_rate():
    gaps_s = np.diff([each.at_s for each in islice(poisson(Workload("m", 9, 1, 1, 0, 0).requests(), 4, 0), 10_000)])
    assert (gaps_s.mean(), gaps_s.std(), np.median(gaps_s)) == pytest.approx((0.25, 0.25, 0.173), rel=0.05)


async def test_prefixes_are_shared_in_turn_and_never_between_rows(server):
    shared = ("--shared-prefix-len=12", "--shared-prefixes=2")
    await server.report(*SMALL, *shared, "--concurrency=1,1", "--num-requests=3", "--seed=1")
    first, *others = prompts = server.prompts
    assert [shared_len(first, other) for other in others] == [0, 12, 0, 0, 0]
    server.bodies.clear()
    await server.report(*SMALL, *shared, "--concurrency=1,1", "--num-requests=3", "--seed=1")
    assert server.prompts == prompts


@pytest.mark.parametrize(("scale", "shared"), [(1, [1024, 512]), (0.1, [102, 51])])
async def test_equal_hash_ids_give_equal_prefixes_at_any_scale(server, trace, scale, shared):
    await server.report(trace, "--duration=2", "--trace-speed=20", f"--length-scale={scale}", "--seed=1")
    lengths = sorted((len(body["prompt"]), body["max_tokens"]) for body in server.bodies[1:])
    assert lengths == sorted((round(row[1] * scale), round(row[2] * scale)) for row in TRACE[:3])
    first, *others = sorted(server.prompts, key=len, reverse=True)
    assert [shared_len(first, other) for other in others] == shared


async def test_a_trace_keeps_its_timing_at_the_given_speed(server, trace):
    (row,) = (await server.report(trace, "--num-requests=3", "--trace-speed=2"))["measurements"]
    assert (row["trace_speed"], row["requests"]) == (2, 3)
    assert row["duration_s"] + row["send_delay_s"]["max"] > 0.49


async def test_lengths_beyond_the_context_are_refused_with_a_scale_that_fits(server, trace):
    assert "--input-len and --output-len come to 4128" in (await server.bench("--input-len=4000")).stderr
    refusal = (await server.bench(trace)).stderr
    assert "1 of the trace's 4 requests" in refusal and not server.bodies
    await server.report(trace, "--trace-speed=100", *re.search(r"--length-scale \S+", refusal)[0].split())
    assert 4000 < max(len(body["prompt"]) + body["max_tokens"] for body in server.bodies) <= 4096


async def test_a_server_that_cuts_prompts_is_noticed(server):
    server.usage = {"prompt_tokens": 16}
    with pytest.raises(StartError, match="cut the prompt to 16 tokens"):
        await server.bench(*SMALL)


@pytest.mark.parametrize("form", ["text", "chat"])
async def test_text_and_chat_prompts_have_a_word_for_each_token(server, form):
    (row,) = (await server.report(*SMALL, "--concurrency=2", f"--prompt-format={form}"))["measurements"]
    body = server.bodies[-1]
    assert len((body["prompt"] if form == "text" else body["messages"][0]["content"]).split()) == 20
    assert row["output_tokens"] == 6


async def test_with_allow_eos_a_short_reply_counts_as_it_is(server):
    (row,) = (await server.report(*SMALL, "--concurrency=2", "--allow-eos"))["measurements"]
    assert "ignore_eos" not in server.bodies[-1] and row["output_tokens"] == 4


async def test_a_search_reports_the_highest_rate_and_writes_its_files(server, tmp_path):
    async def hold(index):
        if index > 2:  # the rates 100 and 200 have had their one request
            raise web.HTTPServiceUnavailable

    server.hold = hold
    search = ("--request-rate=100", "--num-requests=1", "--search", "--slo-ttft-ms=60000")
    result = await server.bench(*SMALL, *search, "--json-file", tmp_path / "r.json", "--plot", tmp_path / "r.png")
    assert result.exit_code == 0 and "highest request rate that met the targets is 200;" in result.stdout
    assert "request rate 400 took" in result.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["search"] == {"highest_met": 200, "lowest_missed": 209}
    assert [row["goodput"]["requests"] for row in report["measurements"]] == [1, 1, 0, 0, 0, 0, 0]
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate=1 --concurrency=1", "--request-rate does not combine with --concurrency"),
        ("--trace-file=t --input-len=128", "--trace-file does not combine with --input-len"),
        ("--waves=2 --duration=1", "--waves does not combine with --duration"),
        ("--trace-speed=2", "--trace-speed needs --trace-file"),
        ("--shared-prefixes=2", "--shared-prefixes needs --shared-prefix-len"),
        ("--shared-prefix-len=129", "part of --input-len"),
        ("--slo-percentile=90", "needs --slo-ttft-ms or --slo-itl-ms"),
        ("--search --slo-ttft-ms=1", "--search needs --request-rate or --trace-file"),
        ("--search --request-rate=1 --slo-itl-ms=1", "--search needs --slo-ttft-ms"),
        ("--search --request-rate=1,2 --slo-ttft-ms=1", "starts from one --request-rate"),
        ("--request-rate=nan", "--request-rate takes numbers"),
        ("--concurrency=1.5", "--concurrency takes numbers"),
        ("--num-requests=8", "too few to reach --concurrency 128"),
        ("--plot=r.txt", "--plot takes a file that ends in"),
        ("--json-file=missing/r.json", "cannot write --json-file"),
        ("kernels", "--url comes before kernels"),
    ],
)
async def test_flags_that_do_not_combine_are_refused_by_name(server, flags, message):
    result = await server.bench(*flags.split())
    assert result.exit_code == 2 and message in result.stderr and not server.bodies


async def test_a_plot_without_matplotlib_is_refused_before_the_run(server, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "baton.bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "baton-serve[plot]" in (await server.bench("--plot", tmp_path / "r.png")).stderr and not server.bodies


def test_the_kernel_benchmark_is_offered_and_imported_only_when_run():
    assert "kernels" in run_bench("--help").stdout
    program = "import sys, baton.cli.bench; sys.exit('torch' in sys.modules or 'matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
