"""One worker, with the test as its router and its peer."""

from array import array

import pytest

from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases
from baton.bootstrap.room import OPEN_TIMEOUT_S, Delivery, tokens_digest
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.engine import Engine
from baton.node.worker import Worker
from baton.proto.bootstrap_pb2 import RoomFrame
from baton.proto.node_pb2 import EngineCommand, Failure, Job
from tests.simulation.model import FakeRunner


class Harness:
    peer_id, block_pages, early_layer_pages = "peer", 4, 0

    def __init__(self, layers=0):
        self.sent = []
        self.scheduler = Scheduler(PagePool(32, 4), 8, 4)
        leases = Leases(memoryview(bytearray(LEASE_TABLE_BYTES)).cast("Q"))
        self.runner = FakeRunner(32, 4, layers or 1)
        self.worker = Worker(Engine(self.scheduler, self.runner), 128, leases, Landings(), lambda peer: self, layers)

    def send(self, frame):
        self.sent.append(frame)

    def deliver(self, attempt, **body):
        self.worker.handle(Delivery(self, RoomFrame(attempt=attempt, **body)), 0)

    def submit(self, job):
        self.worker.handle(EngineCommand(frame={"jobs": [job]}), 0)

    def step(self, count, now=0.0):
        for _ in range(count):
            self.worker.step(now)

    def told_router(self):
        return self.worker.take_report().frames["router"]

    def layers_sent(self):
        return [(frame.pages.first_layer, frame.pages.layer_count) for frame in self.sent if frame.HasField("pages")]

    def bodies(self, attempt):
        return [frame.WhichOneof("body") for frame in self.sent if frame.attempt == attempt]


def job(attempt, length, **fields):
    tokens = [attempt] * length
    return Job(
        attempt=attempt, router_id="router", tokens=tokens, prompt_length=length, max_length=length + 9, **fields
    )


@pytest.fixture
def node():
    return Harness()


def test_pages_leave_while_later_chunks_are_computed(node):
    node.deliver(1, join={"job": job(1, 20), "first_page": 1})
    node.step(2)
    assert node.bodies(1) == ["pages"]
    node.step(2)
    assert [(frame.pages.first_page, len(frame.pages.source_pages)) for frame in node.sent[:-1]] == [
        (1, 1),
        (2, 2),
        (4, 1),
    ]
    assert node.sent[-1].commit.first == node.told_router().outputs[0]


@pytest.mark.parametrize(
    ("by_layer", "early_layer_pages", "after_each_layer"),
    [
        (True, 0, [[(0, 1)], [(1, 1)], [(2, 1)]]),
        (True, 3, [[], [(0, 2)], [(2, 1)]]),
        (False, 0, [[], [], []]),
    ],
)
def test_layers_leave_as_they_are_computed_if_the_receiver_takes_them(by_layer, early_layer_pages, after_each_layer):
    node = Harness(layers=3)
    node.early_layer_pages = early_layer_pages
    node.deliver(1, join={"job": job(1, 7), "by_layer": by_layer})
    node.step(1)
    for expected in after_each_layer:
        assert not node.sent
        node.runner.run_layer()
        assert node.layers_sent() == expected
        node.sent.clear()
    node.step(1)
    assert node.bodies(1) == (["commit"] if by_layer else ["pages", "commit"])


def test_no_layer_leaves_once_its_room_has_closed():
    node = Harness(layers=3)
    node.deliver(1, join={"job": job(1, 7), "by_layer": True})
    node.step(1)
    node.runner.run_layer()
    node.deliver(1, close={})
    node.step(2)
    assert node.layers_sent() == [(0, 1)] and node.worker.load().kv_pages.in_use == 0


def test_a_commit_that_overtakes_a_layer_waits_for_it():
    node = Harness(layers=3)
    node.submit(job(1, 6, prefill={"id": "peer"}))
    node.step(1)
    assert node.sent[0].join.by_layer
    node.deliver(1, commit={"tokens_digest": tokens_digest(array("i", [1] * 6)), "first": {"position": 6}})
    for first_page, first_layer, layer_count in (0, 2, 1), (1, 0, 3), (0, 0, 1), (0, 0, 1), (0, 1, 1):
        assert not node.told_router().outputs
        layers = {"first_layer": first_layer, "layer_count": layer_count}
        node.deliver(1, pages={"first_page": first_page, "source_pages": [9], **layers})
    assert node.told_router().outputs


def test_a_half_sent_job_gives_its_room_up_to_a_higher_priority(node):
    node.deliver(1, join={"job": job(1, 100)})
    node.step(8)
    node.deliver(2, join={"job": job(2, 100, priority=1)})
    node.step(20)
    assert node.bodies(1)[-1] == "close" and node.bodies(2)[-1] == "commit"


def test_a_room_that_only_waits_its_turn_does_not_run_out(node):
    for attempt in (1, 2):
        node.deliver(attempt, join={"job": job(attempt, 100)})
    for now in range(0, int(2 * OPEN_TIMEOUT_S), 100):
        node.step(1, now)
    assert set(node.bodies(2)) == {"queued"}


@pytest.mark.parametrize(("digest_of", "position"), [([7] * 6, 6), ([1] * 6, 5)])
def test_a_commit_for_other_tokens_is_never_decoded(node, digest_of, position):
    node.submit(job(1, 6, prefill={"id": "peer"}))
    node.step(1)
    node.deliver(1, pages={"source_pages": [0, 1]})
    node.deliver(1, commit={"tokens_digest": tokens_digest(array("i", digest_of)), "first": {"position": position}})
    node.step(2)
    frame = node.told_router()
    assert not frame.outputs and frame.failures[0].cause == Failure.CAUSE_HANDOFF
    assert node.worker.load().kv_pages.in_use == 0


def test_a_node_ends_a_job_at_its_deadline_by_itself(node):
    node.submit(job(1, 100, timeout_s=2))
    node.step(1, now=1)
    node.step(2, now=3)
    assert node.told_router().failures[0].cause == Failure.CAUSE_EXPIRED and node.worker.load().kv_pages.in_use == 0


def test_a_job_that_can_never_fit_is_refused(node):
    node.submit(job(1, 125))
    assert node.told_router().failures[0].cause == Failure.CAUSE_REFUSED
