"""The real dispatcher among nodes that announce their pages and their costs."""

import itertools
import random
from collections import Counter

import pytest

from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_DRAINING
from baton.proto.inference_pb2 import FINISH_REASON_LENGTH
from baton.proto.node_pb2 import CacheEvents, Failure, Job, Output
from baton.router.dispatcher import Dispatcher
from baton.router.journal import Journal
from baton.router.placement import Fleet
from baton.router.prompt_keys import PromptKeys
from tests.router.test_dispatcher import FakeNode

COSTS = {"decode_step_s": 0.01, "mixed_step_s": 0.01, "row_s": 1e-4, "received_token_s": 1e-6}
CAPACITY = {"kv_tokens": 100_000, "context_length": 100_000, "max_running_requests": 256, "chunk_tokens": 2048}


class Node(FakeNode):
    def __init__(self, router, name, load=None, **capacity):
        self.asked = self.number = 0
        load = {"costs": COSTS, "kv_pages": {"free": 10_000}} | (load or {})
        super().__init__(router.dispatcher, name, load=load, **CAPACITY | {"shares_prefixes": True} | capacity)

    def want_cache(self):
        self.asked += 1

    def hold(self, tokens, where="on_device", salt=""):
        self.number += 1
        keys = PromptKeys(Job(tokens=[*tokens, 0], cache_namespace=salt)).reusable(10)
        self.say(cache=[CacheEvents(number=self.number, **{where: keys})])

    def become(self, **fields):
        self.member.MergeFrom(type(self.member)(**fields))
        self.say(member=type(self.member).FromString(self.member.SerializeToString()))


class Router:
    def __init__(self, policy="cache_aware", rng=None):
        self.dispatcher = Dispatcher("router", Fleet("m", policy, rng), 10, itertools.count(1).__next__)
        self.error = None

    def send(self, tokens, choices=1, **fields):
        """Returns the first choice's placement."""
        job = {"tokens": tokens, "prompt_length": len(tokens), "max_length": len(tokens) + 100} | fields
        self.journals = [Journal(Job(**job), self, 0.0) for _ in range(choices)]
        self.dispatcher.submit_choices(self.journals, 0.0)
        return self.journals[0].last_placement

    def on_placed(self): ...

    def on_output(self, output): ...

    def on_error(self, error):
        self.error = error


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def nodes(router, names, **fields):
    return [Node(router, name, **fields) for name in names.split()]


@pytest.fixture
def router():
    return Router()


@pytest.mark.parametrize("costs", [COSTS, {}])
@pytest.mark.parametrize("where", ["on_device", "on_host"])
def test_a_prompt_goes_to_the_pair_that_holds_its_prefix_under_its_own_salt(router, where, costs):
    _, prefill, _, decode = nodes(router, "p1 p2 d1 d2", load={"costs": costs})
    for node in (prefill, decode):
        node.become(load={"running": 2, "queued_tokens": 100})
        node.hold(text(0, 1000), where, "tenant")
    own, other = (router.send(text(0, 1200), cache_namespace=salt) for salt in ("tenant", "other"))
    assert [node.id for node in (*own.nodes, *other.nodes)] == ["d2", "p2", "d1", "p1"] and not other.holder


def test_a_slow_host_tier_counts_for_no_more_than_it_saves(router):
    slow, _, _ = nodes(router, "p1 p2 d")
    slow.become(load={"queued_tokens": 700, "tiers": {"host": {"token_s": 1.0}}})
    slow.hold(text(0, 1000), "on_host")
    assert router.send(text(0, 1010)).prefill.id == "p2"


def test_a_burst_with_one_new_prefix_lands_together_until_the_queue_outweighs_it(router):
    nodes(router, "p1 p2 p3 p4 d")
    chosen = [router.send(text(0, 2560) + text(each, 100)).prefill.id for each in range(1, 300)]
    assert len(set(chosen[:20])) == 1 and max(Counter(chosen).values()) < 90


