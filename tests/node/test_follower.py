"""One node that follows the wanted state, with the test as its routers, its peers and its threads."""

import itertools
import json

import pytest

from baton.bootstrap.room import OPEN_TIMEOUT_S, Delivery
from baton.node.follower import Follower, Origin
from baton.node.held_adapters import GRACE_S
from baton.node.held_weights import ORPHAN_GRACE_S
from baton.proto.bootstrap_pb2 import RoomFrame
from baton.proto.cluster_pb2 import ModelState
from baton.proto.node_pb2 import EngineCommand, Failure, NodeFrame, Peer
from tests.node.fakes import FakeModel, Outside, digest_of
from tests.node.test_worker import Harness, job

START, TUNED, LATER = {"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2, "b": 2}


class Node(Harness):
    def __init__(self, outside=None, name="node", tensors=START, **limits):
        super().__init__()
        self.outside = outside or Outside({"tuned": TUNED, "later": LATER, "part": {"a": 5}, "x": "dx", "y": "dy"})
        self.model = self.outside.models[name] = FakeModel(self.outside, tensors, **limits)
        self.work, self.heard, self.now, self.drained = [], NodeFrame(), 0.0, False
        self.follower = Follower(
            Peer(id=name), self.worker, self.model, Origin("v0", digest_of(tensors)), self.work.append
        )
        self._ids = itertools.count(1)

    def command(self, **command):
        self.follower.handle(EngineCommand(**command), self.now)

    def tell(self, router="router", **frame):
        self.command(frame={"router_id": router, **frame})

    def want(self, wanted, router="router", **needs):
        self.tell(router, needs={"wanted": wanted, **needs})

    def run(self, steps=4, after_s=0.0, threads=True):
        self.now += after_s
        for _ in range(steps):
            while threads and self.work:
                self.work.pop(0)()
            self.worker.step(self.now)
            self.follower.advance(self.now)
            report = self.follower.take_report()
            self.drained = report.drained
            for frame in report.frames.values():
                self.heard.MergeFrom(frame)
        return self.follower.holdings

    def ask(self, change_id, router="router", **call):
        call_id = next(self._ids)
        self.tell(router, calls=[{"id": call_id, "model_call": {"change_id": change_id, **call}}])
        return call_id

    def call(self, change_id, router="router", **call):
        call_id = self.ask(change_id, router, **call)
        self.run(2)
        return next(answer for answer in self.heard.answers if answer.id == call_id)

    def returned(self):
        assert all(failure.cause == Failure.CAUSE_RETURNED for failure in self.heard.failures)
        return [failure.attempt for failure in self.heard.failures]


def state(generation, weights_id="", tensors=TUNED, path="", **more):
    weights = {"id": weights_id, "version": weights_id, "digest": digest_of(tensors), "path": path}
    return ModelState(generation=generation, author="router", weights=weights if weights_id else {}, **more)


def adapter(name, path=None, **more):
    return {"name": name, "digest": f"d{path or name}", "path": path or name, **more}


def long_job(attempt, **fields):
    made = job(attempt, 6, **fields)
    made.max_length = 120
    return made


@pytest.fixture
def node():
    return Node()


def test_weights_change_only_once_every_router_has_heard_and_finished(node):
    node.tell("other")
    node.tell(jobs=[long_job(1)])
    assert node.call("u", stage_weights={"model_path": "tuned"}).digest == digest_of(TUNED)
    node.want(state(1, "u"))
    node.call("u", discard=True)
    assert node.run().generation == 0
    node.want(state(1, "u"), "other", earlier_weights=True)
    assert node.run().generation == 0 and not (node.returned() or node.follower.obstacle)
    assert not node.call("next", "other", claim=True).result.error

    node.want(state(1, "u"), "other")
    holdings = node.run()
    assert (holdings.generation, holdings.weights.id, node.follower.fingerprint) == (1, "u", "u")
    assert node.model.tensors == TUNED and node.returned() == [1] and node.model.staged["u"].closed
    assert node.worker.load().kv_pages.free == 32


def test_a_job_for_other_weights_or_an_absent_adapter_is_returned(node):
    node.tell(jobs=[job(1, 6, weights="u"), job(2, 6, adapter="dx"), job(3, 6)])
    node.run()
    assert node.returned() == [1, 2] and {output.attempt for output in node.heard.outputs} == {3}


@pytest.mark.parametrize("body", [{"join": {"job": job(1, 6, weights="u")}}, {"fetch": {"keys": [b"k"]}}])
def test_rooms_pair_equal_weights_only_and_the_link_serves_once_they_are(node, body):
    def ask():
        node.follower.handle(Delivery(node, RoomFrame(attempt=1, weights="u", **body)), 0)
        node.run()
        return node.sent.pop()

    assert ask().close.cause == Failure.CAUSE_RETURNED
    node.want(state(1, "u", path="tuned"))
    node.run()
    assert ask().HasField("commit")


def test_nodes_that_started_from_other_checkpoints_do_not_pair(node):
    other = Node(tensors=TUNED)
    other.tell(jobs=[job(1, 6, prefill={"id": "peer"})])
    other.run(1)
    node.follower.handle(Delivery(node, other.sent[0]), 0)
    assert node.sent[0].close.cause == Failure.CAUSE_RETURNED


def test_one_change_is_staged_at_a_time_and_a_discard_frees_it(node):
    node.call("u", stage_weights={"model_path": "tuned"})
    assert "busy" in node.call("w", "other", claim=True).result.error
    node.call("w", "other", discard=True)
    assert not node.model.staged["u"].closed
    node.call("u", discard=True)
    assert node.model.staged["u"].closed and not node.call("w", "other", claim=True).result.error


def test_what_is_staged_after_its_discard_is_closed(node):
    node.ask("u", stage_weights={"model_path": "tuned"})
    node.ask("u", discard=True)
    node.run()
    assert node.model.staged["u"].closed and "given up" in node.heard.answers[-1].result.error


@pytest.mark.parametrize("cut", [0, 1])
def test_an_upload_keeps_its_order_and_a_truncated_one_is_refused(node, cut):
    data = json.dumps(TUNED).encode()
    node.ask("u", stage_weights={"safetensors": {}})
    for index in range(len(data) - cut):
        node.ask("u", data=data[index : index + 1])
    node.ask("u", end_of_data=True)
    node.run()
    *earlier, last = node.heard.answers
    assert len(earlier) == 1 + len(data) - cut and not any(answer.result.error for answer in earlier)
    assert (last.digest, last.result.error) == (("", "the file is truncated") if cut else (digest_of(TUNED), ""))


@pytest.mark.parametrize(("after_s", "tensors"), [(1, TUNED), (ORPHAN_GRACE_S + 1, START)])
def test_staged_weights_outlive_their_router_for_a_while(node, after_s, tensors):
    node.call("u", stage_weights={"model_path": "tuned"})
    node.command(detach="router")
    node.run(after_s=after_s)
    node.want(state(1, "u"), "other")
    node.run()
    assert node.model.tensors == tensors


def test_start_weights_keep_the_version_of_the_nodes_flag(node):
    node.want(ModelState(generation=1, weights={"version": "an earlier checkpoint's"}))
    assert node.run().weights.version == "v0"


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_trainers_memory_is_checked_again_once_its_call_has_broken(node, is_rewritten):
    node.call("u", stage_weights={"cuda_ipc": {"gpu": "tuned"}})
    node.command(detach="router")
    node.model.staged["u"].tensors["a"] += is_rewritten
    node.want(state(1, "u"), "other")
    assert bool(node.run().trouble) == is_rewritten and node.model.tensors == (START if is_rewritten else TUNED)


def test_catching_up_passes_over_a_changed_folder_and_a_dead_holder(node):
    Node(node.outside, "holder", TUNED).model.weights_id = "u"
    node.want(state(3, "u", path="later"), holders=[{"id": "dead"}, {"id": "holder"}])
    node.run(threads=False)
    assert node.follower.obstacle == "catching up on weight version 'u'"
    assert node.run(6).generation == 3 and node.model.tensors == TUNED and not node.follower.obstacle


def test_catching_up_follows_a_newer_state(node):
    node.want(state(1, "u", path="tuned"))
    node.run(threads=False)
    node.want(state(2, "w", LATER, "later"))
    assert node.run().weights.id == "w" and node.model.tensors == LATER and node.model.staged["u"].closed


def test_a_node_that_cannot_get_the_weights_says_so_retries_and_takes_only_a_whole_update(node):
    node.want(state(1, "u"))
    assert "no node holds it" in node.run().trouble and node.follower.obstacle
    node.want(state(1, "u"), holders=[{"id": "dead"}])
    assert "from dead: connection refused" in node.run().trouble and node.follower.deadline < 1
    assert node.call("p", stage_weights={"model_path": "part"}).out_of_reach
    node.call("w", stage_weights={"model_path": "later"})
    node.want(state(2, "w", LATER))
    assert node.run().generation == 2 and not (node.follower.holdings.trouble or node.follower.obstacle)


def test_an_unload_waits_for_jobs_and_routers_and_the_grace_delays_nothing():
    node = Node(max_adapters=1)
    node.want(state(1, adapters=[adapter("x", pinned=True)]))
    assert node.run().generation == 1 and node.model.pinned == {"dx"}
    node.tell(jobs=[long_job(1, adapter="dx")])
    node.want(state(2), adapters=[adapter("x")])
    assert node.run().generation == 1 and not node.model.pinned
    node.want(state(2))
    assert node.run().generation == 1
    node.tell(cancels=[1])
    holdings = node.run(after_s=1)
    assert holdings.generation == 2 and [each.digest for each in holdings.adapters] == ["dx"]
    assert node.call("c", stage_adapter={"name": "y", "path": "y"}).digest == "dy"
    assert not node.run(after_s=GRACE_S + 1).adapters and not node.model.adapters


def test_new_content_under_a_name_waits_for_no_request(node):
    node.want(state(1, adapters=[adapter("x")]))
    node.run()
    node.tell(jobs=[long_job(1, adapter="dx")])
    node.call("c", stage_adapter={"name": "x", "path": "y"})
    del node.outside.folders["y"]
    node.want(state(2, adapters=[adapter("x", "y")]), adapters=[adapter("x")])
    assert node.run(after_s=2 * GRACE_S).generation == 2 and node.model.adapters == {"dx", "dy"}


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        ({"max_adapters": 0}, "--enable-lora"),
        ({"max_adapters": 1}, "--max-loaded-loras"),
        ({"adapter_slots": 2}, "--max-loras-per-batch"),
    ],
)
def test_an_adapter_with_no_room_is_refused_by_flag(limits, flag):
    node = Node(**limits)
    node.want(state(1, adapters=[adapter("x", pinned=True)]))
    assert flag in node.call("c", stage_adapter={"name": "y", "path": "y", "pinned": True}).result.error
    node.want(state(2, adapters=[adapter(name, pinned=True) for name in "xy"]))
    assert flag in node.run().trouble and node.follower.obstacle and "dy" not in node.model.adapters
    node.want(state(3))
    assert node.run().generation == 3 and not node.follower.obstacle


