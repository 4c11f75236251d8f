"""A real worker and its tiers, with a model that shows any stale page and copies that run when the test likes."""

import itertools
import random
from collections import Counter, defaultdict
from unittest.mock import Mock

import pytest

from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.engine.tiers.pace import RETRY_INTERVAL_S
from baton.engine.tiers.store_tier import FIRST_LAG_S, STUCK_AFTER_S
from baton.engine.tiers.tiers import Tiers
from baton.node.worker import Worker
from baton.proto.cluster_pb2 import Costs
from baton.proto.node_pb2 import EngineCommand, Job
from tests.engine.tiers.fakes import FakeMover
from tests.simulation.model import VOCAB_SIZE, FakeRunner, right_answer

PAGE_SIZE, LANES = 4, ("down", "up", "write", "read")


class Node:
    """By default its pool holds one `prompt`, and computing that takes a tenth of a second."""

    def __init__(self, host_pages=0, store=None, pages=8, buffer_pages=32, always=False, chunk_tokens=16):
        self.runner, self.now = FakeRunner(pages, PAGE_SIZE, layers=2), 0.0
        self.mover = FakeMover(self.runner, store)
        self.scheduler = Scheduler(PagePool(pages, PAGE_SIZE), chunk_tokens, 4)
        meter, has_store = StepMeter(known=Costs(row_s=0.1 / 29)), store is not None
        self.tiers = Tiers(
            self.scheduler,
            None if always else meter,
            self.mover,
            host_pages,
            self.mover if has_store else None,
            buffer_pages * has_store,
        )
        leases = Leases(memoryview(bytearray(LEASE_TABLE_BYTES)).cast("Q"))
        engine = Engine(self.scheduler, self.runner)
        self.link = Mock(peer_id="peer")
        self.worker = Worker(engine, 128, leases, Landings(), lambda peer: self.link, meter=meter, tiers=self.tiers)
        self.outputs, self.flushed, self.drained, self.places = defaultdict(list), [], False, {}
        self._attempts = itertools.count(1)
        self.command(wants_cache=True)

    def command(self, **frame):
        self.worker.handle(EngineCommand(frame={"router_id": "router", **frame}), self.now)

    def submit(self, tokens, new_tokens=1, **fields):
        lengths = {"prompt_length": len(tokens), "max_length": len(tokens) + new_tokens}
        job = Job(attempt=next(self._attempts), router_id="router", tokens=tokens, **lengths, **fields)
        self.command(jobs=[job])
        return job

    def step(self):
        self.worker.step(self.now)
        in_rooms = [page for room in self.worker.receiver.rooms.values() for page in room.held_pages]
        self.scheduler.pool.check([*self.scheduler.held_pages(), *in_rooms])
        self.tiers.check()
        report = self.worker.take_report()
        frame, self.drained = report.frames["router"], report.drained
        self.flushed += [answer.error or answer.id for answer in frame.flushed]
        for output in frame.outputs:
            self.outputs[output.attempt].append(output)
        for events in frame.cache:
            if events.reset:
                self.places.clear()
            for place in ("on_device", "on_host", "gone"):
                self.places |= dict.fromkeys(getattr(events, place), place)

    def settle(self, lanes=LANES):
        """Until nothing would wake the step loop."""
        self.step()
        while self.worker.engine.busy or sum(self.mover.run(lane) for lane in lanes):
            self.step()

    def ask(self, tokens, lanes=LANES):
        """Returns `cached_tokens`, as soon as the reply is there."""
        job = self.submit(tokens)
        self.step()
        while not self.outputs[job.attempt]:
            assert self.worker.engine.busy or sum(self.mover.run(lane) for lane in lanes), "it waits for ever"
            self.step()
        assert self.answer(job) == right_answer(job)
        return self.outputs[job.attempt][0].cached_tokens

    def answer(self, job):
        return [output.token for output in self.outputs[job.attempt]]

    def load(self, tier):
        return self.worker.load().tiers[tier]


def prompt(seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=29)


def stored(*seeds):
    node = Node(store={})
    for seed in seeds:
        node.ask(prompt(seed))
    node.settle()
    return node.mover.store


@pytest.mark.parametrize(("tier", "host_pages", "store"), [("host", 14, None), ("store", 0, {})])
def test_a_page_is_below_even_if_the_next_request_evicts_it_at_once_and_the_disk_lags(tier, host_pages, store):
    node, lanes = Node(host_pages, store), ("down", "up", "read")
    assert [node.ask(prompt(seed), lanes) for seed in (1, 2, 1, 2)] == [0, 0, 28, 28]
    assert node.load(tier).hit_tokens == 56


def test_a_host_tier_that_is_smaller_than_the_pool_holds_what_the_pool_evicts():
    node = Node(host_pages=21, pages=64)
    for seed in range(10):
        node.ask(prompt(seed))
        node.settle()
    assert Counter(node.places.values())["on_host"] >= 7
    assert node.ask(prompt(0)) == 28 == node.load("host").hit_tokens + node.load("device").hit_tokens