def test_a_busy_holder_lends_its_prefix_to_an_idle_node(router):
    busy, _, decode = nodes(router, "p1 p2 d")
    busy.become(load={"queued_tokens": 1000}, capacity={"bootstrap_address": "there"})
    busy.hold(text(0, 1000))
    router.send(text(0, 1100))
    [job] = decode.jobs
    assert (job.prefill.id, job.holder.id, job.holder.bootstrap_address, job.held_tokens) == ("p2", "p1", "there", 1000)


@pytest.mark.parametrize(("queued_tokens", "chosen"), [(5000, "p1"), (15_000, "p2")])
def test_a_prefix_that_cannot_be_fetched_is_computed_again_only_past_a_long_queue(router, queued_tokens, chosen):
    busy, *_ = nodes(router, "p1 p2 d", shares_prefixes=False)
    busy.become(load={"queued_tokens": queued_tokens})
    busy.hold(text(0, 1000))
    assert router.send(text(0, 1100)).prefill.id == chosen


@pytest.mark.parametrize(
    ("holder", "where", "job", "held_tokens"),
    [
        ({}, "on_device", {}, 500),
        ({}, "on_device", {"readout": {"logprobs_from": 205}}, 200),
        ({}, "on_host", {}, 0),
        ({"shares_prefixes": False}, "on_device", {}, 0),
        ({"fingerprint": {"weights": "other"}}, "on_device", {}, 0),
    ],
)
def test_a_decode_node_is_named_as_the_holder_only_of_what_can_be_fetched(router, holder, where, job, held_tokens):
    prefill, *_ = nodes(router, "p d1")
    prefill.hold(text(0, 100))
    Node(router, "d2", **holder).hold(text(0, 500), where)
    placement = router.send(text(0, 600), **job)
    assert (placement.held_tokens, bool(placement.holder)) == (held_tokens, held_tokens > 0)


def test_a_quiet_cluster_fills_its_caches_evenly_whatever_they_measure_and_share(router):
    prefills = [Node(router, f"p{each}", {"costs": COSTS | {"row_s": each * 1e-4}}) for each in range(1, 5)]
    decode, chosen = Node(router, "d"), Counter()
    prefills[0].hold(text(0, 200))
    for each in range(1, 200):
        chosen[router.send(text(0, 200) + text(each, 2000)).prefill.id] += 1
        decode.say(outputs=[Output(attempt=decode.jobs[-1].attempt, position=2200, finish=FINISH_REASON_LENGTH)])
    assert min(chosen.values()) > 45 and len(chosen) == 4


def test_routers_that_see_the_same_stale_reports_do_not_herd():
    def queues(router_ids):
        queued = Counter({f"p{each}": 4000 * min(each, 1) for each in range(8)})
        reported = dict(queued)
        for seed in range(8):
            router = Router(rng=random.Random(seed))
            for name, tokens in (reported | {"d": 0}).items():
                Node(router, name, {"queued_tokens": tokens}).become(routers=router_ids)
            for each in range(4):
                queued[router.send(text(f"{seed} {each}", 1000)).prefill.id] += 1000
        return queued.values()

    assert max(queues(list("abcdefgh"))) <= 12_000 and max(queues(["alone"])) == 32_000


def test_the_baselines_ignore_the_cache():
    for policy, expected in (("round_robin", "p1 p2 p3 p1 p2"), ("least_load", "p2 p3 p2 p3 p1")):
        router = Router(policy)
        holder, *_ = nodes(router, "p1 p2 p3 d")
        holder.become(load={"queued_tokens": 1500})
        holder.hold(text(0, 1000))
        placements = [router.send(text(0, 1001)) for _ in range(5)]
        assert [each.prefill.id for each in placements] == expected.split()
        assert not holder.asked and not any(each.holder for each in placements)


