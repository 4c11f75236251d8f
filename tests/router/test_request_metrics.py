"""A request counts on one router, once."""

import pytest
from prometheus_client import CollectorRegistry

from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, STATE_DRAINING
from baton.router.multiplex import Multiplexed
from baton.router.request_metrics import RequestMetrics
from tests.router.test_admission import Node, Router
from tests.router.test_intake import request


@pytest.fixture
def router():
    router, registry = Router(), CollectorRegistry()
    router.admission.observers.append(RequestMetrics(registry))

    def counts():
        samples = (sample for family in registry.collect() for sample in family.samples if sample.value)
        return {
            " ".join([name.removeprefix("baton_router_").removesuffix("_total"), *labels.values()]): value
            for name, labels, value, *_ in samples
            if name.endswith(("_total", "token_seconds_count")) and "per_output" not in name
        }

    router.counts = counts
    return router


async def test_several_choices_through_a_failover_are_one_request(router):
    first, second = Node(router, "d1"), Node(router, "d2")
    await router.start(n=2, input_ids={"ids": [7, 8, 9]})
    first.sample(first.jobs[0])
    router.dispatcher.on_node_lost("d1", 0)
    for index in range(2):
        second.sample(second.jobs[index], finish=pb.FINISH_REASON_LENGTH)
    expected = {"requests length": 1, "tokens prompt": 3, "tokens completion": 3}
    assert router.counts() == expected | {"time_to_first_token_seconds_count": 1}


async def test_a_request_that_moves_between_routers_counts_only_where_it_ends(router):
    node, stream = Node(router, "d"), Multiplexed(router.admission)

    async def messages():
        yield pb.MultiplexRequest(starts=[{"request": request(rid="a", input_ids={"ids": [7]})}])

    await stream.read(messages())
    accepted = router.admission.open["a"].accepted
    node.sample(node.jobs[0])
    stream.cancel_all()
    resumed = {"rid": "a", "input_ids": {"ids": [7]}, "resume": {"accepted": accepted, "output_ids": [20]}}
    router.admission.draining = True
    await router.start(**resumed)
    router.admission.draining = False
    await router.start(**resumed)
    await router.start(**resumed)
    node.sample(node.jobs[-1], finish=pb.FINISH_REASON_STOP)
    moves = {"aborts lost": 2, "refusals draining": 1, "resumes": 3}
    assert router.counts() == moves | {"requests stop": 1, "tokens prompt": 1, "tokens completion": 2}


async def test_aborts_cancels_and_refusals_have_their_causes(router):
    Node(router, "d")
    (await router.start(input_ids={"ids": [7]})).abort()
    (await router.start(input_ids={"ids": [7]})).end()
    await router.start(n=100)
    assert router.counts() == {
        **dict.fromkeys(["requests abort", "requests cancelled", "requests overloaded"], 1),
        **dict.fromkeys(["aborts requested", "aborts cancelled", "refusals overloaded"], 1),
        "tokens prompt": 2,
    }


def test_a_node_that_drained_is_not_lost(router):
    drained, _ = Node(router, "d1"), Node(router, "d2")
    drained.member.state = STATE_DRAINING
    drained.say(member=drained.member)
    for name in ("d1", "d2", "d2"):
        router.dispatcher.on_node_lost(name, 0)
    assert router.dispatcher.lost_nodes == {ROLE_DECODE: 1}
