"""The kinds of fault, a seeded plan of them, and how each is inflicted and undone."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from baton.bench.chaos.cluster import Cluster, Part, Stuck

KINDS = ("kill", "freeze", "freeze-top", "drain", "cut", "cut-kv")
# For nodes of several ranks, and so dealt only when it is named.
KILL_RANK = "kill-rank"
CUTS = ("cut", "cut-kv")
ENDINGS = ("kill", "drain", KILL_RANK)
ROLES = ("decode", "prefill", "router")
# Most freezes and cuts outlast every timeout and lease, so a pause ends because the cluster acted, not the fault.
LONG_HOLD_S = 6.0
# The others end before the cluster acts, or just as it does.
SHORT_HOLD_S = (0.5, 3.5)
LONG_SHARE = 0.6


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str
    # Which part of that role.
    index: int
    hold_s: float


def plan_faults(seed: int, count: int, kinds: Sequence[str], parts_by_role: dict[str, int]) -> list[Fault]:
    """Kinds are dealt like cards, so even a short run has each. Roles take turns, so a victim has time to restart."""
    rng, roles = random.Random(seed), itertools.cycle(ROLES)
    dealt = (kind for _ in itertools.count() for kind in rng.sample(kinds, len(kinds)))
    faults = []
    for kind in itertools.islice(dealt, count):
        role = next(role for role in roles if role != "router" or kind not in ("cut-kv", KILL_RANK))
        hold_s = LONG_HOLD_S if rng.random() < LONG_SHARE else round(rng.uniform(*SHORT_HOLD_S), 2)
        faults.append(Fault(kind, role, rng.randrange(parts_by_role[role]), 0 if kind in ENDINGS else hold_s))
    return faults


async def inflict(cluster: Cluster, fault: Fault, victim: Part) -> None:
    """Returns once the fault is over, or a new process has been started in the victim's place."""
    if fault.kind in ENDINGS:
        await _end(cluster, victim, fault.kind)
    else:
        with _disturbed(cluster, victim, fault.kind):
            await asyncio.sleep(fault.hold_s)


async def _end(cluster: Cluster, victim: Part, kind: str) -> None:
    children = psutil.Process(victim.pid).children(recursive=True)
    cluster.victim = victim
    target = max(children, key=psutil.Process.create_time) if kind == KILL_RANK else victim
    os.kill(target.pid, signal.SIGTERM if kind == "drain" else signal.SIGKILL)
    await cluster.until(f"{victim.name} to exit", victim.has_exited)
    await cluster.until(f"the children of {victim.name} to end with it", lambda: not any(map(_lives, children)))
    status = victim.bury()
    if kind == "drain" and status != 0:
        raise Stuck(f"{victim.name} exited with status {status} after SIGTERM")
    cluster.launch(victim)
    cluster.victim = None


def _disturbed(cluster: Cluster, victim: Part, kind: str) -> contextlib.AbstractContextManager[None]:
    if kind not in CUTS:
        return _frozen(-victim.pid if kind == "freeze" else victim.pid)
    assert cluster.network is not None
    if kind == "cut":
        return cluster.network.cut_off(victim.name)
    others = cluster.of_role("prefill" if victim.role == "decode" else "decode")
    return cluster.network.cut_between([part.name for part in (victim, *others)])


@contextlib.contextmanager
def _frozen(pid: int) -> Iterator[None]:
    """A negative `pid` is a process group."""
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
