import random

import pytest

from baton.engine.core.adapter_slots import AdapterSlots
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Sampled
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.proto.node_pb2 import Job


class Node:
    """Its runner checks that each row's slot holds the row's adapter, and samples the token's position."""

    def __init__(self, slot_count, pages=64):
        self.slots = AdapterSlots(slot_count)
        self.scheduler = Scheduler(PagePool(pages, 4), 16, 8, slots=self.slots)
        self.engine = Engine(self.scheduler, self)
        self.device, self.sequences = {}, []

    def submit(self, adapter, new_tokens=4):
        attempt = len(self.sequences) + 1
        job = Job(attempt=attempt, tokens=range(5), prompt_length=5, max_length=5 + new_tokens, adapter=adapter)
        self.sequences.append(sequence := Sequence(job, now=attempt))
        self.scheduler.submit(sequence)
        return sequence

    def step(self):
        self.engine.collect(plan := self.engine.launch(0))
        return plan

    def forward(self, plan):
        digests = dict.fromkeys(span.sequence.adapter for span in plan.spans if span.sequence.adapter)
        assert plan.adapted == bool(digests)
        assert len(plan.token_ids) == sum(span.end - span.start for span in plan.spans)
        slots, missing = self.slots.place(digests)
        self.device |= {slots[digest]: digest for digest in missing}
        assert all(self.device[slot] == digest and slot < self.slots.count for digest, slot in slots.items())

    def sample(self, plan):
        return lambda: [Sampled(span.end) for span in plan.sampling]


def test_the_least_recently_used_adapter_gives_way_unless_it_is_pinned():
    slots = AdapterSlots(3)
    slots.pin(["a"])
    assert [digest for used in "abcbdbac" for digest in slots.place([used])[1]] == list("abcdc")
    assert slots.paged_in == 5


def test_a_busy_adapter_cannot_starve_another_and_neither_holds_up_the_base_or_a_pinned_one():
    node = Node(2)
    node.slots.pin(["pinned"])
    node.submit("busy", 10)
    rare, base, pinned = map(node.submit, ["rare", "", "pinned"])
    for step in range(20):
        node.submit("busy", 10)
        node.step()
        if step == 6:
            assert (base.finished, pinned.finished, rare.computed) == (True, True, 0)
            assert node.scheduler.load().waiting == 8
    assert rare.finished


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_whole_through_aborts_pins_pauses_and_retractions(seed):
    rng = random.Random(seed)
    node, aborted = Node(3, pages=rng.choice([8, 64])), set()
    for _ in range(300):
        if (draw := rng.random()) < 0.3:
            node.submit(rng.choice(["", *"abcdef"]), rng.randint(1, 12))
        elif draw < 0.35 and node.scheduler.sequences:
            aborted.add(attempt := rng.choice(list(node.scheduler.sequences)))
            node.scheduler.end(attempt)
        elif draw < 0.4:
            node.slots.pin(rng.sample("abcdef", rng.randint(0, 2)))
        elif draw < 0.45:
            node.scheduler.paused = rng.random() < 0.4
        assert not (node.step().spans and node.scheduler.paused)
    node.scheduler.paused = False
    node.step()
    while node.engine.busy:
        node.step()
    assert all(list(s.tokens) == list(range(s.max_length)) for s in node.sequences if s.attempt not in aborted)
    assert not node.scheduler.load().kv_pages.in_use
