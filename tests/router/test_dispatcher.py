import itertools
import random

import pytest

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_DRAINING, STATE_READY, Load, Member
from baton.proto.node_pb2 import Failure, Job, NodeFrame, Output
from baton.router.dispatcher import MAX_NODES_LOST, Dispatcher
from baton.router.journal import Journal
from baton.router.node_view import NodeView
from baton.router.placement import Fleet

NODE_WAIT_S = 10


class FakeNode:
    def __init__(self, dispatcher, name, *, load=None, fingerprint=None, **capacity):
        self.dispatcher, self.id, self.jobs, self.cancels = dispatcher, name, [], []
        self.released = False
        sizes = {"context_length": 1000, "kv_tokens": 1000, "max_running_requests": 8, "computes_prompts": True}
        self.member = Member(
            id=name,
            role=ROLE_PREFILL if name.startswith("p") else ROLE_DECODE,
            state=STATE_READY,
            capacity=sizes | capacity | {"fingerprint": {"model": "m", "page_size": 10} | (fingerprint or {})},
            load={"kv_pages": {"free": 100}} | (load or {}),
        )
        self.say(member=self.member)

    def submit(self, job):
        self.jobs.append(job)

    def cancel(self, attempt):
        self.cancels.append(attempt)

    def release(self):
        self.released = True

    def say(self, now=0.0, **fields):
        self.dispatcher.on_frame(self.id, self, NodeFrame(**fields), now)

    def emit(self, job, *positions):
        self.say(outputs=[Output(attempt=job.attempt, position=position, token=position) for position in positions])


class Caller:
    def __init__(self, dispatcher, prompt_length=3, new_tokens=50, now=0.0):
        self.tokens, self.error = [], None
        job = Job(tokens=[0] * prompt_length, prompt_length=prompt_length, max_length=prompt_length + new_tokens)
        dispatcher.submit(Journal(job, self, now), now)

    def on_placed(self):
        assert not self.tokens

    def on_output(self, output):
        self.tokens.append(output.token)

    def on_error(self, error):
        self.error = error


@pytest.fixture
def dispatcher():
    return Dispatcher("router", Fleet("m"), NODE_WAIT_S, itertools.count(1).__next__)


def test_placement_follows_queued_tokens_running_requests_and_free_pages(dispatcher):
    FakeNode(dispatcher, "p-busy", load={"queued_tokens": 900})
    FakeNode(dispatcher, "p-idle")
    FakeNode(dispatcher, "d-busy", load={"running": 5})
    FakeNode(dispatcher, "d-full", load={"kv_pages": {"free": 1}})
    chosen = FakeNode(dispatcher, "d-light", load={"running": 1})
    Caller(dispatcher, prompt_length=100)
    assert [job.prefill.id for job in chosen.jobs] == ["p-idle"]


def test_a_burst_spreads_before_any_report_arrives(dispatcher):
    nodes = [FakeNode(dispatcher, name) for name in ("p1", "p2", "d1", "d2")]
    for _ in range(8):
        Caller(dispatcher)
    assert [len(node.jobs) for node in nodes] == [0, 0, 4, 4]
    assert sum(job.prefill.id == "p1" for node in nodes for job in node.jobs) == 4


def test_prompts_that_a_former_prefill_node_has_not_finished_go_to_another(dispatcher):
    former, decode = FakeNode(dispatcher, "p1"), FakeNode(dispatcher, "d")
    Caller(dispatcher), Caller(dispatcher)
    finished, waiting = decode.jobs
    former.emit(finished, 3)
    FakeNode(dispatcher, "p2")
    former.member.role = ROLE_DECODE
    former.say(member=former.member)
    assert decode.cancels == [waiting.attempt]
    assert [job.prefill.id for job in (*decode.jobs[2:], *former.jobs)] == ["p2"]


def test_one_token_is_asked_of_the_prefill_node_alone(dispatcher):
    prefill, decode = FakeNode(dispatcher, "p"), FakeNode(dispatcher, "d")
    Caller(dispatcher, new_tokens=1)
    assert not decode.jobs and not prefill.jobs[0].HasField("prefill")


def test_only_the_next_position_of_the_current_attempt_is_taken(dispatcher):
    prefill, first = FakeNode(dispatcher, "p"), FakeNode(dispatcher, "d1")
    caller = Caller(dispatcher)
    prefill.emit(first.jobs[0], 3)
    first.emit(first.jobs[0], 3, 4)
    second = FakeNode(dispatcher, "d2")
    dispatcher.on_node_lost("d1", 0)
    prefill.emit(first.jobs[0], 5)
    assert caller.tokens == [3, 4] and list(second.jobs[0].tokens) == [0, 0, 0, 3, 4]


