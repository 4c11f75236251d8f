"""The choice of roles, over a fluid model of nodes with an H100's costs, and the election of the planner."""

import random
from itertools import pairwise

import pytest

from baton.cluster.costs import CostModel
from baton.proto.cluster_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    ROLE_ROUTER,
    STATE_DRAINING,
    STATE_READY,
    Capacity,
    Costs,
    Load,
    Member,
    Planning,
)
from baton.router.planner_election import Election
from baton.router.roles import RolePolicy

COSTS = Costs(decode_step_s=5.6e-3, mixed_step_s=5e-3, row_s=12e-6, dense_row_s=9e-6, stream_key_s=43e-9)
MODEL = CostModel(COSTS)
# A request's prompt and reply, in tokens.
CODE, CHAT = (2048, 28), (1150, 211)


class Fluid:
    """Nodes that serve what they can of each second's requests, and queue the rest of the prompts."""

    def __init__(self, prefill, decode, ttft_s=1.0, itl_s=0.02, computes_prompts=False):
        capacity = Capacity(
            kv_tokens=450_000, max_running_requests=256, chunk_tokens=8192, computes_prompts=computes_prompts
        )
        self.nodes = [
            Member(id=f"node-{index}", role=role, started_ms=index, capacity=capacity, load=Load(costs=COSTS))
            for index, role in enumerate([ROLE_PREFILL] * prefill + [ROLE_DECODE] * decode)
        ]
        self.policy = RolePolicy(ttft_s, itl_s)
        self.now = self.queued = 0.0

    def of(self, role):
        return [node for node in self.nodes if node.role == role]

    def serve(self, rate, prompt, reply, locally=False):
        self.now += 1
        computers = self.of(ROLE_DECODE if locally or not self.of(ROLE_PREFILL) else ROLE_PREFILL)
        prompt_s = MODEL.prompt_s(0, prompt, 8192)
        served = min(self.queued + rate, len(computers) / prompt_s)
        self.queued += rate - served
        for node in self.nodes:
            node.load.streams = node.load.stream_tokens = node.load.queued_tokens = 0
        for load in (node.load for node in computers):
            prompts = round(served / len(computers))
            load.prompts_computed += prompts
            load.tokens_generated += prompts
            load.prompt_tokens_computed += prompts * prompt
            load.busy_s += prompts * prompt_s
            load.queued_tokens = round(self.queued * prompt / len(computers))
        for load in (node.load for node in self.of(ROLE_DECODE)):
            tokens, length = served * reply / len(self.of(ROLE_DECODE)), prompt + reply // 2
            share = tokens * (COSTS.row_s + length * COSTS.stream_key_s)
            load.streams = load.running = min(256, round(tokens * COSTS.decode_step_s / max(0.01, 1 - share)))
            load.stream_tokens = load.streams * length
            load.tokens_generated += round(tokens)

    def apply(self, switches):
        for node_id, role in switches:
            next(node for node in self.nodes if node.id == node_id).role = role

    def run(self, seconds, rate, sizes, noise=0.0, seed=0, locally=False):
        """The count of prefill nodes after each second."""
        draw, counts = random.Random(seed).lognormvariate, []
        for _ in range(seconds):
            self.serve(rate * draw(0, noise), *(round(size * draw(0, noise / 2)) for size in sizes), locally)
            self.apply(self.policy.decide(self.nodes, self.now))
            counts.append(len(self.of(ROLE_PREFILL)))
        return counts


def changes(counts):
    return sum(a != b for a, b in pairwise(counts))


def test_roles_follow_a_shift_within_seconds_and_then_stay():
    cluster = Fluid(4, 4)
    for sizes, best in [(CODE, 7), (CHAT, 5)] * 2:
        counts = cluster.run(300, 130, sizes)
        assert set(counts[15:]) == {best}
        assert changes(counts) <= 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("nodes", "rate", "sizes"), [(4, 125, (1150, 250)), (2, 42, (1500, 200))])