def test_pages_are_asked_for_once_there_is_a_choice_and_again_after_a_gap(router):
    decode = Node(router, "d")
    router.send(text(0, 100))
    assert not decode.asked and not len(router.dispatcher.fleet.cache.promises)
    Node(router, "p")
    decode.hold(text(0, 100))
    assert decode.asked == 1
    decode.number += 1
    decode.hold(text(1, 100))
    assert decode.asked == 2
    router.dispatcher.on_node_lost("d", 0)
    assert Node(router, "d").asked == 1 and not router.send(text(1, 200)).holder


@pytest.mark.parametrize(
    ("length", "held", "decode", "is_local"),
    [
        (50, 0, {}, True),
        (50, 0, {"computes_when_faster": False}, False),
        (50, 0, {"load": {"costs": {}}}, False),
        (500, 0, {}, False),
        (500, 0, {"load": {"costs": COSTS | {"row_s": 0.7e-4}}}, False),
        (4000, 0, {"load": {"costs": COSTS | {"row_s": 1e-5}}}, False),
        (4050, 4000, {"load": {"running": 4, "streams": 4}}, True),
        (4050, 4000, {"load": {"running": 4, "streams": 4}, "itl_target_s": 0.012}, False),
        (4150, 4000, {"load": {"running": 4, "streams": 4}}, False),
        (4150, 4000, {"load": {"running": 4, "streams": 4}, "itl_target_s": 0.03}, True),
        (4150, 4000, {"load": {"running": 4, "streams": 3}, "itl_target_s": 0.03}, False),
    ],
)
def test_a_decode_node_computes_what_is_faster_there_and_spares_its_streams(router, length, held, decode, is_local):
    Node(router, "p")
    Node(router, "d", **{"computes_when_faster": True} | decode).hold(text(0, held))
    assert (router.send(text(0, length)).prefill is None) == is_local
    counts = router.dispatcher.counts
    assert (counts["chosen_local_prefills"], counts["local_prefills"]) == (is_local, 0)


def test_a_short_prompt_goes_to_the_encoder_of_a_prefill_node_unless_its_image_is_cached(router):
    _, decode = nodes(router, "p d", computes_when_faster=True)
    image, other = ([{"digest": digest, "runs": [{"start": 5, "length": 20}]}] for digest in (b"a", b"b"))
    keys = PromptKeys(Job(tokens=text(0, 31), media=image)).reusable(10)
    decode.say(cache=[CacheEvents(number=1, on_device=keys)])
    assert [router.send(text(0, 40), media=media).prefill is None for media in (image, other)] == [True, False]


def test_a_burst_of_short_prompts_does_not_all_land_on_the_decode_node(router):
    nodes(router, "p d", computes_when_faster=True)
    assert sum(router.send(text(each, 40)).prefill is None for each in range(30)) == 3


def test_a_refused_transport_is_not_computed_around(router):
    _, decode = nodes(router, "p d", computes_when_faster=True)
    router.send(text(0, 1000))
    decode.say(failures=[Failure(attempt=decode.jobs[0].attempt, cause=Failure.CAUSE_REFUSED, message="no ipc")])
    assert router.error.message == "no ipc" and router.send(text(1, 20)) is None


@pytest.mark.parametrize("change", [{"state": STATE_DRAINING}, {"role": ROLE_PREFILL}])
@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
def test_streams_move_with_their_pages_and_their_node_is_kept_until_they_go_on(change, policy):
    router = Router(policy)
    _, old, new = nodes(router, "p d1 d2", computes_prompts=False)
    router.send(text(0, 100), choices=2)
    for choice in range(2):
        old.emit(old.jobs[choice], *range(100, 135))
    old.become(**change)
    assert len(old.cancels) == 2
    for choice in range(2):
        router.dispatcher.tick(0)
        job = new.jobs[choice]
        assert (job.prefill.id, job.holder.id, job.held_tokens, old.released) == ("", "d1", 130, False)
        new.emit(job, 135)
    router.dispatcher.tick(0)
    assert old.released == ("state" in change) and not router.dispatcher.counts["local_prefills"]


