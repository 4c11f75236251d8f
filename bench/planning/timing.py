"""Times a real model's steps over a grid, and its pages' transfer. Importing this needs torch."""

import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

import torch

from baton.bench.handoff_transfer import bare_transfer
from baton.bench.planning.fit import fit_costs
from baton.bench.planning.profile import Profile
from baton.bench.planning.work import step_work
from baton.bench.steps import random_pool
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Runner, Span
from baton.engine.core.sequence import Sequence
from baton.engine.graphs import MOST_MIXED_ROWS
from baton.engine.loading import LoadedModel, load_runner
from baton.proto.cluster_pb2 import Capacity, Fingerprint
from baton.proto.node_pb2 import Job

CASE_S = 0.15
TRANSFER_ROUNDS = 5


class Grid(NamedTuple):
    streams: tuple[int, ...]
    contexts: tuple[int, ...]
    chunks: tuple[int, ...]
    # Where in its prompt a chunk starts.
    starts: tuple[int, ...]
    transfer_tokens: int


GPU_GRID = Grid((1, 8, 24, 56, 120, 240), (512, 2048, 12288), (100, 340, 600, 1500, 4096), (0, 4096, 24576), 2048)
CPU_GRID = Grid((1, 2, 4, 8, 16), (64, 512), (16, 64, 192), (0, 512), 512)


class Case(NamedTuple):
    """`streams` decode at `context`, beside a prompt's `chunk` tokens from `start` on."""

    streams: int = 0
    context: int = 0
    start: int = 0
    chunk: int = 0

    def __str__(self) -> str:
        decode, chunk = f"decode {self.streams} x {self.context}", f"chunk of {self.chunk} from {self.start}"
        return ", ".join([decode] * bool(self.streams) + [chunk] * bool(self.chunk))

    def ranges(self) -> list[tuple[int, int]]:
        chunks = [(self.start, self.start + self.chunk)] * bool(self.chunk)
        return [(self.context - 1, self.context)] * self.streams + chunks


def measure_profile(
    settings: Settings, name: str, frontend: tuple[float, float], show: Callable[[str], None]
) -> Profile:
    """`frontend` holds the front end's seconds: once, and for each token."""
    model = load_runner(settings, random_pool, lambda progress: None)
    if not model.causal or settings.is_embedding:
        raise StartError(f"{name} generates no tokens, so it has no steps to plan with")
    pool, padded_rows = model.pool, MOST_MIXED_ROWS if model.row_multiple > 1 else 0
    grid = GPU_GRID if pool.is_cuda else CPU_GRID
    cases = [case for case in dict.fromkeys(_cases(grid, model.chunk_tokens)) if _fits(case, model, settings)]
    if not (any(case.streams for case in cases) and any(case.chunk > 1 for case in cases)):
        raise StartError("this node's pool, context or chunks are too small for the steps that are timed")
    works, times_s = [], []
    for case in cases:
        plan = _plan(case, model, settings.page_size)
        works.append(step_work(plan.spans, model.row_multiple, padded_rows))
        times_s.append(_step_s(model.runner, plan))
        show(f"{case!s:48} {times_s[-1] * 1e3:9.2f} ms")
    costs, errors = fit_costs(works, times_s)
    worst = max(range(len(cases)), key=lambda index: abs(errors[index]))
    median = statistics.median(map(abs, errors))
    show(f"The fit is off by {median:.1%} at the median, and by {errors[worst]:+.1%} at worst ({cases[worst]}).")
    return Profile(
        version=1,
        model=name,
        device=torch.cuda.get_device_name(pool.device) if pool.is_cuda else "cpu",
        kv_tokens=pool.shape[1] * settings.page_size,
        context_length=model.context_length,
        chunk_tokens=model.chunk_tokens,
        max_running_requests=settings.max_running_requests,
        row_multiple=model.row_multiple,
        padded_rows=padded_rows,
        step=costs,
        handoff_token_s=float(f"{_transfer_token_s(pool, settings, grid.transfer_tokens):.4g}"),
        frontend_s=float(f"{frontend[0]:.4g}"),
        frontend_token_s=float(f"{frontend[1]:.4g}"),
        fit_errors={"median": round(median, 4), "worst": round(abs(errors[worst]), 4)},
    )


def _cases(grid: Grid, chunk_tokens: int) -> Iterator[Case]:
    for streams, context in product(grid.streams, grid.contexts):
        yield Case(streams, context)
    chunks = [min(chunk, chunk_tokens) for chunk in grid.chunks]
    for start, chunk in product(grid.starts, [*chunks, chunk_tokens]):
        yield Case(start=start, chunk=chunk)
    for streams, context, chunk in product(grid.streams[1::2], grid.contexts[:2], chunks[:-1]):
        yield Case(streams, context, 0, chunk)


def _fits(case: Case, model: LoadedModel, settings: Settings) -> bool:
    ends = [end for _, end in case.ranges()]
    within_limits = max(ends) <= model.context_length and len(ends) <= settings.max_running_requests
    return within_limits and sum(-(-end // settings.page_size) for end in ends) <= model.pool.shape[1]


def _plan(case: Case, model: LoadedModel, page_size: int) -> Plan:
    """Each span has pages of its own, which hold random KV."""
    sequence, spans, first_page = Sequence(Job(tokens=[0], prompt_length=1), now=0), [], 0
    for start, end in case.ranges():
        pages = array("i", range(first_page, first_page + -(-end // page_size)))
        spans.append(Span(sequence, start, end, pages, True))
        first_page += len(pages)
    tokens = random.Random(0).choices(range(model.vocab_size), k=case.streams + case.chunk)
    return Plan(spans, array("i", tokens), spans)


def _step_s(runner: Runner, plan: Plan) -> float:
    """With the next step always launched, as in the engine. The first is not counted."""
    runner.forward(plan)
    wait = runner.sample(plan)
    ends: list[float] = []
    while len(ends) < 2 or (len(ends) < 3 and ends[-1] - ends[0] < 2 * CASE_S) or ends[-1] - ends[0] < CASE_S:
        runner.forward(plan)
        wait()
        ends.append(time.perf_counter())
        wait = runner.sample(plan)
    wait()
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def _transfer_token_s(pool: torch.Tensor, settings: Settings, tokens: int) -> float:
    capacity = Capacity(
        fingerprint=Fingerprint(page_size=settings.page_size, kv_layout="x".join(map(str, pool[:, 0].shape))),
        kv_bytes_per_token=pool[:, 0].nbytes // settings.page_size,
    )
    device = str(pool.device)
    torch.cuda.empty_cache()  # the pool leaves little room for the two ends
    with bare_transfer(capacity, tokens, device, device, lambda _: nullcontext()) as bare:
        timed = bare.transfer("ipc" if settings.transport == "auto" else settings.transport)
        timed()  # connects, and touches the memory
        return statistics.median(timed() for _ in range(TRANSFER_ROUNDS)) / tokens
