"""The rows of `baton bench frontend`."""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from baton.bench.chaos.cluster import Blueprint, CommandLine, Part, running
from baton.bench.frontend.readers import Streams, first_token_times_s, grpc_streams, http_streams
from baton.bench.table import format_table
from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError
from baton.cluster.process import spawn
from baton.cluster.settings import Settings

# Steps a second. With 256 streams, the first of each is just above what the part should carry.
HTTP_PACES = (100, 400)
GRPC_PACES = (500, 1000)
PROMPT_LENGTHS = (128, 8192)
FIRST_TOKEN_PAUSE_S = 0.005
WARM_UP_REQUESTS = 5
STALL_TIMEOUT_S = 60.0

Reader = Callable[[str, int, int], AbstractAsyncContextManager[Streams]]


class Server(NamedTuple):
    name: str
    address: str
    pid: int


@dataclass(frozen=True)
class Throughput:
    server: str
    offered_tokens_per_s: int
    tokens_per_s: float
    events_per_s: float
    # The server's own CPU time, in all its threads, over the wall time.
    cores: float


@dataclass(frozen=True)
class FirstToken:
    prompt_tokens: int
    p50_s: float
    p99_s: float
    bare_p50_s: float


@dataclass(frozen=True)
class Report:
    streams: int
    throughput: list[Throughput]
    first_token: list[FirstToken]

    def to_text(self) -> str:
        rates = [
            [f"{self.streams} streams", "offered", "tokens/s", "events/s", "cores", "tokens/CPU s", "events/CPU s"]
        ]
        for row in self.throughput:
            per_s = (row.tokens_per_s, row.events_per_s)
            # A very short row may end before the CPU clock has ticked.
            per_cpu_s = (f"{rate / row.cores:,.0f}" if row.cores else "-" for rate in per_s)
            counts = (f"{rate:,.0f}" for rate in (row.offered_tokens_per_s, *per_s))
            rates.append([row.server, *counts, f"{row.cores:.2f}", *per_cpu_s])
        times = [["first token, ms", "p50", "p99", "bare Starlette p50", "added p50"]]
        for each in self.first_token:
            times_s = (each.p50_s, each.p99_s, each.bare_p50_s, each.p50_s - each.bare_p50_s)
            times.append([f"{each.prompt_tokens} token ids", *(f"{time_s * 1000:.2f}" for time_s in times_s)])
        return f"{format_table(rates, text_columns=1)}\n\n{format_table(times, text_columns=1)}"


async def measure(
    model: str, vocab_size: int, command_line: CommandLine, streams: int, duration_s: float, requests: int
) -> Report:
    """`duration_s` is for each throughput row, and `requests` for each first-token row."""

    def with_stand_in(role: str, settings: Settings) -> tuple[list[str], dict[str, str]]:
        argv, env = command_line(role, settings)
        return _module("node", settings.model, str(settings.cluster)) if role == "decode" else argv, env

    parts = [Part(role, role, Settings(model=model, served_model_name="m")) for role in ("gateway", "router", "decode")]
    with _bare_starlette() as bare:
        async with running(Blueprint(parts, with_stand_in, None), with_network=False) as cluster:
            members = {part.name: member for part in parts if (member := cluster.ready_member(part))}
            gateway, router = (Server(name, members[name].address, members[name].pid) for name in ("gateway", "router"))
            rows: list[tuple[Server, Reader, int]] = [
                *((server, http_streams, pace) for server in (bare, gateway) for pace in HTTP_PACES),
                *((router, grpc_streams, pace) for pace in GRPC_PACES),
            ]
            try:
                times = [await _first_token(gateway, bare, length, vocab_size, requests) for length in PROMPT_LENGTHS]
                rates = []
                for server, reader, pace in rows:
                    rates.append(await _throughput(server, reader, streams, pace, duration_s))
                    # A new request's token comes behind whatever the row has left on its way.
                    await _times_s(bare if server is bare else gateway, [1], 1)
            except TimeoutError:
                raise StartError(f"the front end gave no token for {STALL_TIMEOUT_S:g} s") from None
    return Report(streams, rates, times)


async def _throughput(server: Server, reader: Reader, count: int, steps_per_s: int, duration_s: float) -> Throughput:
    process = psutil.Process(server.pid)
    async with asyncio.timeout(STALL_TIMEOUT_S + 2 * duration_s), reader(server.address, count, steps_per_s) as streams:
        await asyncio.sleep(duration_s / 4)  # what queued up while the streams opened is not part of the rate
        for chunks in streams.received:
            chunks.clear()
        started_at, cpu_before_s = time.perf_counter(), sum(process.cpu_times()[:2])
        await asyncio.sleep(duration_s)
        wall_s, cpu_s = time.perf_counter() - started_at, sum(process.cpu_times()[:2]) - cpu_before_s
        received = [list(chunks) for chunks in streams.received]
    events, tokens = map(sum, zip(*map(streams.count, received), strict=True))
    return Throughput(server.name, count * steps_per_s, tokens / wall_s, events / wall_s, cpu_s / wall_s)


async def _first_token(gateway: Server, bare: Server, length: int, vocab_size: int, requests: int) -> FirstToken:
    prompt = random.Random(length).choices(range(vocab_size), k=length)
    ours, limit = [
        sorted((await _times_s(server, prompt, WARM_UP_REQUESTS + requests))[WARM_UP_REQUESTS:])
        for server in (gateway, bare)
    ]
    return FirstToken(length, statistics.median(ours), ours[int(0.99 * (requests - 1))], statistics.median(limit))


async def _times_s(server: Server, prompt: list[int], requests: int) -> list[float]:
    async with asyncio.timeout(STALL_TIMEOUT_S + 10 * FIRST_TOKEN_PAUSE_S * requests):
        return await first_token_times_s(server.address, prompt, requests, FIRST_TOKEN_PAUSE_S)


@contextmanager
def _bare_starlette() -> Iterator[Server]:
    with listen("127.0.0.1", 0) as listener:
        address = join_address(*listener.getsockname())
        process = spawn(_module("bare", str(listener.fileno())), pass_fds=[listener.fileno()], start_new_session=True)
    try:
        yield Server("bare Starlette", address, process.pid)
    finally:
        process.kill()
        process.wait()


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"baton.bench.frontend.{name}", *arguments]