def test_noise_around_the_border_between_two_splits_causes_no_flapping(nodes, rate, sizes, seed):
    counts = Fluid(nodes, min(nodes, rate // 30)).run(600, rate, sizes, noise=0.25, seed=seed)
    assert changes(counts) <= 3


def test_a_split_that_meets_the_targets_with_ease_is_left_alone():
    assert set(Fluid(2, 6).run(60, 20, CODE) + Fluid(2, 6).run(60, 0, CODE)) == {2}


@pytest.mark.parametrize(
    ("sizes", "computes_prompts", "prefills"),
    [((8000, 2), False, 3), ((8000, 2), True, 3), ((16, 2000), False, 1), ((16, 2000), True, 0)],
)
def test_one_decode_node_stays_and_one_prefill_node_where_prompts_need_it(sizes, computes_prompts, prefills):
    counts = Fluid(2, 2, computes_prompts=computes_prompts).run(60, 24, sizes)
    assert counts[-1] == prefills and set(counts) <= set(range(min(2, prefills), max(2, prefills) + 1))


def test_a_role_that_lost_its_last_node_gets_one_even_with_no_traffic():
    assert Fluid(3, 0).run(5, 0, CODE)[-1] == 2
    assert Fluid(0, 3).run(5, 0, CODE)[-1] == 1
    assert Fluid(0, 3, computes_prompts=True).run(5, 0, CODE)[-1] == 0


def test_prompts_that_decode_nodes_compute_are_demand_for_prefill():
    cluster = Fluid(1, 7, computes_prompts=True)
    assert cluster.run(30, 100, CODE, locally=True)[-1] >= 5


def test_the_wanted_counts_pass_what_exists_and_grow_with_tighter_targets():
    def wanted(nodes, rate, **targets):
        cluster = Fluid(nodes, nodes, **targets)
        cluster.run(30, rate, CHAT)
        return cluster.policy.wanted

    assert wanted(8, 0) == (1, 1)
    assert wanted(8, 130) == (4, 3)
    assert wanted(8, 130, ttft_s=0.06) == (6, 3) and wanted(8, 130, itl_s=0.01) == (4, 5)
    assert wanted(1, 130).prefill > 2


def test_the_node_with_the_least_work_is_switched_but_two_planners_spare_the_same_one():
    def first_switch(idlest):
        cluster = Fluid(1, 3)
        while True:
            cluster.serve(40, *CODE)
            cluster.nodes[idlest].load.stream_tokens = 0
            if switches := cluster.policy.decide(cluster.nodes, cluster.now):
                return switches

    assert [first_switch(idlest) for idlest in (1, 2, 3)] == [[(f"node-{n}", ROLE_PREFILL)] for n in (2, 2, 3)]


def test_two_planners_that_both_lead_reach_the_split_of_one():
    cluster, rival, counts = Fluid(4, 4), RolePolicy(1.0, 0.02), []
    for _ in range(120):
        counts += cluster.run(1, 130, CODE)
        cluster.apply(rival.decide(cluster.nodes, cluster.now + 0.5))
    assert counts == sorted(counts) and counts[-1] == 7


def leaders(elections, members, routers, reached=4):
    """Of four listed nodes, the routers reach `reached`, and those have streams from `routers`."""
    nodes = [Member(id=f"node-{index}", role=ROLE_DECODE, routers=routers) for index in range(4)]
    view = {member.id: member for member in (*members, *nodes)}
    return [name for name, election in elections.items() if election.leads(view, nodes[:reached])]


def test_the_oldest_candidate_that_the_nodes_hear_from_leads_whatever_membership_has_lost():
    plain = Member(id="plain", role=ROLE_ROUTER, state=STATE_READY)
    old, young = (
        Member(id=name, role=ROLE_ROUTER, state=STATE_READY, started_ms=started_ms, planning=Planning())
        for name, started_ms in (("old", 1), ("young", 2))
    )
    elections, everyone = {name: Election(name) for name in ("old", "young")}, ["plain", "old", "young"]
    assert leaders(elections, [plain, old, young], everyone) == ["old"]
    assert leaders(elections, [young], everyone) == ["old"]  # its lease is lost, or etcd came back empty
    assert leaders(elections, [old, young], ["young"]) == ["young"]  # it died, and is still listed
    assert leaders(elections, [old, young], everyone, reached=1) == []
    old.state = STATE_DRAINING
    assert leaders(elections, [old, young], everyone) == ["young"]