def test_losing_the_prefill_node_after_the_hand_off_changes_nothing(dispatcher):
    _, decode = FakeNode(dispatcher, "p"), FakeNode(dispatcher, "d")
    Caller(dispatcher)
    decode.emit(decode.jobs[0], 3)
    dispatcher.on_node_lost("p", 0)
    assert len(decode.jobs) == 1 and not decode.cancels


def test_a_request_that_kills_each_decode_node_is_given_up(dispatcher):
    prefill, caller = FakeNode(dispatcher, "p"), Caller(dispatcher)
    for index in range(MAX_NODES_LOST):
        assert caller.error is None
        [job] = FakeNode(dispatcher, f"d{index}").jobs
        prefill.emit(job, len(job.tokens))
        dispatcher.on_node_lost(f"d{index}", 0)
    assert "no progress in 5 attempts" in caller.error.message


def test_a_ban_expires(dispatcher):
    _, decode = FakeNode(dispatcher, "p"), FakeNode(dispatcher, "d")
    Caller(dispatcher)
    decode.say(failures=[Failure(attempt=decode.jobs[0].attempt, cause=Failure.CAUSE_HANDOFF)])
    Caller(dispatcher, now=1.5)
    assert [job.prefill.id for job in decode.jobs] == ["p", "", "p"]


def test_after_a_failed_hand_off_both_its_nodes_are_avoided_even_if_they_are_the_idlest(dispatcher):
    _, cut_off = FakeNode(dispatcher, "p1"), FakeNode(dispatcher, "d1")
    FakeNode(dispatcher, "p2", load={"queued_tokens": 900})
    other = FakeNode(dispatcher, "d2", load={"running": 5})
    Caller(dispatcher)
    cut_off.say(failures=[Failure(attempt=cut_off.jobs[0].attempt, cause=Failure.CAUSE_HANDOFF)])
    assert [job.prefill.id for job in other.jobs] == ["p2"]


def test_nodes_that_differ_never_pair_and_the_error_names_the_field(dispatcher):
    FakeNode(dispatcher, "p", fingerprint={"dtype": "float16"})
    decode, caller = FakeNode(dispatcher, "d", computes_prompts=False), Caller(dispatcher)
    dispatcher.tick(NODE_WAIT_S - 1)
    assert caller.error is None
    dispatcher.tick(NODE_WAIT_S)
    assert (
        not decode.jobs and caller.error.code == pb.ERROR_CODE_UNAVAILABLE and "dtype differs" in caller.error.message
    )


def test_a_node_of_another_model_gets_no_work(dispatcher):
    stranger, caller = FakeNode(dispatcher, "d", fingerprint={"model": "other"}), Caller(dispatcher)
    dispatcher.tick(NODE_WAIT_S)
    assert not stranger.jobs and "another model" in caller.error.message


def test_a_decode_node_with_other_weights_gets_no_request_and_no_failover(dispatcher, caplog):
    first, stranger = FakeNode(dispatcher, "d1"), FakeNode(dispatcher, "d2", fingerprint={"weights": "tuned"})
    for _ in range(4):
        Caller(dispatcher)
    dispatcher.on_node_lost("d1", 0)
    assert len(first.jobs) == 4 and not stranger.jobs and "d2 gets no work beside d1: weights differs" in caplog.text


def test_an_exact_request_fails_over_only_to_the_same_kind_of_node(dispatcher):
    FakeNode(dispatcher, "d1", fingerprint={"deterministic": "H100"})
    Caller(dispatcher)
    other = FakeNode(dispatcher, "d2", fingerprint={"deterministic": "AVX2"})
    dispatcher.on_node_lost("d1", 0)
    assert not other.jobs and FakeNode(dispatcher, "d3", fingerprint={"deterministic": "H100"}).jobs


def test_a_prompt_that_no_prefill_node_can_hold_is_refused(dispatcher):
    FakeNode(dispatcher, "p", kv_tokens=50)
    FakeNode(dispatcher, "d", computes_prompts=False)
    with pytest.raises(RequestError, match="holds only 50"):
        Caller(dispatcher, prompt_length=51)


