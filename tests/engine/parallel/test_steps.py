"""Steps on their way through a node's ranks."""

import itertools
import random
import threading
from array import array

import pytest
import torch

from baton.cluster.settings import Settings
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan, Sampled, Span
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.parallel.other_rank import headless_runner
from baton.engine.parallel.parts import cut_plan
from baton.engine.parallel.step_orders import StepReader, StepWriter
from baton.engine.share import load_share
from baton.proto.node_pb2 import Job
from tests.engine.parallel.threads import thread_node
from tests.engine.test_media import assert_serves
from tests.models.drive import SMALL, assert_matches, generate, load, poisoned_pool, random_prompts
from tests.models.tiny import tiny_model
from tests.models.tiny_media import tiny_media_model

PAGE = 4


def test_four_stages_hold_four_parts_of_a_prompt_at_once(tmp_path):
    reference = tiny_model("llama", tmp_path, num_hidden_layers=4)
    together, met = threading.Barrier(4), []

    def meet_in_part(part):
        parts = itertools.count()
        return lambda: next(parts) == part and met.append(together.wait(30))

    with thread_node(tmp_path, pp_size=4) as (model, groups, _):
        groups[0].after_taking_over = meet_in_part(0)
        for rank in (1, 2, 3):
            groups[rank].before_handing_on = meet_in_part(rank)
        assert_matches(reference, generate(model, random_prompts(200), 3))
        assert len(met) == 4
        assert_matches(reference, generate(model, random_prompts(300, 7, 90, seed=1), 6, chunk=70))


def test_images_and_their_rotary_axes_reach_every_rank(tmp_path):
    reference = tiny_media_model("qwen3_vl", tmp_path)
    with thread_node(tmp_path, tp_size=2, pp_size=2) as (model, _, _):
        assert_serves(model, reference)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_rank_with_no_head_writes_the_pages_that_rank_0_does_from_its_orders(tmp_path, device):
    """On a GPU the first step is too long for a graph, the second replays a mixed one, and the third a decode one."""
    tiny_model("llama", tmp_path)
    flags = SMALL | {"device": device, "chunked_prefill_size": 1200}
    first = load(tmp_path, **flags)
    share = load_share(Settings(model=str(tmp_path), **flags), poisoned_pool, lambda _: None)
    other, (tokens,) = headless_runner(share, share.model, SMALL["max_running_requests"]), random_prompts(1136)
    sequence, pages = Sequence(Job(tokens=tokens, prompt_length=1136), now=0), array("i", range(1, 72))
    for start, end in itertools.pairwise((0, 1100, 1135, 1136)):
        span = Span(sequence, start, end, pages, samples=end == 1136)
        plan = Plan([span], sequence.tokens[start:end], [span] * span.samples)
        for runner, own in ((other, StepReader(16, 8).read(StepWriter(16).write(plan))), (first.runner, plan)):
            runner.forward(own)
            runner.sample(own)()
    assert torch.equal(share.pool[:, 1:72], first.pool[:, 1:72])


def plans_with_shared_prefixes(rng):
    scheduler = Scheduler(PagePool(200, PAGE), rng.randint(8, 120), max_running=8)
    stem = rng.choices(range(9), k=40)
    for attempt in range(1, 7):
        tokens = stem[: rng.randint(0, 40)] + rng.choices(range(9), k=rng.randint(1, 30))
        job = Job(attempt=attempt, tokens=tokens, prompt_length=len(tokens), max_length=len(tokens) + 3)
        scheduler.submit(Sequence(job, now=0))
    while scheduler.sequences:
        yield (plan := scheduler.plan(now=0))
        scheduler.commit(plan, [Sampled(1)] * len(plan.sampling))


def rows_of(plan):
    """Each row's slot and token, and the slots that it attends to."""
    tokens = iter(plan.token_ids)
    for span in plan.spans:
        slots = [(span.pages[position // PAGE], position % PAGE) for position in range(span.end)]
        yield from ((slots[at], next(tokens), frozenset(slots[:at])) for at in range(span.start, span.end))
    assert next(tokens, None) is None


@pytest.mark.parametrize("stages", [2, 5])
def test_the_parts_of_a_step_compute_each_row_once_and_never_before_what_it_reads(stages):
    writer, reader, cut = StepWriter(PAGE), StepReader(PAGE, 8), 0
    for plan in (plan for seed in range(60) for plan in plans_with_shared_prefixes(random.Random(seed))):
        parts = [reader.read(writer.write(part)) for part in cut_plan(plan, stages, 3, PAGE)]
        left = set(rows_of(plan))
        for part in parts:
            rows = list(rows_of(part))
            assert left.issuperset(rows)
            left.difference_update(rows)
            assert not any(slot in read for slot, _, _ in left for _, _, read in rows)
        assert not left and len(parts) <= stages and not any(part.sampling for part in parts[:-1])
        assert [span.end for span in parts[-1].sampling] == [span.end for span in plan.sampling]
        cut += len(parts) == stages
    assert cut > 60