def test_a_full_host_tier_drops_the_ends_of_its_oldest_prefix():
    node = Node(host_pages=12)
    assert [node.ask(prompt(seed)) for seed in (1, 2, 1)] == [0, 0, 20]


def test_pages_that_are_being_copied_make_no_request_give_way():
    node = Node(host_pages=32, pages=10)
    node.ask(prompt(2))
    stream = node.submit(prompt(1)[:4], 20)
    node.settle(lanes=())
    assert 0 < len(node.answer(stream)) < 20 and node.worker.load().kv_pages.cached == 7
    node.settle()
    assert node.answer(stream) == right_answer(stream) and not node.worker.load().retractions


@pytest.mark.parametrize("tier", ["host", "store"])
@pytest.mark.parametrize("always", [False, True])
def test_a_tier_that_proves_slower_than_computing_is_left_alone_for_a_while(tier, always):
    node = Node(14, always=always) if tier == "host" else Node(store={}, always=always)
    node.mover.page_s = 0.1
    assert [node.ask(prompt(seed)) for seed in (1, 2, 1, 2)] == [0, 0, 28, 28 * always]
    assert node.load(tier).misses["slower"] == (not always) and node.load(tier).token_s == pytest.approx(0.025)
    node.mover.page_s, node.now = 0.001, RETRY_INTERVAL_S
    assert [node.ask(prompt(seed)) for seed in (1, 2)] == [28, 28]


@pytest.mark.parametrize(("always", "cause", "most_s"), [(False, "slower", 0.1 + FIRST_LAG_S), (True, "stuck", 10)])
def test_a_read_that_stalls_is_given_up_and_its_first_pages_are_kept(always, cause, most_s):
    node = Node(store=stored(1), always=always)
    job = node.submit(prompt(1))
    node.step()
    for _ in range(3):
        node.mover.run("read")
    node.settle(lanes=())
    assert not node.answer(job) and node.tiers.deadline <= most_s
    node.now = node.tiers.deadline
    node.settle(lanes=())
    assert node.answer(job) == right_answer(job) and node.outputs[job.attempt][0].cached_tokens == 8
    assert node.load("store").misses == {cause: 1}


def test_reads_that_share_a_store_are_judged_together_since_computing_would_take_turns_too():
    node = Node(store=stored(*range(9)), pages=64)
    node.ask(prompt(8))
    jobs = [node.submit(prompt(seed)) for seed in range(4)]
    node.step()
    while node.mover.run("read"):
        node.now += 0.009  # the four take 0.3 s, and computing them 0.4
        node.mover.page_s = node.now / 7
        node.step()
    node.settle()
    assert [node.outputs[job.attempt][0].cached_tokens for job in jobs] == [28] * 4
    assert node.ask(prompt(4)) == 28 and not node.load("store").misses


def test_a_read_that_hangs_is_given_up_however_well_others_go():
    node = Node(store=stored(*range(9)), pages=16)
    job = node.submit(prompt(0))
    node.step()
    node.mover.lanes["read"].clear()
    for seed in list(range(1, 9)) * 16:  # more than the pool holds, so all come from the store
        node.ask(prompt(seed))
    assert node.tiers.deadline == STUCK_AFTER_S
    node.now = STUCK_AFTER_S
    node.settle()
    assert node.answer(job) == right_answer(job)


def test_no_stream_is_retracted_for_pages_that_an_abandoned_fetch_is_about_to_return():
    node = Node(host_pages=32, pages=12)
    for seed in (1, 2, 3):
        node.ask(prompt(seed))
    node.settle()
    stream, job = node.submit(prompt(4)[:4], 20), node.submit(prompt(1))
    node.settle(lanes=())
    node.settle()
    assert [node.answer(each) for each in (stream, job)] == [right_answer(stream), right_answer(job)]
    assert not node.worker.load().retractions


def test_a_disk_that_takes_no_writes_holds_no_request_and_no_stop_for_long():
    node, lanes = Node(store={}, buffer_pages=7), ("down", "read")
    for seed in range(5):
        node.ask(prompt(seed), lanes)
    node.worker.handle(EngineCommand(drain=True), 0)
    node.settle(lanes)
    assert not node.drained
    node.now = STUCK_AFTER_S
    node.settle(lanes)
    assert node.drained
    node.settle()
    assert (node.load("store").written_tokens, node.load("store").misses["busy"]) == (56, 21)


def test_a_page_that_has_left_the_store_is_written_again_at_its_next_use():
    node = Node(store=stored(1))
    node.ask(prompt(1))
    node.settle()
    assert not node.mover.slots  # what came from the store is not copied back
    node.mover.store.clear()
    node.ask(prompt(1))
    node.settle()
    assert len(node.mover.store) == 7


