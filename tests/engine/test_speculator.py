"""When drafts are asked for and what becomes of them, in the real scheduler with a fake model."""

import random
from array import array

import pytest

from baton.engine.core.drafter import Order
from baton.engine.core.outbox import Outbox
from baton.engine.core.sequence import Sequence
from baton.engine.core.speculator import Speculator
from baton.engine.speculation.ngram import LONGEST_MATCH, SHORTEST_MATCH, NgramDrafter, longest_match
from baton.proto.node_pb2 import Job, Sampling
from tests.engine.test_jumps_and_sessions import Runs, masked  # noqa: F401
from tests.engine.test_scheduler import Bench
from tests.simulation import model


class DraftedRuns(Runs):
    def allows(self, tokens, drafts):
        wrong = (index for index, draft in enumerate(drafts) if 9 > (len(tokens) + index) % 13 != draft)
        return next(wrong, len(drafts))


def gpu_step_s(work):
    """Rows are nearly free until the products stop waiting for their weights."""
    return 6e-3 * work.decode + 5e-6 * work.rows + 3e-5 * work.dense_rows


def speculating(accuracy, rng=None, most_tokens=4, step_s=gpu_step_s, clock=float, **sizes):
    bench = Bench(**sizes)
    oracle = model.Oracle(bench.runner, rng or random.Random(0), accuracy)
    bench.scheduler.speculator = Speculator(oracle, most_tokens, bench.scheduler.max_running, step_s, clock)
    return bench


@pytest.mark.parametrize("seed", range(150))
def test_drafts_change_no_token_and_each_position_is_reported_once(seed, request):
    rng, outbox, aborted = random.Random(seed), Outbox(), set()
    if guided := seed % 3 == 0:
        request.getfixturevalue("masked")
    sizes = {"pages": rng.randint(14, 30), "chunk_tokens": rng.randint(1, 20), "max_running": rng.randint(2, 12)}
    bench = speculating(rng.choice([0.3, 0.8, 1]), rng, rng.randint(1, 9), **sizes)
    for now in range(10_000):
        if now < 30 and rng.random() < 0.3:
            fields = {"priority": rng.randint(0, 1), "stop_token_ids": rng.choice([[], [], [10]])}
            fields["sampling"] = Sampling(logprobs=rng.random() < 0.5)  # which rules out a jump
            sequence = bench.submit(rng.choices(range(2), k=rng.randint(1, 24)), rng.randint(1, 30), now, **fields)
            sequence.guide = DraftedRuns() if guided else None
        if bench.scheduler.sequences and rng.random() < 0.03:
            aborted.add(attempt := rng.choice(list(bench.scheduler.sequences)))
            bench.scheduler.end(attempt)
        plan = bench.engine.launch(0)
        assert len(plan.sampling) <= sizes["max_running"]
        for sequence, sampled in bench.engine.collect(plan).tokens:
            outbox.emit(sequence, sampled)
        bench.scheduler.pool.check(bench.scheduler.held_pages())
        if now >= 30 and not bench.engine.busy:
            break
    load, outputs = bench.scheduler.load(), outbox.take().frames[""].outputs
    assert load.kv_pages.in_use == 0 and load.tokens_generated == len(outputs)
    for sequence in bench.submitted:
        own = [output for output in outputs if output.attempt == sequence.attempt]
        expected = list(enumerate(model.right_answer(sequence.job), sequence.prompt_length))
        assert [(output.position, output.token) for output in own] == expected[: len(own)]
        if sequence.attempt not in aborted:
            assert [bool(output.finish) for output in own] == [False] * (len(expected) - 1) + [True]
            assert own[-1].draft_tokens_accepted == sequence.draft_tokens_accepted
    assert load.draft_tokens_accepted == sum(sequence.draft_tokens_accepted for sequence in bench.submitted)


def drafts_a_stream(bench, streams, new_tokens=41):
    for stream in range(streams):
        bench.submit([stream], new_tokens)
    steps = sum(bool(plan.spans) for plan in bench.finish())
    return bench.scheduler.load().draft_tokens / streams, steps


def test_right_drafts_save_their_steps():
    assert drafts_a_stream(speculating(1), streams=1) == (31, 2 + 8)


def test_a_batch_gets_fewer_drafts_as_it_grows_and_then_none():
    sizes = {"pages": 8192, "chunk_tokens": 512, "max_running": 2048}

    def dense_step_s(work):
        return 1e-3 * work.decode + 5e-6 * work.rows + 1e-4 * work.dense_rows

    benches = {streams: speculating(0.7, step_s=dense_step_s, **sizes) for streams in (4, 100, 300)}
    few, some, many = (drafts_a_stream(bench, streams, 24)[0] for streams, bench in benches.items())
    assert few > some > many == 0


def test_wrong_drafts_and_a_slow_drafter_are_given_up_and_tried_again():
    ticks = iter(range(10**6))
    for bench in speculating(0, pages=256), speculating(1, clock=lambda: next(ticks), pages=256):
        bench.submit([1], 800)
        drafted = [bool(plan.drafts) for plan in bench.finish()]
        assert sum(drafted) < len(drafted) / 5 and any(drafted[:3]) and any(drafted[400:])


@pytest.mark.parametrize("seed", range(40))
def test_the_lookup_finds_the_latest_of_the_longest_matches(seed):
    rng = random.Random(seed)
    # The bytes of these tokens also match across their boundaries.
    tokens = rng.choices([0, 1, 256, 257, 65536][: rng.randint(1, 5)], k=rng.randint(1, 120))
    matches = [
        (length, end)
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert longest_match(array("i", tokens)) == max(matches, default=(0, len(tokens)))


def test_a_lookup_drafts_what_followed_and_lets_a_loop_go_on():
    histories = [1, 2, 3, 4, 5, 6, 9, 1, 2], [9, 7, 8, 7, 8], [1, 2, 3]
    orders = [Order(Sequence(Job(tokens=tokens, prompt_length=1), now=0), 3) for tokens in histories]
    assert NgramDrafter().draft(orders) == [[3, 4, 5], [7, 8, 7], []]
