"""Times the gap that a weight update leaves in running streams."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import aiohttp

from baton.bench.stream import run_stream
from baton.bench.table import format_table
from baton.bench.tiers import TOKEN_IDS
from baton.cluster.errors import StartError
from baton.cluster.keys import bearer_metadata

# The streams run undisturbed for this long before each update.
QUIET_S = 1.0


@dataclass(frozen=True)
class Traffic:
    url: str
    key: str
    model: str
    streams: int
    input_len: int
    output_len: int


@dataclass(frozen=True)
class UpdateRow:
    """A gap is the time between two tokens of a stream, or from one request's last token to the next one's first."""

    source: str
    call_s: float
    # From the call until every stream has gone on after its answer.
    longest_gap_s: float
    # Just before the call.
    ordinary_median_gap_s: float
    ordinary_longest_gap_s: float


async def measure_updates(
    traffic: Traffic, updates: Mapping[str, Callable[[], None]], rounds: int
) -> AsyncIterator[UpdateRow]:
    headers, connector = bearer_metadata(traffic.key), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=headers, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        for source, update in updates.items():
            for _ in range(rounds):
                yield await _measure(session, traffic, source, update)


async def _measure(
    session: aiohttp.ClientSession, traffic: Traffic, source: str, update: Callable[[], None]
) -> UpdateRow:
    loop, rng = asyncio.get_running_loop(), random.Random()
    start_s = end_s = float("inf")
    warm = [loop.create_future() for _ in range(traffic.streams)]

    async def token_times(is_warm: asyncio.Future[None]) -> list[float]:
        times_s: list[float] = []
        while not times_s or times_s[-1] < end_s:
            # The first request is short, and only shows that the stream has started.
            new_tokens = traffic.output_len if times_s else 2
            body = {"model": traffic.model, "prompt": rng.choices(TOKEN_IDS, k=traffic.input_len), "ignore_eos": True}
            url = f"{traffic.url}/v1/completions"
            stream = await run_stream(session, url, body | {"max_tokens": new_tokens}, traffic.input_len)
            if stream.error:
                raise StartError(f"a request failed: {stream.error}")
            if not times_s:
                is_warm.set_result(None)
            times_s += stream.times_s
        return times_s

    async def call() -> float:
        nonlocal start_s, end_s
        await asyncio.gather(*warm)
        await asyncio.sleep(QUIET_S)  # for the prompts of the first long requests
        quiet_s = time.perf_counter()
        await asyncio.sleep(QUIET_S)
        start_s = time.perf_counter()
        await asyncio.to_thread(update)
        end_s = time.perf_counter()
        return quiet_s

    quiet_s, streams = await asyncio.gather(call(), asyncio.gather(*map(token_times, warm)))
    ordinary = [b - a for times_s in streams for a, b in pairwise(times_s) if quiet_s < b <= start_s]
    if not ordinary:
        raise StartError(f"no token came in the {QUIET_S:g} s before the update; lower --concurrency or --input-len")
    longest_s = max(gap for times_s in streams for gap in gaps_between(times_s, start_s, end_s))
    return UpdateRow(source, end_s - start_s, longest_s, median(ordinary), max(ordinary))


def gaps_between(times_s: list[float], start_s: float, end_s: float) -> list[float]:
    """The whole of each gap that overlaps this time."""
    return [after - before for before, after in pairwise(times_s) if after > start_s and before < end_s]


def describe(rows: list[UpdateRow]) -> str:
    headings = ["source", "call, s", "longest gap, ms", "ordinary gap: median, ms", "longest, ms"]
    lines = [
        [row.source, f"{row.call_s:.2f}"]
        + [f"{gap_s * 1e3:.0f}" for gap_s in (row.longest_gap_s, row.ordinary_median_gap_s, row.ordinary_longest_gap_s)]
        for row in rows
    ]
    return format_table([headings, *lines], text_columns=1)
