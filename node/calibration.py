"""A few timed steps at a node's start, so that its costs are known before its first request."""

import itertools
import time
from collections.abc import Iterator

from baton.cluster.costs import LIGHT_ROWS, Work, chunk_pairs
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan, Runner
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.core.step_meter import StepMeter, work_of
from baton.engine.engine import Engine
from baton.proto.cluster_pb2 import Capacity
from baton.proto.node_pb2 import Job, Sampling

Timed = tuple[Work, float]

SHORTEST_PROMPT = 8
# No longer prompt is tried once one has taken this long.
LONGEST_RUN_S = 0.04
# The first run of a size may pay for what later ones find ready. Where steps are quick, the quickest of these counts.
RUNS = 3
LONG_CONTEXT = 4096


def calibrate(runner: Runner, capacity: Capacity) -> StepMeter:
    """It writes over pages of the pool, which must be unused."""
    attempts, page_size = itertools.count(1), capacity.fingerprint.page_size
    longest = min(capacity.chunk_tokens, capacity.context_length - 2, capacity.kv_tokens - 2)
    meter, length = StepMeter(), min(SHORTEST_PROMPT, longest)
    chunks: list[Timed] = []
    decodes: list[Timed] = []
    while length > 0:
        runs = [_time_steps(runner, page_size, next(attempts), length)]
        while len(runs) < RUNS and runs[-1][0][1] < LONGEST_RUN_S:
            runs.append(_time_steps(runner, page_size, next(attempts), length))
        chunk, decode = (min(same, key=lambda step: step[1]) for same in zip(*runs, strict=True))
        chunks.append(chunk)
        decodes.append(decode)
        is_enough = length == longest or (length > SHORTEST_PROMPT and chunk[1] > LONGEST_RUN_S)
        length = 0 if is_enough else min(4 * length, longest)
    if chunks:
        decode_s = min(duration_s for _, duration_s in decodes)
        meter.cost.anchor([*chunks, *decodes, *_too_long_to_time(chunks, decode_s, capacity)])
    return meter


def _time_steps(runner: Runner, page_size: int, attempt: int, length: int) -> list[Timed]:
    """The prompt's step and one that decodes, each with the device to itself."""
    engine = Engine(Scheduler(PagePool(-(-(length + 2) // page_size), page_size), length, max_running=1), runner)
    sampling = Sampling(top_p=1, repetition_penalty=1)
    job = Job(attempt=attempt, tokens=[0] * length, prompt_length=length, max_length=length + 2, sampling=sampling)
    engine.scheduler.submit(Sequence(job, 0))
    steps = []
    for _ in range(2):
        start = time.perf_counter()
        plan = engine.launch(0)
        engine.collect(plan)
        engine.collect(Plan())
        steps.append((work_of(plan), time.perf_counter() - start))
    return steps


def _too_long_to_time(chunks: list[Timed], decode_s: float, capacity: Capacity) -> Iterator[Timed]:
    """Estimates from the model's shape. Short steps alone could not tell attention's cost from noise."""
    key_s = decode_s * capacity.kv_bytes_per_token / capacity.weight_bytes
    # A layer has about 12 h² weights, so a row takes 24 h² operations, and a pair 4 h.
    pair_rows = 1 / (6 * capacity.hidden_size)
    work, duration_s = chunks[-1]
    row_s = max(duration_s - decode_s, duration_s / 4) / (work.rows + work.chunk_pairs * pair_rows)
    yield Work(1, 0, 1, 0, LONG_CONTEXT, 0, 0), decode_s + LONG_CONTEXT * key_s
    for rows, start in itertools.product((SHORTEST_PROMPT, capacity.chunk_tokens), (0, LONG_CONTEXT)):
        pairs, keys = chunk_pairs(start, start + rows), start + rows
        estimate_s = decode_s + (rows + pairs * pair_rows) * row_s + start * key_s
        yield Work(0, 1, rows, max(0, rows - LIGHT_ROWS), 0, pairs, keys), estimate_s
