"""Times the hand-off of one prompt between two real engine processes, with this process as their router."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, closing
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

import uvloop

from baton.bench.table import format_table
from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.node.engine_process import EngineLost, EngineProcess
from baton.proto.cluster_pb2 import Capacity
from baton.proto.node_pb2 import EngineCommand, EngineReport, Job, Peer, RouterFrame

# Lets both engines finish with the last prompt.
PAUSE_S = 0.05

TransportName = Literal["ipc", "tcp", "nixl"]
# Moves this thread, and whatever it starts, to the cores of the sender (0) or the receiver (1).
OnCores = Callable[[int], AbstractContextManager[None]]


@dataclass(frozen=True)
class Overlap:
    """Medians, in seconds."""

    prefill_alone_s: float
    # The same with a hand-off: the receiver reserves and joins first, and pages leave meanwhile.
    prefill_s: float
    # From the sender's first token until the receiver has adopted the pages and launched its first step.
    wait_s: float


@dataclass(frozen=True)
class HandoffRow:
    transport: str
    size_bytes: int
    overlap: Overlap
    # The same bytes with no model running, and the machine's limit for them.
    transfer_s: float
    limit_s: float
    limit: str

    @property
    def hidden_share(self) -> float:
        return max(0.0, 1 - self.overlap.wait_s / self.transfer_s)


def measure_handoff(
    sender: Settings, receiver: Settings, tokens: int, rounds: int, progress: Callable[[str], None], on_cores: OnCores
) -> list[HandoffRow]:
    """A row for each transport that the receiver's settings allow. Raises `StartError`."""
    names: list[TransportName] = ["ipc", "tcp"] if receiver.transport == "auto" else [receiver.transport]
    try:
        capacity, overlaps = uvloop.run(_overlaps(sender, receiver, names, tokens, rounds, progress, on_cores))
    except* (StartError, EngineLost) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise StartError(str(error)) from None

    progress("Timing the transfers by themselves, and their limits.")
    from baton.bench.handoff_transfer import bare_transfer  # imports torch

    rows = []
    with bare_transfer(capacity, tokens, sender.device, receiver.device, on_cores, receiver.transport) as bare:
        for name, overlap in zip(names, overlaps, strict=True):
            transfer_s = _median_s(bare.transfer(name), rounds)
            limit, work = bare.limit(name)
            rows.append(HandoffRow(name, bare.size_bytes, overlap, transfer_s, _median_s(work, rounds), limit))
    return rows


def describe(rows: list[HandoffRow]) -> str:
    columns: dict[str, Callable[[HandoffRow], str]] = {
        "transport": lambda row: row.transport,
        "KV, MiB": lambda row: f"{row.size_bytes / 2**20:,.1f}",
        "transfer alone, ms": lambda row: f"{row.transfer_s * 1e3:.2f}",
        "transfer alone, GB/s": lambda row: f"{row.size_bytes / row.transfer_s / 1e9:,.1f}",
        "limit, GB/s": lambda row: f"{row.size_bytes / row.limit_s / 1e9:,.1f}",
        "the limit is": lambda row: row.limit,
        "prefill alone, ms": lambda row: f"{row.overlap.prefill_alone_s * 1e3:.1f}",
        "first token later by, ms": lambda row: f"{(row.overlap.prefill_s - row.overlap.prefill_alone_s) * 1e3:.1f}",
        "then until decode steps, ms": lambda row: f"{row.overlap.wait_s * 1e3:.1f}",
        "transfer hidden": lambda row: f"{row.hidden_share:.0%}",
    }
    return format_table([[title, *map(cell, rows)] for title, cell in columns.items()], text_columns=1)


def _median_s(timed: Callable[[], float], rounds: int) -> float:
    timed()  # connects, and touches the memory
    return median(timed() for _ in range(rounds))


async def _overlaps(
    sending: Settings,
    receiving: Settings,
    names: list[TransportName],
    tokens: int,
    rounds: int,
    progress: Callable[[str], None],
    on_cores: OnCores,
) -> tuple[Capacity, list[Overlap]]:
    overlaps = []
    async with _running("sender", sending, on_cores(0)) as sender:
        for name in names:
            progress(f"Timing the hand-off over {name}.")
            async with _running(f"receiver-{name}", replace(receiving, transport=name), on_cores(1)) as receiver:
                overlaps.append(await _overlap(sender, receiver, tokens, rounds))
        return await sender.capacity, overlaps


async def _overlap(sender: "_Engine", receiver: "_Engine", tokens: int, rounds: int) -> Overlap:
    capacity, _ = await sender.capacity, await receiver.capacity

    def job(new_tokens: int, prefill: Peer | None = None) -> Job:
        prompt = random.choices(range(capacity.vocab_size), k=tokens)
        attempt, length = secrets.randbits(64), tokens + new_tokens
        return Job(attempt=attempt, tokens=prompt, prompt_length=tokens, max_length=length, prefill=prefill)

    samples = []
    # In turns, so that a drifting clock speed changes both alike. The first round connects the engines.
    for _ in range(1 + rounds):
        await asyncio.sleep(PAUSE_S)
        start = sender.submit(job(1))
        alone_s = await sender.token_times.get() - start

        await asyncio.sleep(PAUSE_S)
        start = receiver.submit(job(2, sender.peer))
        prefilled, adopted = await sender.token_times.get(), await receiver.token_times.get()
        await receiver.token_times.get()
        samples.append((alone_s, prefilled - start, max(0.0, adopted - prefilled)))
    return Overlap(*map(median, zip(*samples[1:], strict=True)))


class _Engine:
    def __init__(self, name: str, settings: Settings) -> None:
        listener = listen("127.0.0.1", 0)
        self.peer = Peer(id=name, bootstrap_address=join_address(*listener.getsockname()))
        self.process = EngineProcess(settings, name, listener, self.peer.bootstrap_address)
        self.capacity: asyncio.Future[Capacity] = asyncio.Future()
        self.token_times: asyncio.Queue[float] = asyncio.Queue()

    def submit(self, job: Job) -> float:
        command, start = EngineCommand(frame=RouterFrame(jobs=[job])), time.perf_counter()
        self.process.send(command)
        return start

    def on_report(self, report: EngineReport) -> None:
        if report.HasField("capacity"):
            self.capacity.set_result(report.capacity)
        for frame in report.frames.values():
            if frame.failures:
                raise StartError(f"the prompt failed: {frame.failures[0].message}")
            for _ in frame.outputs:
                self.token_times.put_nowait(time.perf_counter())


@asynccontextmanager
async def _running(name: str, settings: Settings, cores: AbstractContextManager[None]) -> AsyncIterator[_Engine]:
    with cores:
        engine = _Engine(name, settings)
    with closing(engine.process) as process:
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(process.read_reports(engine.on_report)), group.create_task(process.watch())
            yield engine
            for task in tasks:
                task.cancel()
