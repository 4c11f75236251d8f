"""Two real workers joined in memory, one of which holds a prefix that the other needs."""

import pytest

from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases
from baton.bootstrap.room import Delivery, LinkDown
from baton.cluster.page_keys import short_key
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.node.worker import Worker
from baton.proto.cluster_pb2 import Costs
from baton.proto.node_pb2 import EngineCommand, Failure, Job
from tests.simulation.model import FakeRunner, right_answer

PAGE = 4
PROMPT = list(range(10)) * 2


class End:
    """Holds its frames until the test lets them through."""

    peer_id, block_pages, early_layer_pages = "peer", 2, 0

    def __init__(self):
        self.frames = []

    def send(self, frame):
        self.frames.append(frame)


class Node:
    def __init__(self, **options):
        self.scheduler, self.runner = Scheduler(PagePool(64, PAGE), 64, 8), FakeRunner(64, PAGE)
        self.end, self.landings, self.now = End(), Landings(), 0.0
        leases, meter = Leases(memoryview(bytearray(LEASE_TABLE_BYTES)).cast("Q")), StepMeter(Costs(row_s=0.01))
        engine = Engine(self.scheduler, self.runner)
        self.worker = Worker(engine, 128, leases, self.landings, lambda _: self.end, meter=meter, **options)

    def command(self, **frame):
        self.worker.handle(EngineCommand(frame={"router_id": "router", **frame}), self.now)

    def run(self):
        self.worker.step(self.now)
        while self.worker.engine.busy:
            self.worker.step(self.now)

    def take_from(self, peer, count=None):
        frames, peer.end.frames = peer.end.frames[:count], peer.end.frames[count or len(peer.end.frames) :]
        for frame in frames:
            if sources := frame.pages.source_pages:
                with self.landings.writing(frame.attempt, frame.pages.first_page, len(sources)) as targets:
                    for source, target in zip(sources, targets or (), strict=False):
                        self.runner.memory[0][target] = list(peer.runner.memory[0][source])
            self.worker.handle(Delivery(self.end, frame), self.now)

    def told(self):
        return self.worker.take_report().frames["router"]


def job(attempt, tokens, held_tokens=0, **fields):
    holder = {"holder": {"id": "peer"}, "held_tokens": held_tokens} if held_tokens else {}
    lengths = {"prompt_length": len(tokens), "max_length": len(tokens) + 9}
    return Job(attempt=attempt, router_id="router", tokens=tokens, **lengths, **holder, **fields)


def exchange(node, holder, seconds=0.0):
    node.run()
    holder.take_from(node)
    holder.run()
    node.now += seconds
    node.take_from(holder)
    node.run()
    holder.take_from(node)
    holder.run()


@pytest.fixture
def holder():
    holder = Node()
    holder.command(jobs=[job(1, PROMPT)])
    holder.run()
    return holder


@pytest.fixture
def turn():
    """The holder's prompt and reply, of which 28 tokens are in whole pages, and 3 new tokens."""
    return job(2, [*PROMPT, *right_answer(job(1, PROMPT)), 1, 2, 3], held_tokens=28)


def test_a_prefix_with_generated_tokens_is_fetched_once_for_all_who_need_it(holder, turn):
    node = Node()
    node.command(jobs=[turn, job(3, turn.tokens, 28)])
    exchange(node, holder)
    outputs = node.told().outputs
    assert [output.token for output in outputs if output.attempt == 3] == right_answer(turn)
    assert {output.cached_tokens for output in outputs} == {28}
    load = node.worker.load()
    assert (load.kv_tokens_received, load.prompt_tokens_computed, load.tiers["peer"].hit_tokens) == (28, 8, 28)
    assert load.kv_pages.in_use == holder.worker.load().kv_pages.in_use == 0


def test_another_salt_gets_nothing(holder, turn):
    node, turn.cache_namespace = Node(), "tenant"
    node.command(jobs=[turn])
    exchange(node, holder)
    assert [output.token for output in node.told().outputs] == right_answer(turn)
    assert node.worker.load().kv_tokens_received == 0 and node.worker.load().tiers["peer"].misses == {"gone": 1}