def test_a_half_computed_prompt_moves_with_its_pages_and_a_cancel_lets_the_node_go(router):
    old, _, decode = nodes(router, "p1 p2 d")
    router.send(text(0, 1005))
    old.become(state=STATE_DRAINING)
    job = decode.jobs[-1]
    assert (job.prefill.id, job.holder.id, job.held_tokens, old.released) == ("p2", "p1", 1000, False)
    router.dispatcher.cancel(router.journals[0])
    router.dispatcher.tick(0)
    assert old.released


def test_a_moved_stream_whose_new_node_drains_too_still_fetches_from_the_first(router):
    _, first, second, third = nodes(router, "p d1 d2 d3")
    router.send(text(0, 100))
    first.emit(first.jobs[0], 100, 101)
    for node in (first, second):
        node.become(state=STATE_DRAINING)
    assert (third.jobs[0].holder.id, first.released, second.released) == ("d1", False, True)


def test_a_former_decode_node_keeps_the_streams_for_which_its_peer_has_no_room(router):
    _, old = nodes(router, "p d1")
    for each in range(5):
        router.send(text(each, 600))
        old.emit(old.jobs[-1], 600, 601)
    new = Node(router, "d2", {"kv_pages": {"free": 130}})
    old.become(role=ROLE_PREFILL)
    router.dispatcher.tick(0)
    assert len(new.jobs) == len(old.cancels) == 2


def test_a_prompt_stays_on_a_former_prefill_node_if_no_other_could_compute_it(router):
    former, decode = nodes(router, "p1 d", computes_prompts=False)
    Node(router, "p2", context_length=500)
    router.send(text(0, 1000))
    former.become(role=ROLE_DECODE)
    router.dispatcher.tick(60)
    assert not decode.cancels and not router.error


def test_a_moved_prompt_whose_first_node_is_lost_takes_its_pages_from_the_second(router):
    first, second, _, decode = nodes(router, "p1 p2 p3 d")
    router.send(text(0, 1005))
    first.become(state=STATE_DRAINING)
    router.dispatcher.on_node_lost("p1", 0)
    second.become(state=STATE_DRAINING)
    assert (decode.jobs[-1].prefill.id, decode.jobs[-1].holder.id, second.released) == ("p3", "p2", False)


def test_requests_that_cannot_move_cost_no_walk_of_the_index(router, monkeypatch):
    *_, decode = nodes(router, "p1 p2 d")
    router.send(text(0, 100))
    decode.emit(decode.jobs[0], 100, 101)
    decode.become(state=STATE_DRAINING)
    assert router.send(text(1, 100)) is None
    monkeypatch.setattr(router.dispatcher.fleet.cache, "find", lambda *_: pytest.fail("it walked the index"))
    router.dispatcher.tick(0)


def test_even_the_first_prompt_is_hashed_before_it_reaches_the_event_loop(router, monkeypatch):
    nodes(router, "p d")
    journal = Journal(Job(tokens=text(0, 100), prompt_length=100, max_length=200), router, 0.0)
    router.dispatcher.fleet.hash_ahead(journal.keys)
    monkeypatch.setattr("baton.router.prompt_keys.extend_keys", lambda *_: pytest.fail("it was hashed on the loop"))
    router.dispatcher.submit(journal, 0.0)
    assert journal.attempt


def test_a_conversation_stays_on_its_prefill_node_although_only_that_one_has_timed_a_slow_fetch(router):
    home = Node(router, "p1", {"costs": COSTS | {"received_token_s": 5e-4}})
    _, decode = nodes(router, "p2 d", load={"costs": COSTS | {"received_token_s": 0}})
    home.hold(text(0, 300))
    decode.hold(text(0, 340))
    assert router.send(text(0, 360)).prefill.id == "p1"
