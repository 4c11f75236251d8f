import random
from array import array

import pytest

from baton.engine.core.page_pool import PagePool
from baton.engine.core.prefix_cache import extend_keys
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import PRIORITY_STEP_S, Sequence, Status
from baton.engine.engine import Engine
from baton.proto.node_pb2 import Job
from tests.simulation.model import FakeRunner, right_answer

PAGE_SIZE = 4


class Bench:
    def __init__(self, pages=64, chunk_tokens=16, max_running=8):
        self.scheduler = Scheduler(PagePool(pages, PAGE_SIZE), chunk_tokens, max_running)
        self.runner = FakeRunner(pages, PAGE_SIZE)
        self.engine = Engine(self.scheduler, self.runner)
        self.submitted = []

    def submit(self, prompt, new_tokens, now=0.0, remote=False, **fields):
        prompt = list(prompt)
        attempt, max_length = len(self.submitted) + 1, len(prompt) + new_tokens
        job = Job(attempt=attempt, tokens=prompt, prompt_length=len(prompt), max_length=max_length, **fields)
        self.submitted.append(Sequence(job, now, remote=remote))
        self.scheduler.submit(self.submitted[-1])
        return self.submitted[-1]

    def step(self):
        plan = self.engine.launch(0.0)
        self.engine.collect(plan)
        self.scheduler.pool.check(self.scheduler.held_pages())
        return plan

    def finish(self):
        plans = [self.step()]
        while self.engine.busy:
            plans.append(self.step())
        assert self.scheduler.load().kv_pages.in_use == 0
        return plans


def answer(sequence):
    return list(sequence.tokens[sequence.prompt_length :])


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_requests_and_aborts_gives_the_right_answers(seed):
    rng = random.Random(seed)
    bench = Bench(pages=rng.randint(12, 30), chunk_tokens=rng.randint(1, 20), max_running=rng.randint(1, 8))
    aborted = set()
    for now in range(30):
        if rng.random() < 0.5:
            bench.submit(
                rng.choices(range(2), k=rng.randint(1, 24)), rng.randint(1, 24), now, priority=rng.randint(0, 1)
            )
        if bench.scheduler.sequences and rng.random() < 0.1:
            aborted.add(attempt := rng.choice(list(bench.scheduler.sequences)))
            bench.scheduler.end(attempt)
        bench.step()
    bench.finish()
    for sequence in bench.submitted:
        expected = right_answer(sequence.job)
        assert answer(sequence) == (expected[: len(answer(sequence))] if sequence.attempt in aborted else expected)


def test_a_long_prompt_is_chunked_beside_a_running_stream():
    bench = Bench(chunk_tokens=16)
    bench.submit([1], 20)
    bench.step()
    bench.submit(range(40), 1)
    sizes = [[span.end - span.start for span in bench.step().spans] for _ in range(4)]
    assert sizes == [[1, 16], [1, 16], [1, 8], [1]]


def test_a_step_is_launched_before_the_one_before_it_is_read():
    bench = Bench()
    bench.submit([1, 2, 3], 5)
    bench.step()
    assert list(bench.engine.launch(0.0).token_ids) == [~0]
    assert len(bench.runner.steps) == 2


def test_a_shared_prefix_is_computed_once_even_within_a_step():
    bench = Bench(chunk_tokens=64)
    sequences = [bench.submit([*range(16), last], 3) for last in range(3)]
    bench.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 16, 16]
    assert bench.scheduler.load().prompt_tokens_computed == 16 + 3


def test_a_whole_cached_prompt_still_computes_its_last_page_and_a_salt_shares_nothing():
    bench = Bench()
    for namespace in ("", "", "tenant"):
        bench.submit(range(16), 1, cache_namespace=namespace)
        bench.finish()
    assert [sequence.cached_tokens for sequence in bench.submitted] == [0, 12, 0]


def test_eviction_takes_the_least_recently_used_branch_from_its_end():
    bench = Bench(pages=8)
    old, recent = [1] * 13, [2] * 13
    for prompt in (old, recent, [3] * 12, recent, old):
        bench.submit(prompt, 1)
        bench.finish()
    assert [sequence.cached_tokens for sequence in bench.submitted[3:]] == [12, 4]


def test_the_youngest_is_retracted_when_the_pool_runs_out():
    bench = Bench(pages=10)
    old, young = bench.submit([1] * 4, 30, now=0), bench.submit([2] * 4, 30, now=1)
    while not bench.scheduler.load().retractions:
        bench.step()
    assert (old.status, young.status) == (Status.RUNNING, Status.WAITING)
    bench.finish()
    assert answer(young) == right_answer(young.job)


def test_a_reservation_is_revoked_before_anything_is_retracted():
    bench = Bench(pages=10)
    reserved = bench.submit([2] * 20, 4, now=0, remote=True)
    bench.submit([1] * 4, 30, now=1)
    assert [plan.revoked for plan in bench.finish() if plan.revoked] == [reserved]
    assert bench.scheduler.load().retractions == 0


def test_priority_preempts_but_not_a_request_that_has_waited_long():
    for head_start_s, expected in [(PRIORITY_STEP_S - 1, Status.WAITING), (PRIORITY_STEP_S + 1, Status.RUNNING)]:
        bench = Bench(max_running=1)
        ordinary = bench.submit([1], 20, now=0)
        bench.step()
        bench.submit([2], 20, now=head_start_s, priority=1)
        for _ in range(3):
            bench.step()
        assert ordinary.status is expected


def test_priority_passes_a_long_prompt_that_is_under_way():
    bench = Bench(chunk_tokens=16)
    bench.submit([1] * 200, 1)
    bench.step()
    urgent = bench.submit([2] * 10, 1, priority=1)
    assert [(span.sequence is urgent, span.end - span.start) for span in bench.step().spans] == [(True, 10), (False, 6)]


@pytest.mark.parametrize("seed", range(50))
def test_the_pool_keeps_its_books_and_matches_only_what_was_stored(seed):
    rng, pool, holders, contents = random.Random(seed), PagePool(12, 1), [], {}
    for _ in range(200):
        tokens, keys = array("i", rng.choices(range(2), k=rng.randint(1, 5))), []
        extend_keys(keys, tokens, "", 1, len(tokens))
        hits = pool.cache.match(keys)
        assert [contents[page] for page in hits] == [tokens[: index + 1] for index in range(len(hits))]
        if rng.random() < 0.5 and len(tokens) - len(hits) <= pool.available_beside(hits):
            pool.retain(hits)
            holders.append(pages := hits + [pool.allocate() for _ in tokens[len(hits) :]])
            for index, page in enumerate(pages):
                contents[page] = tokens[: index + 1]
                pool.cache.insert(keys[index], page)
        elif holders:
            pool.release(holders.pop(rng.randrange(len(holders))))
        pool.check(page for pages in holders for page in pages)
        counts = pool.counts()
        assert counts.free + counts.cached + counts.in_use == counts.total


def test_only_sequences_that_are_open_and_past_their_deadline_have_expired():
    bench = Bench()
    late, ended, soon, _ = (bench.submit([1, 2], 5, timeout_s=timeout_s) for timeout_s in (3, 1, 1, 0))
    bench.scheduler.end(ended.attempt)
    assert [bench.scheduler.expired(now) for now in (1, 2, 1e9)] == [[], [soon], [soon, late]]