def test_a_draining_node_keeps_its_requests_until_it_has_a_peer(dispatcher):
    draining = FakeNode(dispatcher, "d1")
    Caller(dispatcher)
    draining.member.state = STATE_DRAINING
    draining.say(member=draining.member)
    assert not draining.cancels and not draining.released
    assert FakeNode(dispatcher, "d2").jobs and draining.cancels and draining.released


def test_the_last_nodes_finish_a_request_even_if_its_reservation_is_revoked_while_they_drain(dispatcher):
    prefill, decode = FakeNode(dispatcher, "p"), FakeNode(dispatcher, "d")
    Caller(dispatcher)
    for node in (prefill, decode):
        node.member.state = STATE_DRAINING
        node.say(member=node.member)
    decode.say(failures=[Failure(attempt=decode.jobs[0].attempt, cause=Failure.CAUSE_RETURNED)])
    Caller(dispatcher)
    assert [job.prefill.id for job in decode.jobs] == ["p", "p"] and not prefill.released


def test_a_pair_that_refuses_is_replaced_by_another_but_never_computed_around(dispatcher):
    _, _, decode = (FakeNode(dispatcher, name) for name in ("p1", "p2", "d"))
    caller = Caller(dispatcher)
    for _ in range(2):
        decode.say(failures=[Failure(attempt=decode.jobs[-1].attempt, cause=Failure.CAUSE_REFUSED, message="no ipc")])
    assert sorted(job.prefill.id for job in decode.jobs) == ["p1", "p2"] and caller.error.message == "no ipc"


def test_a_prefill_node_with_other_weights_is_not_even_asked_for_one_token(dispatcher):
    stranger, decode = FakeNode(dispatcher, "p", fingerprint={"weights": "other"}), FakeNode(dispatcher, "d")
    Caller(dispatcher, new_tokens=1)
    assert decode.jobs and not stranger.jobs


@pytest.mark.parametrize("seed", range(5))
def test_a_large_fleet_places_as_a_look_at_every_node_would(dispatcher, seed):
    rng, fleet = random.Random(seed), dispatcher.fleet
    fakes = {name: FakeNode(dispatcher, name) for index in range(12) for name in (f"p{index}", f"d{index}")}
    for _ in range(300):
        fake = rng.choice(list(fakes.values()))
        load = {
            "waiting": rng.randrange(6),
            "queued_tokens": rng.randrange(99),
            "kv_pages": {"free": rng.randint(1, 9)},
        }
        fake.member.load.CopyFrom(Load(**load))
        fake.say(member=fake.member)
        if fake.jobs:
            job = fake.jobs.pop()
            fake.say(outputs=[Output(attempt=job.attempt, position=3, finish=rng.randrange(2))])
        prefills, decodes = list(fleet.ready(ROLE_PREFILL)), list(fleet.ready(ROLE_DECODE))
        short, long = fleet.place(3, 50, 0), fleet.place(85, 99, 0)
        assert short.prefill.queued_tokens == min(node.queued_tokens for node in prefills)
        assert short.runner.requests == min(node.requests for node in decodes)
        assert long.runner.has_room(85) == any(node.has_room(85) for node in decodes)
        assert fleet.pool(ROLE_DECODE).waiting() == sum(node.member.load.waiting for node in decodes)
        Caller(dispatcher)


def test_placement_looks_at_hardly_more_nodes_in_a_fleet_ten_times_the_size(dispatcher, monkeypatch):
    looked_at, counts = [], []
    monkeypatch.setattr(NodeView, "queued_tokens", property(lambda node: looked_at.append(node) or node.own_tokens))
    for size in (10, 100):
        for index in range(size):
            FakeNode(dispatcher, f"p{index}"), FakeNode(dispatcher, f"d{index}")
        Caller(dispatcher)
        looked_at.clear()
        Caller(dispatcher)
        counts.append(len(looked_at))
    assert 0 < counts[1] < 1.5 * counts[0]


def test_the_busiest_prefill_node_is_found_when_all_the_others_are_shunned(dispatcher):
    for index in range(8):
        FakeNode(dispatcher, f"p{index}", load={"queued_tokens": 10 * index})
    decode, caller = FakeNode(dispatcher, "d"), Caller(dispatcher)
    for _ in range(7):
        decode.say(failures=[Failure(attempt=decode.jobs[-1].attempt, cause=Failure.CAUSE_REFUSED)])
    assert decode.jobs[-1].prefill.id == "p7" and caller.error is None
