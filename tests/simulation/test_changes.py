import asyncio
from collections import Counter

import pytest

from baton.cluster.errors import RequestError
from baton.proto.cluster_pb2 import RUNNING_FINISH, ModelState, Pause
from baton.proto.node_pb2 import Job
from baton.router.changes import staging
from baton.router.changes.follower import Follower
from baton.router.node_calls import NodeCalls
from tests.simulation.changing_parts import START_TENSORS, ChangingClient
from tests.simulation.changing_world import ChangingWorld, simulate


def test_under_faults_each_token_comes_from_the_weights_and_the_adapter_that_it_reports():
    tally = sum(map(simulate, range(40)), Counter())
    changes = ("update_weights", "load_adapter", "pause_generation", "release_memory", "refusals", "calls_cut_short")
    for happening in (*changes, "kills", "router_kills", "mixed", "with_adapter", "aborted_by_a_change"):
        assert tally[happening] > 3, happening


def forget_the_earlier_weights(self, node, adapters, digests, tell_node=Follower._tell_node):
    self._earlier_weights.clear()
    tell_node(self, node, adapters, digests)


PLANTED_BUGS = {
    "a page's key leaves out the model": ("baton.engine.core.scheduler.model_of", lambda job: "", "changed"),
    "nobody tells a node who has the weights": ("baton.router.changes.follower.MAX_HOLDERS", 0, "never|behind"),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    target, broken, symptom = PLANTED_BUGS[bug]
    monkeypatch.setattr(target, broken)
    monkeypatch.setattr("tests.simulation.world.MAX_EVENTS", 6000)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(150):
            simulate(seed)


def play(script, seed=0):
    """Runs `script` in a world with no faults, once its nodes are attached."""
    world = ChangingWorld(seed, calm=True)
    world.delay_s = lambda: 0.001  # so that a reply outlasts several changes

    async def after_the_start():
        await asyncio.sleep(2)
        await script(world)

    with world.loop.running():
        world.operate(after_the_start())
    world.run()


async def running(world, adapter=""):
    world.clients.append(
        client := ChangingClient(world, Job(tokens=[3], prompt_length=1, max_length=48), 1, None, adapter)
    )
    client.start()
    while not client.choices[0].tokens:
        await asyncio.sleep(0.005)
    return client


def test_an_update_lets_running_requests_finish_on_their_weights(monkeypatch):
    async def script(world):
        client = await running(world)
        await world.update("disk", RUNNING_FINISH)
        assert client.ended, "it did not finish"

    play(script)
    monkeypatch.setattr(Follower, "_tell_node", forget_the_earlier_weights)
    with pytest.raises(AssertionError, match="did not finish"):
        play(script)


def test_a_pause_overtakes_an_update_that_waits_and_outlasts_the_wait_for_a_node():
    async def script(world):
        client, router, world.may_mix = await running(world), world.routers[0], True
        update = world.operate(world.update("disk", RUNNING_FINISH, router=router))
        while not router.wanted.weights_id:
            await asyncio.sleep(0.005)
        await world.call({"pause_generation": {"mode": Pause.MODE_IN_PLACE}}, router=router)
        await update
        await asyncio.sleep(100)
        assert not client.ended
        await world.call({"continue_generation": {}})
        await asyncio.sleep(10)
        assert list(dict.fromkeys(client.choices[0].versions)) == ["default", "v1"]

    play(script)


def test_an_unload_refuses_new_requests_at_once_and_waits_for_the_old():
    async def script(world):
        await world.load("x")
        client = await running(world, "x")
        unload = world.operate(world.call({"unload_adapter": {"name": "x"}}, router=client.router))
        while client.router.wanted.adapters:
            await asyncio.sleep(0.005)
        assert not client.ended
        await unload
        assert client.choices[0].finished

    play(script)


def test_a_resume_of_memory_that_fails_leaves_it_released():
    async def script(world):
        await world.call({"release_memory": {}})
        model = next(iter(world.nodes.values())).model
        model.memory_error = "the trainer holds it"
        assert await world.call({"resume_memory": {}}) is None
        model.memory_error = ""
        await asyncio.sleep(10)
        assert all(node.model.released.kv_cache for node in world.nodes.values())
        assert not (await world.call({"resume_memory": {}})).state.released.kv_cache

    play(script)


def test_an_upload_goes_no_faster_than_the_nodes_take_it(monkeypatch):
    pieces, most_open, send = [], [], NodeCalls.send_model_call

    def counting(self, node, call):
        answer = send(self, node, call)
        pieces.extend([answer] * call.HasField("data"))
        most_open.append(sum(not each.done() for each in pieces))
        return answer

    async def script(world):
        await world.update("whole", RUNNING_FINISH)
        assert world.answered_number == 1 and max(most_open) == 2 * len(world.nodes) < len(pieces) / 4

    monkeypatch.setattr(NodeCalls, "send_model_call", counting)
    monkeypatch.setattr(staging, "PIECE_BYTES", 1)
    monkeypatch.setattr(staging, "PIECES_IN_FLIGHT", 2)
    play(script)


def test_nodes_that_read_different_tensors_refuse_the_update():
    async def script(world):
        world.outside.folders["p"] = {"a": 1, "b": 1}
        next(iter(world.nodes.values())).model._read = lambda path: {"a": 2, "b": 2}
        with pytest.raises(RequestError, match="different tensors"):
            await world.call({"update_weights": {"model_path": "p"}})

    play(script)


def test_an_update_answers_with_its_own_version_though_the_next_has_overtaken_it():
    async def script(world):
        router = world.routers[0]
        router.tell_peers = lambda generation: asyncio.sleep(1)
        await asyncio.gather(*(world.update("disk", RUNNING_FINISH, router=router) for _ in range(2)))
        assert world.answered_number == 2

    play(script)


def test_an_update_that_another_routers_changes_have_undone_is_no_success():
    async def script(world):
        client, router, world.may_mix = await running(world), world.routers[0], True
        before = router.wanted.state.weights
        update = world.operate(world.update("disk", RUNNING_FINISH, router=router))
        while not router.wanted.weights_id:
            await asyncio.sleep(0.005)
        assert not client.ended
        router.dispatcher.learn(ModelState(generation=2, author="cut off", weights=before), world.now)
        await update
        assert not world.answered_number

    play(script)


@pytest.mark.parametrize("mode", Pause.Mode.values())
def test_an_update_that_lets_requests_finish_is_refused_while_they_are_held(mode):
    async def script(world):
        await world.call({"pause_generation": {"mode": mode}})
        await world.update("disk", RUNNING_FINISH)
        assert world.tally["refusals"] == (mode != Pause.MODE_ABORT)
        await world.call({"continue_generation": {}})

    play(script)


@pytest.mark.parametrize("writes_after_s", [0, 0.02])
def test_a_trainer_that_hangs_up_on_a_waiting_update_cannot_change_what_is_served(writes_after_s):
    async def script(world):
        client, router, world.may_mix = await running(world), world.routers[0], True
        world.outside.folders["gpu"] = sent = {"a": 7, "b": 7}
        lent = {"cuda_ipc": {"gpu": "gpu", "tensors": [{}]}, "weight_version": "lent"}
        world.operate(world.call({"update_weights": lent}, router=router))
        while not router.wanted.weights_id:
            await asyncio.sleep(0.001)
        staged = [node.model.staged[router.wanted.weights_id] for node in world.nodes.values()]
        router.tasks[-1].cancel()
        await asyncio.sleep(writes_after_s)
        assert not client.ended
        for each in staged:
            each.tensors["a"] += 1
        await asyncio.sleep(5)
        assert all(node.model.tensors == (sent if writes_after_s else START_TENSORS) for node in world.nodes.values())
        await world.update("disk", RUNNING_FINISH)

    play(script)