def test_pages_that_are_only_planned_leave_after_their_step():
    node, holder = Node(), Node()
    holder.command(jobs=[job(1, PROMPT)])
    holder.worker.step(0)
    node.command(jobs=[job(2, PROMPT, 20)])
    node.run()
    holder.take_from(node)
    assert not holder.end.frames
    exchange(node, holder)
    assert [output.token for output in node.told().outputs] == right_answer(job(2, PROMPT))
    assert node.worker.load().kv_tokens_received == 16


@pytest.mark.parametrize("cause", ["failed", "slower"])
def test_a_fetch_that_stops_halfway_keeps_what_came_and_computes_the_rest(holder, turn, cause):
    node = Node()
    node.command(jobs=[turn])
    node.run()
    holder.take_from(node)
    node.take_from(holder, count=1)
    if cause == "failed":
        node.worker.handle(LinkDown(node.end, Failure.CAUSE_HANDOFF, "broken"), 0)
    else:
        node.now = 1.5
    node.run()
    told = node.told()
    assert [output.token for output in told.outputs] == right_answer(turn) and not told.failures
    assert told.outputs[0].cached_tokens == 2 * PAGE and node.worker.load().tiers["peer"].misses == {cause: 1}


def test_a_cancel_in_mid_fetch_frees_both_pools(holder, turn):
    node = Node()
    node.command(jobs=[turn])
    node.run()
    holder.take_from(node)
    node.command(cancels=[turn.attempt])
    exchange(node, holder)
    assert node.worker.load().kv_pages.free == 64 and holder.worker.load().kv_pages.in_use == 0


@pytest.mark.parametrize(("always", "seconds", "fetches"), [(False, 0.1, 3), (False, 0.9, 2), (True, 0.9, 3)])
def test_a_peer_that_proved_slower_than_computing_is_passed_over(holder, turn, always, seconds, fetches):
    node = Node(always_fetch=always)
    for _ in range(3):  # the first is not timed
        node.command(jobs=[turn], flushes=[1])
        exchange(node, holder, seconds)
    assert node.worker.load().kv_tokens_received == 28 * fetches


def test_a_router_hears_of_every_page_no_later_than_of_the_last_token(holder, turn):
    holder.command(wants_cache=True)
    holder.run()
    (everything,) = holder.told().cache
    assert everything.reset and len(everything.on_device) == 7
    holder.command(jobs=[job(2, turn.tokens)])
    known, told = set(everything.on_device), None
    while not (told and told.outputs and told.outputs[-1].finish):
        holder.worker.step(0)
        told = holder.told()
        known.update(*(events.on_device for events in told.cache))
    assert known == set(map(short_key, holder.scheduler.pool.cache.keys)) and len(known) == 10


def test_a_request_that_waits_for_anothers_fetch_holds_up_nobody_and_can_be_cancelled(holder, turn):
    node, other = Node(), job(5, [7] * 9)
    node.command(jobs=[turn, job(3, turn.tokens, 28), job(4, turn.tokens, 28), other])
    node.run()
    assert [output.token for output in node.told().outputs] == right_answer(other)
    assert node.worker.load().waiting == 2
    node.command(cancels=[turn.attempt, 3])
    exchange(node, holder)
    assert [output.token for output in node.told().outputs] == right_answer(turn)
    load = node.worker.load()
    assert (load.kv_tokens_received, load.waiting, load.queued_tokens, load.kv_pages.in_use) == (28, 0, 0, 0)


def test_a_retracted_request_does_not_ask_the_holder_that_was_named_for_its_prefill_node(turn):
    """That holder is often the decode node itself."""
    node, handed_off = Node(), job(2, turn.tokens, 28, prefill={"id": "prefill"})
    node.scheduler.submit(Sequence(handed_off, 0))  # no longer remote, as after `adopt`
    node.run()
    assert not node.end.frames and [output.token for output in node.told().outputs] == right_answer(turn)


def test_a_prompt_is_no_stream_before_its_first_token():
    node = Node()
    node.command(jobs=[job(1, PROMPT)])
    streams = []
    for _ in range(2):
        node.worker.step(0)
        streams.append(node.worker.load().streams)
    assert streams == [0, 1]
