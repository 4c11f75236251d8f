"""Whether the scheduler's and the router's own time stay flat as the queue, the cache and the fleet grow.

The real classes run in this process with no model and no socket. Each request that ends is replaced, so sizes hold.
"""

import asyncio
import itertools
import math
import random
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from baton.bench.calm_link import CalmLink
from baton.bench.table import format_table
from baton.cluster.outgoing import Outgoing
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Sampled
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence as EngineSequence
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Capacity, Fingerprint, Member, Role
from baton.proto.node_pb2 import Job, NodeFrame, Output
from baton.router.admission import Admission
from baton.router.dispatcher import Dispatcher
from baton.router.intake import Intake
from baton.router.placement import Fleet

GROWTH = 10
QUEUE, CACHE_PAGES, NODES = 1000, 20_000, 20
BATCH, PAGE_SIZE, VOCAB_SIZE = 128, 16, 32_000
PROMPT_TOKENS, REPLY_TOKENS = 256, 32
# The two sizes take turns, and each keeps its best round, so that other work on the machine matters little.
ROUNDS, TURNS_PER_ROUND = 12, 32

# Does one step or one request, and returns the time of the part that is measured.
Turn = Callable[[], Awaitable[float]]


@dataclass(frozen=True)
class Row:
    work: str
    grows: str
    size: int
    time_s: float
    grown_time_s: float


class SchedulerLoad:
    """A full batch, with `queue` requests behind it and a cache that must evict to admit any."""

    def __init__(self, queue: int, cache_pages: int) -> None:
        pool = PagePool(cache_pages, PAGE_SIZE)
        pages = [pool.allocate() for _ in range(cache_pages)]
        for page in pages:
            pool.cache.insert(page.to_bytes(32), page)
        pool.release(pages)
        self._scheduler = Scheduler(pool, 8192, BATCH)
        self._size = BATCH + queue
        self._random = random.Random(0)
        self._prompt = self._random.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        self._attempts = itertools.count(1)
        for _ in range(self._size):
            self._scheduler.submit(self._new_sequence())

    async def turn(self) -> float:
        scheduler = self._scheduler
        arrivals = [self._new_sequence() for _ in range(self._size - len(scheduler.sequences))]
        started_s, now = time.perf_counter(), time.monotonic()
        for sequence in arrivals:
            scheduler.submit(sequence)
        assert not scheduler.expired(now)
        plan = scheduler.plan(now)
        scheduler.commit(plan, [Sampled(1)] * len(plan.sampling))
        scheduler.load()
        return time.perf_counter() - started_s

    def _new_sequence(self) -> EngineSequence:
        attempt, max_length = next(self._attempts), PROMPT_TOKENS + self._random.randint(1, 2 * REPLY_TOKENS)
        job = Job(attempt=attempt, tokens=self._prompt, prompt_length=PROMPT_TOKENS, max_length=max_length)
        job.cache_namespace, job.timeout_s = str(attempt), 3600
        return EngineSequence(job, time.monotonic())


class _Node(CalmLink):
    def __init__(self, role: Role, number: int, placed: "deque[tuple[_Node, Job]]") -> None:
        fingerprint = Fingerprint(model="m", page_size=PAGE_SIZE)
        capacity = Capacity(fingerprint=fingerprint, vocab_size=VOCAB_SIZE, max_running_requests=BATCH)
        capacity.context_length = capacity.kv_tokens = CACHE_PAGES * PAGE_SIZE
        capacity.shares_prefixes = True
        self.member = Member(id=f"{role}-{number}", role=role, state=STATE_READY, capacity=capacity)
        self.member.load.kv_pages.free = CACHE_PAGES
        self._placed = placed

    def submit(self, job: Job) -> None:
        self._placed.append((self, job))


class RouterLoad:
    """`queue` open requests on `nodes` nodes, half of each role. A request has two tokens, and one load report."""

    def __init__(self, intake: Intake, queue: int, nodes: int) -> None:
        self._dispatcher = Dispatcher("router", Fleet("m"), 60.0, itertools.count(1).__next__)
        self._admission = Admission(intake, self._dispatcher, queue + 1, 60.0)
        self._queue = queue
        self._placed: deque[tuple[_Node, Job]] = deque()
        self._random = random.Random(0)
        for number, role in itertools.product(range(nodes // 2), (ROLE_PREFILL, ROLE_DECODE)):
            node = _Node(role, number, self._placed)
            self._dispatcher.on_frame(node.member.id, node, NodeFrame(member=node.member), 0.0)

    async def turn(self) -> float:
        while len(self._placed) < self._queue:
            await self._admit()
        node, job = self._placed.popleft()
        node.member.load.kv_pages.free = self._random.randrange(CACHE_PAGES)
        first = Output(attempt=job.attempt, position=PROMPT_TOKENS)
        last = Output(attempt=job.attempt, position=PROMPT_TOKENS + 1, finish=pb.FINISH_REASON_LENGTH)
        frame = NodeFrame(outputs=[first, last], member=node.member)
        started_s = time.perf_counter()
        self._dispatcher.on_frame(node.member.id, node, frame, time.monotonic())
        if job.attempt % TURNS_PER_ROUND == 0:
            self._dispatcher.tick(time.monotonic())
        return time.perf_counter() - started_s + await self._admit()

    async def _admit(self) -> float:
        start, placed = pb.MultiplexRequest.Start(), len(self._placed)
        start.request.input_ids.ids.extend([self._random.randrange(VOCAB_SIZE), *range(1, PROMPT_TOKENS)])
        start.request.sampling_params.max_new_tokens = 2
        started_s = time.perf_counter()
        self._admission.start(start, Outgoing(pb.MultiplexResponse), lambda _: None)
        await asyncio.sleep(0)
        assert len(self._placed) == placed + 1
        return time.perf_counter() - started_s


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="baton-model-") as folder:
        Path(folder, "config.json").write_text("{}")
        intake = Intake(folder, "m")
    cases: list[tuple[str, str, int, Callable[[int], Turn]]] = [
        ("scheduler, a step", "waiting requests", QUEUE, lambda size: SchedulerLoad(size, CACHE_PAGES).turn),
        ("scheduler, a step", "cached pages", CACHE_PAGES, lambda size: SchedulerLoad(QUEUE, size).turn),
        ("router, a request", "open requests", QUEUE, lambda size: RouterLoad(intake, size, NODES).turn),
        ("router, a request", "nodes", NODES, lambda size: RouterLoad(intake, QUEUE, size).turn),
    ]
    return [
        Row(work, grows, size, *uvloop.run(_best_times_s([build(size), build(GROWTH * size)])))
        for work, grows, size, build in cases
    ]


def to_text(rows: Sequence[Row]) -> str:
    cells = [["time of", "what grows", "1x", f"{GROWTH}x", "1x, us", f"{GROWTH}x, us", "ratio"]]
    for row in rows:
        sizes = f"{row.size:,}", f"{GROWTH * row.size:,}"
        times_us = f"{row.time_s * 1e6:.0f}", f"{row.grown_time_s * 1e6:.0f}"
        cells.append([row.work, row.grows, *sizes, *times_us, f"{row.grown_time_s / row.time_s:.2f}"])
    return format_table(cells, text_columns=2)


async def _best_times_s(turns: Sequence[Turn]) -> list[float]:
    best_s = [math.inf] * len(turns)
    for _ in range(ROUNDS):
        for index, turn in enumerate(turns):
            total_s = sum([await turn() for _ in range(TURNS_PER_ROUND)])
            best_s[index] = min(best_s[index], total_s / TURNS_PER_ROUND)
    return best_s
