"""A chaos run: one fault after another under steady load, and what the clients saw of each."""

import asyncio
import contextlib
import os
import statistics
import time
from dataclasses import dataclass, field

import aiohttp
from tqdm import tqdm

from baton.bench.chaos.cluster import POLL_S, Cluster, Part, Stuck
from baton.bench.chaos.faults import KILL_RANK, KINDS, Fault, inflict
from baton.bench.chaos.traffic import Tally, Traffic, record

CALM_S = 3.0
AIM_S = 1.0
# A node that is killed takes its leaks with it, so the load also stops for a count now and then.
FAULTS_BETWEEN_COUNTS = 10
REPLACEMENTS = ("baton_router_failovers_total", "baton_router_moves_total")


@dataclass
class Outcome:
    kind: str
    victim: str
    hold_s: float
    # The attempts that routers placed again; for a router, the requests that it had open.
    requests_hit: int
    # The longest that any stream waited for its first or next chunk.
    pause_s: float
    load_average: float


@dataclass
class ChaosReport:
    requests: Tally = field(default_factory=Tally)
    leaked_pages: int = 0
    calm_pause_s: float = 0.0
    faults: list[Outcome] = field(default_factory=list)
    stopped_because: str | None = None

    @property
    def passed(self) -> bool:
        return not (self.requests.failed or self.requests.changed or self.leaked_pages or self.stopped_because)

    def lines(self) -> list[str]:
        lines = [f"{'fault':<12}{'count':>6}{'hit requests':>14}{'median pause':>14}{'longest pause':>15}"]
        for kind in (*KINDS, KILL_RANK):
            if outcomes := [outcome for outcome in self.faults if outcome.kind == kind]:
                hits = sum(outcome.requests_hit > 0 for outcome in outcomes)
                pauses = [outcome.pause_s for outcome in outcomes]
                figures = f"{statistics.median(pauses):>12.2f} s{max(pauses):>13.2f} s"
                lines.append(f"{kind:<12}{len(outcomes):>6}{hits:>14}{figures}")
        lines.append(f"{'none':<46}{self.calm_pause_s:>13.2f} s")
        if loads := [outcome.load_average for outcome in self.faults]:
            lines.append(f"The load average was {statistics.median(loads):.1f}, on {os.cpu_count()} cores.")
        tally = self.requests
        verdict = f"{tally.failed} failed requests, {tally.changed} changed answers, {self.leaked_pages} leaked pages"
        return [*lines, f"{len(self.faults)} faults, {tally.answered} answers: {verdict}."]


async def run_chaos(cluster: Cluster, faults: list[Fault], seed: int, requests: int, clients: int) -> ChaosReport:
    report = ChaosReport()
    try:
        traffic = Traffic(cluster.session, cluster.url, await record(cluster, seed, requests), may_refuse=False)
        report.requests = traffic.tally
        async with traffic.flowing(clients):
            await asyncio.sleep(CALM_S)
        report.calm_pause_s = traffic.take_longest_pause_s()
        with tqdm(total=len(faults), unit="fault") as progress:
            for first in range(0, len(faults), FAULTS_BETWEEN_COUNTS):
                async with traffic.flowing(clients):
                    for fault in faults[first : first + FAULTS_BETWEEN_COUNTS]:
                        report.faults.append(await _observe(cluster, traffic, fault))
                        progress.set_postfix(failed=traffic.tally.failed, changed=traffic.tally.changed, refresh=False)
                        progress.update()
                report.leaked_pages = await cluster.count_leaks()
        await cluster.until_healthy(cluster.parts)
        report.leaked_pages = await cluster.count_leaks()
    except Stuck as error:
        report.stopped_because = str(error)
    except (aiohttp.ClientError, TimeoutError) as error:
        report.stopped_because = f"a healthy part did not answer a probe: {error!r}"
    return report


async def _observe(cluster: Cluster, traffic: Traffic, fault: Fault) -> Outcome:
    peers = cluster.of_role(fault.role)
    victim = peers[fault.index]
    await cluster.until_healthy(peers)
    await _until_all_move(cluster, traffic)
    before = await cluster.router_counts(*REPLACEMENTS)
    held = await _aim(cluster, victim)
    traffic.take_longest_pause_s()
    await inflict(cluster, fault, victim)
    await _until_all_move(cluster, traffic)
    pause_s = traffic.take_longest_pause_s()
    hit = held if fault.role == "router" else (await cluster.router_counts(*REPLACEMENTS) - before).total()
    return Outcome(fault.kind, victim.name, fault.hold_s, hit, pause_s, os.getloadavg()[0])


async def _until_all_move(cluster: Cluster, traffic: Traffic) -> None:
    """So that no pause reaches from one fault into the next."""
    now = time.monotonic()
    await cluster.until("every open request to go on", lambda: traffic.all_moved_since(now))


async def _aim(cluster: Cluster, victim: Part) -> int:
    """Waits a moment for the victim to hold requests, and returns how many it has."""
    gauge = "baton_router_open_requests" if victim.role == "router" else "baton_node_running_requests"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(AIM_S):
            while member := cluster.ready_member(victim):
                if held := int((await cluster.metrics(member))[gauge]):
                    return held
                await asyncio.sleep(POLL_S)
    return 0
