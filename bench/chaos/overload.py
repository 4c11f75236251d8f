"""An overload run: far more requests than the cluster can serve, while its memory and its failovers are watched."""

import asyncio
import os
import random
import time
from dataclasses import dataclass, field

import aiohttp
import psutil
from tqdm import tqdm

from baton.bench.chaos.cluster import Cluster, Part, Stuck
from baton.bench.chaos.traffic import Tally, Traffic, record

FACTOR = 10
MAX_MEASURE_S = 20.0
SAMPLES = 20
SHOWN_EVERY = 5


@dataclass
class Memory:
    uss_bytes: int
    rss_bytes: int


@dataclass
class Sample:
    at_s: float
    cpu_percent: float
    processes: dict[str, Memory]


@dataclass
class OverloadReport:
    sustained_per_s: float = 0.0
    offered_per_s: float = 0.0
    answered_per_s: float = 0.0
    requests: Tally = field(default_factory=Tally)
    failovers: int = 0
    leaked_pages: int = 0
    samples: list[Sample] = field(default_factory=list)
    stopped_because: str | None = None

    @property
    def passed(self) -> bool:
        tally = self.requests
        return not (tally.failed or tally.changed or self.failovers or self.leaked_pages or self.stopped_because)

    def lines(self) -> list[str]:
        shown, lines = self.samples[::SHOWN_EVERY], []
        if len(shown) > 1:
            lines.append(f"{'USS / RSS in MiB, at':<20}" + "".join(f"{sample.at_s:>14.0f} s" for sample in shown))
            for name in shown[0].processes:
                row = (sample.processes[name] for sample in shown)
                cells = (f"{memory.uss_bytes / 2**20:.1f} / {memory.rss_bytes / 2**20:.0f}" for memory in row)
                lines.append(f"{name:<20}" + "".join(f"{cell:>16}" for cell in cells))
            busy = sum(sample.cpu_percent for sample in self.samples[1:]) / (len(self.samples) - 1)
            lines.append(f"The {os.cpu_count()} cores were {busy:.0f}% busy.")
        tally = self.requests
        return [
            *lines,
            f"Requests a second: {self.sustained_per_s:.1f} sustained, then {self.offered_per_s:.1f} offered "
            f"and {self.answered_per_s:.1f} answered.",
            f"{tally.answered} answers, {tally.refused} refusals with 503 and Retry-After: {tally.failed} failed "
            f"requests, {tally.changed} changed answers, {self.failovers} failovers, {self.leaked_pages} leaked pages.",
        ]


async def run_overload(cluster: Cluster, seed: int, requests: int, duration_s: float) -> OverloadReport:
    report = OverloadReport()
    try:
        traffic = Traffic(cluster.session, cluster.url, await record(cluster, seed, requests), may_refuse=True)
        tally = report.requests = traffic.tally
        report.sustained_per_s = await _sustained_per_s(cluster, traffic, min(duration_s / 2, MAX_MEASURE_S))
        tally.answered = tally.refused = 0
        started = time.monotonic()
        offering = asyncio.create_task(
            _offer(traffic, random.Random(seed), FACTOR * report.sustained_per_s, duration_s)
        )
        try:
            await _watch(cluster, report, duration_s)
            report.offered_per_s = await offering
        finally:
            offering.cancel()
        report.answered_per_s = tally.answered / (time.monotonic() - started)
        report.failovers = (await cluster.router_counts("baton_router_failovers_total")).total()
        report.leaked_pages = await cluster.count_leaks()
    except Stuck as error:
        report.stopped_because = str(error)
    except (aiohttp.ClientError, TimeoutError) as error:
        report.stopped_because = f"a part did not answer a probe: {error!r}"
    return report


async def _sustained_per_s(cluster: Cluster, traffic: Traffic, duration_s: float) -> float:
    """With a client for each place in the decode nodes' batches."""
    started = time.monotonic()
    async with traffic.flowing(sum(part.settings.max_running_requests for part in cluster.of_role("decode"))):
        await asyncio.sleep(duration_s)
    if not traffic.tally.answered:
        raise Stuck("no request was answered even before the overload")
    return traffic.tally.answered / (time.monotonic() - started)


async def _offer(traffic: Traffic, rng: random.Random, rate_per_s: float, duration_s: float) -> float:
    """Poisson arrivals that wait for no answer. Returns the rate that was really reached, once all have ended."""
    started, due_s, sent = time.monotonic(), 0.0, 0
    async with asyncio.TaskGroup() as requests:
        while (due_s := due_s + rng.expovariate(rate_per_s)) < duration_s:
            if (early_s := started + due_s - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            requests.create_task(traffic.send_one())
            sent += 1
        return sent / max(duration_s, time.monotonic() - started)


async def _watch(cluster: Cluster, report: OverloadReport, duration_s: float) -> None:
    started, tally = time.monotonic(), report.requests
    with tqdm(total=duration_s, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}") as progress:
        for number in range(SAMPLES + 1):
            due_s = duration_s * number / SAMPLES
            await asyncio.sleep(started + due_s - time.monotonic())
            cluster.check_alive()
            processes = await asyncio.to_thread(_memory, cluster.parts)
            report.samples.append(Sample(time.monotonic() - started, psutil.cpu_percent(), processes))
            progress.n = due_s
            progress.set_postfix(answered=tally.answered, refused=tally.refused, failed=tally.failed)


def _memory(parts: list[Part]) -> dict[str, Memory]:
    found = {}
    for part in parts:
        top = psutil.Process(part.pid)
        try:
            processes = {part.name: top}
            if part.role in ("prefill", "decode"):
                processes[f"{part.name} engine"] = top.children()[0]
            for name, process in processes.items():
                memory = process.memory_full_info()
                found[name] = Memory(memory.uss, memory.rss)
        except (psutil.NoSuchProcess, IndexError):
            raise Stuck(f"a process of {part.name} ended by itself") from None
    return found