def test_a_page_that_is_only_planned_is_not_copied_before_its_step_has_run():
    node = Node(store={}, buffer_pages=7, chunk_tokens=64)
    for seed in range(3):
        node.ask(prompt(seed), lanes=("down", "read"))
    node.submit(prompt(1))  # whose pages the store is still owed
    forward = node.runner.forward

    def forward_as_the_buffer_empties(plan):
        forward(plan)
        while node.mover.run("write"):
            pass

    node.runner.forward = forward_as_the_buffer_empties
    while not node.runner.steps:
        node.mover.run("read")
        node.step()
    node.mover.run("down")
    node.settle()
    assert Node(store=node.mover.store).ask(prompt(1)) == 28


def test_a_flush_is_answered_only_once_the_store_is_empty():
    node = Node(14, store=stored(1))
    node.ask(prompt(2))
    node.settle(lanes=("down",))
    job = node.submit(prompt(1))
    node.step()
    node.command(flushes=[7])
    node.settle(lanes=("down", "up", "read"))
    assert not node.flushed and node.outputs[job.attempt][0].cached_tokens == 0
    node.settle()
    assert node.flushed == [7] and node.ask(prompt(2)) == 0


def test_a_store_that_cannot_be_cleared_is_not_read_and_the_flush_says_why():
    node = Node(store=stored(1))
    clear = node.mover.clear
    failed = clear()
    failed.set_exception(OSError("read-only"))
    node.mover.lanes["write"].clear()
    node.mover.clear = lambda: failed
    node.command(flushes=[7])
    assert node.ask(prompt(1)) == 0 and "read-only" in node.flushed.pop()
    node.mover.clear = clear
    node.command(flushes=[8])
    node.settle()
    assert node.flushed == [8]


def random_life(seed):
    rng, store = random.Random(seed), {}
    nodes = [
        Node(
            host_pages=rng.choice([0, 1, 6, 40]),
            store=rng.choice([None, store, store]),
            pages=rng.choice([10, 14, 30]),
            buffer_pages=rng.choice([1, 5, 40]),
            always=rng.random() < 0.5,
            chunk_tokens=rng.choice([5, 64]),
        )
        for _ in range(2)
    ]
    jobs, cancelled, flushes = [], set(), Counter()
    for _ in range(400):
        node, action = rng.choice(nodes), rng.random()
        node.mover.fault = lambda: rng.choice(["corrupt"] + [""] * 30)
        if action < 0.07:
            tokens = prompt(rng.randrange(4))[: rng.choice([9, 20, 29])]
            fields = {"cache_namespace": rng.choice(["", "", "", "salt"]), "priority": rng.choice([0, 0, 2])}
            jobs.append((node, node.submit(tokens, rng.choice([1, 9]), session=rng.choice(["", "", "s"]), **fields)))
        elif action < 0.09 and jobs:
            owner, job = rng.choice(jobs[-4:])
            owner.command(cancels=[job.attempt])
            cancelled.add(id(job))
        elif action < 0.095:
            node.command(flushes=[1])
            flushes[node] += 1
        elif action < 0.11:
            node.now += rng.choice([0.3, 11])
        elif action < 0.2:
            node.runner.run_layer()
        elif action < 0.6:
            node.mover.run(rng.choice(LANES))
        else:
            node.step()
    tally = Counter()
    for node in nodes:
        node.settle()
        load = node.worker.load()
        assert not node.scheduler.sequences and not load.kv_pages.in_use and not node.scheduler.pool.returning
        assert len(node.flushed) == flushes[node] and not node.tiers.owes_writes
        pool, places = node.scheduler.pool, Counter(node.places.values())
        assert places["on_device"] == len(pool.cache.keys)
        assert places["on_host"] == len(set(pool.log.host_keys) - pool.cache.keys)
        for name, tier in load.tiers.items():
            tally.update({name: tier.hit_tokens, **tier.misses})
    for node, job in jobs:
        answer = node.answer(job)
        assert answer == right_answer(job)[: len(answer) if id(job) in cancelled else None]
    return tally


def test_no_order_of_copies_faults_and_flushes_changes_an_answer_or_leaks_a_page():
    tally = sum(map(random_life, range(40)), Counter())
    assert {"host", "store", "corrupt", "slower", "stuck", "busy", "flushed"} <= tally.keys()


@pytest.mark.parametrize(("page_s", "first_page"), [(0.001, 7), (0.01, 0)])
def test_before_a_hand_off_only_a_quick_store_is_read(page_s, first_page):
    node = Node(store=stored(1, 2))
    node.mover.page_s = page_s
    assert node.ask(prompt(1)) == 28
    node.settle()
    node.submit(prompt(2), 2, prefill={"id": "peer"})
    node.settle()
    assert node.link.send.call_args.args[0].join.first_page == first_page


@pytest.mark.parametrize("lanes", [(), ("down",), LANES])
def test_new_weights_empty_the_host_and_leave_the_store_no_half_copied_page(lanes):
    node = Node(14, store=stored(1))
    node.ask(prompt(2))
    node.settle(lanes)
    node.worker.empty_caches(node.now, is_updated=True)
    assert node.load("host").held_tokens == 0
    node.ask(prompt(3))
    node.settle()
    other = Node(store=node.mover.store)
    assert [other.ask(prompt(seed)) for seed in (1, 2)] == [28, 28 if lanes == LANES else 0]
