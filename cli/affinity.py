"""Cores of its own for each node on a GPU, near that GPU, so that no other part delays a launch."""

import os
import re
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from pathlib import Path

from baton.cluster.machine import gpu_pci_address, usable_cores

Cpus = frozenset[int]

SYSFS = Path("/sys")
# The step loop, the node's server, and the threads that copy pages.
LEAST_NODE_CPUS = 4
MOST_NODE_CPUS = 8
# For the gateway, one router, and whatever else the machine runs.
KEPT_CPUS = 4


@dataclass(frozen=True)
class Layout:
    """Both are empty if nothing is pinned."""

    nodes: list[Cpus] = field(default_factory=list)
    rest: Cpus = frozenset()
    summary: str = ""


@contextmanager
def own_cores(devices: Sequence[str], routers: int = 1, ranks: Sequence[int] = ()) -> Iterator[Layout]:
    """For ranks on these devices. No other process can claim the same cores until the block ends.

    `ranks` says how many of them each node has, in order. Without, each has one.
    """
    gpus = (re.fullmatch(r"cuda:([0-9]{1,4})", device) for device in devices)
    addresses = [address for gpu in gpus if gpu and (address := gpu_pci_address(int(gpu[1])))]
    allowed = frozenset(os.sched_getaffinity(0))
    if not addresses or len(addresses) < len(devices):
        yield Layout()
    elif usable_cores() < len(allowed):
        yield Layout(summary="No node gets cores of its own, since a CPU quota shows that they are shared")
    else:
        near = [_read_cpus(SYSFS / f"bus/pci/devices/{address}/local_cpulist") or allowed for address in addresses]
        with claim(_cores(allowed), near, KEPT_CPUS + routers - 1, ranks=ranks) as layout:
            yield layout


@contextmanager
def claim(
    cores: Sequence[Cpus], near: Sequence[Cpus], kept_cpus: int, name: str = "baton-core", ranks: Sequence[int] = ()
) -> Iterator[Layout]:
    """Gives each rank whole cores within its set of `near`, or gives none any. The first cores are never given."""
    allowed, offered = frozenset().union(*cores), list(cores)
    while offered and len(allowed) - sum(map(len, offered)) < kept_cpus:
        del offered[0]
    with ExitStack() as claims:
        nodes: list[Cpus] = []
        others: Cpus = frozenset()
        for index, local in enumerate(near):
            free = [core for core in reversed(offered) if core <= local and not any(core <= own for own in nodes)]
            share = min(MOST_NODE_CPUS, sum(map(len, free)) // near[index:].count(local))
            own: Cpus = frozenset()
            for core in free:
                if len(own | core) > share:
                    continue
                if _try_claim(f"{name}-{min(core)}", claims):
                    own |= core
                else:
                    others |= core
            nodes.append(own)
        if min(map(len, nodes)) < LEAST_NODE_CPUS:
            claims.close()
            yield Layout(summary="No node gets cores of its own, since too few are free near its GPU")
        else:
            if ranks:
                nodes = [frozenset().union(*nodes[a:b]) for a, b in pairwise(accumulate(ranks, initial=0))]
            yield Layout(
                nodes, allowed.difference(others, *nodes), f"Each node's own CPUs: {'; '.join(map(_spell, nodes))}"
            )


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Moves this thread, and for good each thread and process that it starts meanwhile. With no `cpus`, none."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _try_claim(name: str, claims: ExitStack) -> bool:
    """An abstract socket's name has one holder among all users, and the kernel frees it. Nothing listens on it."""
    holder = claims.enter_context(socket.socket(socket.AF_UNIX))
    try:
        holder.bind(f"\0{name}")
    except OSError:
        return False
    return True


def _cores(allowed: Cpus) -> list[Cpus]:
    """The allowed CPUs, grouped by the core whose threads they are."""
    paths = {cpu: SYSFS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in allowed}
    return sorted({(_read_cpus(path) | {cpu}) & allowed for cpu, path in paths.items()}, key=min)


def _read_cpus(path: Path) -> Cpus:
    """A list such as 0-3,8. Empty if the file is missing, as it is in some sandboxes."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", path.read_text()) if path.exists() else []
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def _spell(cpus: Cpus) -> str:
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