def test_a_long_pause_in_place_fails_no_hand_off():
    prefill, decode = Node(), Node()

    def run(after_s):
        for source, target in (decode, prefill), (prefill, decode):
            source.run(1, after_s)
            while source.sent:
                frame = source.sent.pop(0)
                target.follower.handle(Delivery(target, frame), target.now)

    decode.tell(jobs=[job(1, 40, prefill={"id": "peer"})])
    run(0)
    for each in prefill, decode:
        each.want(state(1, pause={"mode": "MODE_IN_PLACE"}))
    for _ in range(int(2 * OPEN_TIMEOUT_S / 10)):
        run(10)
    assert prefill.follower.obstacle == "generation is paused" and not decode.heard.outputs
    for each in prefill, decode:
        each.want(state(2))
    for _ in range(10):
        run(0)
    assert decode.heard.outputs and not decode.heard.failures


def test_a_pause_is_reported_after_its_last_token_and_does_not_hold_a_drain(node):
    node.tell(jobs=[long_job(1)])
    node.run()
    node.want(state(1, pause={"mode": "MODE_IN_PLACE"}))
    while not node.run(1).generation:
        pass
    count = len(node.heard.outputs)
    node.run()
    assert len(node.heard.outputs) == count and not node.returned()
    node.command(leaving=True)
    node.command(drain=True)
    node.model.serves_peers = True
    node.run()
    assert node.returned() == [1] and not node.drained
    node.model.serves_peers = False
    node.run(1)
    assert node.drained


def test_memory_goes_once_no_job_is_left_and_a_failed_resume_is_tried_again(node):
    node.tell(jobs=[long_job(1)])
    node.run()
    node.want(state(1, released={"kv_cache": True}))
    assert node.run().released.kv_cache and node.follower.obstacle == "its memory is released"
    node.tell(jobs=[job(2, 6)])
    node.model.memory_error = "the GPU is full"
    node.want(state(2))
    assert node.run().trouble == "the GPU is full" and node.returned() == [1, 2]
    node.model.memory_error = ""
    assert node.run(after_s=5).generation == 2 and not node.follower.obstacle
