import asyncio
from types import SimpleNamespace

import pytest

from baton.cluster.errors import RequestError
from baton.cluster.outgoing import Outgoing
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_ROUTER, STATE_READY, Member
from baton.proto.node_pb2 import NodeAnswer, RouterFrame
from baton.router.admin import Admin
from baton.router.node_calls import NodeCalls
from baton.router.placement import Fleet


class Nodes:
    """They answer only when they are told to. An id's first letter gives the role."""

    def __init__(self, *ids, computes_prompts=True):
        self.fleet, self.calls, self.streams = Fleet("m"), NodeCalls(), {}
        self.admin = Admin("router", self.fleet, self.calls, peers=None)
        self._capacity = {"computes_prompts": computes_prompts, "fingerprint": {"model": "m", "page_size": 16}}
        for each in ids:
            self.streams[each] = Outgoing(RouterFrame)
            self.calls.on_attached(each, self.streams[each])
            self._announce(each, ROLE_PREFILL if each.startswith("p") else ROLE_DECODE)

    def _announce(self, node_id, role):
        self.fleet.update(Member(id=node_id, role=role, state=STATE_READY, capacity=self._capacity), SimpleNamespace())

    async def obey(self, node_id):
        for call in (await anext(aiter(self.streams[node_id]))).calls:
            if call.request.HasField("set_role"):
                self._announce(node_id, call.request.set_role.role)
            self.calls.on_answers(node_id, [NodeAnswer(id=call.id, result={"id": node_id})])

    async def switch(self, node_id, role, timeout_s=0.01):
        return await self.admin.switches.switch(node_id, role, timeout_s)


async def test_each_node_has_a_result_whether_it_answers_is_lost_is_silent_or_is_unknown():
    nodes = Nodes("d1", "d2", "d3")
    request = AdminRequest(ids=["d1", "d2", "d3", "d4", "d1"], get_internal_state={})
    call = asyncio.create_task(nodes.admin.call(request, "", timeout_s=0.05))
    await nodes.obey("d1")
    nodes.calls.on_node_lost("d2")
    results = (await call).results
    silent, unknown = AdminResult.CAUSE_UNANSWERED, AdminResult.CAUSE_UNKNOWN_ID
    assert [(each.id, each.cause) for each in results] == [("d1", 0), ("d2", silent), ("d3", silent), ("d4", unknown)]
    assert "lost" in results[1].error and "within" in results[2].error
    await nodes.obey("d3")  # too late, and harmless


async def test_of_two_racing_switches_only_one_may_take_a_decode_node():
    nodes = Nodes("p1", "d1", "d2")
    switches = (nodes.switch(each, ROLE_PREFILL, timeout_s=5) for each in ("d1", "d2"))
    first, second, _ = await asyncio.gather(*switches, nodes.obey("d1"))
    assert not first.error and "last ready decode node" in second.error
    assert not len(nodes.streams["d2"])


async def test_a_switch_that_timed_out_counts_until_its_node_answers():
    nodes = Nodes("p1", "d1", "d2")
    assert (await nodes.switch("d1", ROLE_PREFILL)).cause == AdminResult.CAUSE_UNANSWERED
    assert "last ready decode node" in (await nodes.switch("d2", ROLE_PREFILL)).error
    assert "earlier switch" in (await nodes.switch("d1", ROLE_DECODE)).error
    await nodes.obey("d1")
    back, _ = await asyncio.gather(nodes.switch("d1", ROLE_DECODE, timeout_s=5), nodes.obey("d1"))
    assert not back.error and nodes.fleet.nodes["d1"].member.role == ROLE_DECODE


@pytest.mark.parametrize("computes_prompts", [True, False])
async def test_the_last_prefill_node_may_go_only_if_decode_nodes_compute_prompts(computes_prompts):
    nodes = Nodes("p1", "d1", computes_prompts=computes_prompts)
    result = await nodes.switch("p1", ROLE_DECODE)
    assert bool(len(nodes.streams["p1"])) == computes_prompts
    assert ("--local-prefill never" in result.error) != computes_prompts


@pytest.mark.parametrize(
    ("request_fields", "param"),
    [
        ({}, "call"),
        ({"set_role": {"role": ROLE_PREFILL}}, "ids"),
        ({"ids": ["d1"], "set_role": {"role": ROLE_ROUTER}}, "role"),
        ({"slow_down": {"forward_sleep_time": float("nan")}}, "forward_sleep_time"),
        ({"set_internal_state": {"itl_target": float("nan")}}, "itl_target"),
        ({"configure_logging": {"log_level": "loud"}}, "log_level"),
        ({"measure_bandwidth": {"source": "d9"}}, "source"),
        ({"measure_bandwidth": {"source": "p1", "source_address": "of the caller's choice"}}, "source_address"),
    ],
)
async def test_a_bad_call_reaches_no_node(request_fields, param):
    nodes = Nodes("p1", "d1")
    with pytest.raises(RequestError) as refusal:
        await nodes.admin.call(AdminRequest(**request_fields), "", timeout_s=1)
    assert refusal.value.param == param and not any(map(len, nodes.streams.values()))
