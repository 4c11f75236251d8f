"""Forced tokens, grammars that are still compiling, sessions' pages, flushes and encoders, in the scheduler."""

import random

import pytest

from baton.engine.core.outbox import Outbox
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.engine import Engine
from baton.proto.node_pb2 import Sampling
from tests.engine.test_scheduler import PAGE_SIZE, Bench, answer
from tests.simulation import model


class Runs:
    """Of every 13 positions, the grammar forces 9."""

    ready = True

    def forced(self, tokens):
        return list(range(len(tokens) % 13, 9))


@pytest.fixture
def masked(monkeypatch):
    free = model.next_token

    def next_token(job, context):
        return len(context) % 13 if len(context) % 13 < 9 else free(job, context)

    monkeypatch.setattr(model, "next_token", next_token)


@pytest.mark.parametrize("seed", range(60))
def test_jumping_reports_each_position_once_and_changes_no_token(seed, masked):
    rng, outbox = random.Random(seed), Outbox()
    bench = Bench(pages=rng.randint(16, 40), chunk_tokens=rng.randint(1, 20), max_running=rng.randint(1, 6))
    for now in range(6):
        prompt, stops = rng.choices(range(2), k=rng.randint(1, 20)), rng.choice([[], [], [5], [10]])
        bench.submit(prompt, rng.randint(1, 40), now, stop_token_ids=stops).guide = Runs()
    while bench.scheduler.sequences:
        for sequence, sampled in bench.engine.collect(bench.engine.launch(0)).tokens:
            outbox.emit(sequence, sampled)
        assert bench.engine.busy or not bench.scheduler.sequences, "it would sleep with work to do"
    bench.finish()
    outputs = outbox.take().frames[""].outputs
    for sequence in bench.submitted:
        own = [output for output in outputs if output.attempt == sequence.attempt]
        expected = list(enumerate(model.right_answer(sequence.job), sequence.prompt_length))
        assert [(output.position, output.token) for output in own] == expected
        assert [bool(output.finish) for output in own] == [False] * (len(own) - 1) + [True]
        assert own[-1].retractions <= sequence.retractions


def test_a_run_takes_two_steps_unless_its_logprobs_are_wanted(masked):
    steps = []
    for logprobs in (False, True):
        bench = Bench()
        bench.submit([1] * 10, 39, sampling=Sampling(logprobs=logprobs)).guide = Runs()
        steps.append(sum(bool(plan.spans) for plan in bench.finish()))
    assert steps == [39 - 3 * (9 - 1), 39]


def test_a_prompt_is_computed_but_not_sampled_while_its_grammar_compiles(masked):
    bench, guide = Bench(), Runs()
    guide.ready = False
    waiting, other = bench.submit([1] * 10, 3), bench.submit([2] * 10, 3)
    waiting.guide = guide
    for _ in range(8):
        bench.step()
    assert (waiting.computed, answer(waiting), len(answer(other))) == (9, [], 3)
    guide.ready = True
    bench.finish()
    assert answer(waiting) == model.right_answer(waiting.job)


@pytest.mark.parametrize(("closed", "cached_tokens"), [(False, 12), (True, 0)])
def test_a_sessions_pages_outlast_newer_ones_until_it_is_closed(closed, cached_tokens):
    bench = Bench(pages=10)
    bench.submit([1] * 13, 1, router_id="router", session="chat")
    bench.finish()
    bench.scheduler.close_sessions(lambda session: closed and session == ("router", "chat"))
    for token in range(2, 6):
        bench.submit([token] * 13, 1)
        bench.finish()
    again = bench.submit([1] * 13, 1)
    bench.finish()
    assert again.cached_tokens == cached_tokens


def test_a_sessions_pages_give_way_to_a_request_that_needs_them():
    bench = Bench(pages=10)
    bench.submit([1] * 30, 1, session="chat")
    bench.finish()
    large = bench.submit([2] * 38, 2)
    bench.finish()
    assert answer(large) == model.right_answer(large.job) and not bench.scheduler.pool.cache.kept


def test_a_flush_frees_cached_pages_and_spares_running_requests():
    bench = Bench()
    bench.submit([1] * 13, 1, session="chat")
    bench.finish()
    running = bench.submit([2] * 13, 10)
    bench.step()
    assert bench.scheduler.pool.flush() == 3
    later = [bench.submit([token] * 13, 1) for token in (1, 2)]
    bench.finish()
    assert [sequence.cached_tokens for sequence in later] == [0, 0]
    assert answer(running) == model.right_answer(running.job)


def test_an_encoders_prompts_are_neither_cut_nor_cached():
    bench = Bench()
    bench.scheduler = Scheduler(PagePool(64, PAGE_SIZE), 16, 8, causal=False)
    bench.engine = Engine(bench.scheduler, bench.runner)
    for length in (10, 10, 6, 16):
        bench.submit([1] * length, 0)
    spans = [[(span.start, span.end) for span in plan.spans] for plan in bench.finish() if plan.spans]
    assert spans == [[(0, 10)], [(0, 10), (0, 6)], [(0, 16)]]
