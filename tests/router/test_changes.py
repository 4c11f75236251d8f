import pytest

from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import RUNNING_CONTINUE, STATE_DRAINING, ModelState
from baton.proto.model_pb2 import ChangeModelRequest
from baton.router.changes.states import check_change
from baton.router.changes.wanted import Wanted
from tests.router.test_admission import Node, Router
from tests.router.test_intake import refusal, request


def test_a_request_names_one_loaded_adapter_and_a_resumed_one_keeps_its_content():
    wanted = Wanted("served")
    assert "LoRA is off" in refusal(wanted.check, request(lora_path="a")).message
    wanted.set(ModelState(adapters=[{"name": "a", "digest": "1"}, {"name": "b", "digest": "2"}]))
    for fields in ({"model": "a"}, {"model": "served:a"}, {"lora_path": "a"}, {"model": "served", "lora_path": "a"}):
        assert wanted.digest_for(request(**fields)) == "1"
    error = refusal(wanted.check, request(model="c"))
    assert error.code == pb.ERROR_CODE_MODEL_NOT_FOUND and "'a', 'b'" in error.message
    assert refusal(wanted.check, request(model="a", lora_path="b")).param == "lora_path"
    assert wanted.digest_for(request(model="a", resume={"accepted": {"adapter_digest": "0"}})) == "0"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"data": b"x"}, "change"),
        ({"update_weights": {}}, "source"),
        ({"update_weights": {"model_path": "p", "weight_version": "a\nb"}}, "weight_version"),
        ({"load_adapter": {"name": "served", "path": "p"}}, "name"),
        ({"load_adapter": {"name": "a" * 257, "path": "p"}}, "name"),
        ({"pause_generation": {"mode": 9}}, "mode"),
        ({"join_group": {"group_name": "g", "master_address": "h", "master_port": 1, "world_size": 2}}, "rank_offset"),
    ],
)
def test_a_bad_change_is_refused_by_its_field(change, field):
    assert refusal(check_change, ChangeModelRequest(**change), "served").param == field


async def test_an_event_never_joins_the_tokens_of_two_versions():
    router = Router()
    node = Node(router, "d")
    await router.start(max_new_tokens=3)
    node.sample(node.jobs[0])
    state = ModelState(generation=1, weights={"id": "new", "version": "v1", "running": RUNNING_CONTINUE})
    router.dispatcher.learn(state, 0)
    assert len(node.jobs) == 1 and node.cancels == [node.jobs[0].attempt]
    node.member.holdings.weights.CopyFrom(state.weights)
    node.member.capacity.fingerprint.weights = "new"
    node.say(member=node.member)
    assert node.jobs[1].weights == "new"
    node.sample(node.jobs[1])
    node.sample(node.jobs[1], 1, finish=pb.FINISH_REASON_LENGTH)
    events = [event for event in await router.events() if event.token_ids]
    assert [(event.weight_version, len(event.token_ids)) for event in events] == [("", 1), ("v1", 2)]


@pytest.mark.parametrize("generation", [0, 2])
async def test_nodes_that_restart_from_another_checkpoint_give_it_their_own_version(generation):
    def start(version):
        node = Node(router, f"d-{version}", fingerprint={"model": "still loading"})
        node.member.capacity.fingerprint.model, node.member.holdings.weights.version = "m", version
        node.say(member=node.member)
        return node

    router = Router()
    start("old")
    router.dispatcher.learn(ModelState(generation=generation, weights={"version": "old"}), 0)
    assert router.admission.limits()
    router.dispatcher.on_node_lost("d-old", 0)
    await router.start()
    node = start("new")
    node.sample(node.jobs[0], finish=pb.FINISH_REASON_LENGTH)
    assert {event.weight_version for event in await router.events()} == {"new"}
    assert router.dispatcher.fleet.wanted.state.weights.version == "new"


@pytest.mark.parametrize("path", ["", "/overwritten"])
async def test_the_last_node_with_the_weights_stays_until_another_has_them(path):
    router = Router()
    holder, behind = Node(router, "d1"), Node(router, "d2")
    router.dispatcher.learn(ModelState(generation=1, weights={"id": "new", "path": path}), 0)
    holder.member.holdings.weights.id, holder.member.state = "new", STATE_DRAINING
    holder.say(member=holder.member)
    assert not holder.released
    behind.member.holdings.weights.id = "new"
    behind.say(member=behind.member)
    assert holder.released
