"""Nodes, routers and callers whose model changes. Both followers and the router's change maker are the real ones."""

import asyncio
import math
from functools import partial

from baton.cluster.errors import RequestError
from baton.node.follower import Follower, Origin
from baton.proto.cluster_pb2 import STATE_DRAINING, STATE_PAUSED, STATE_READY
from baton.proto.inference_pb2 import ERROR_CODE_MODEL_NOT_FOUND, Accepted, GenerateRequest
from baton.proto.node_pb2 import EngineCommand, Peer, RouterFrame
from baton.router.changes.maker import ChangeMaker
from baton.router.node_calls import NodeCalls
from tests.node.fakes import FakeModel
from tests.simulation.clients import Choice, Client
from tests.simulation.model import kv, next_token
from tests.simulation.parts import Node, Router

START_TENSORS = {"a": 0, "b": 0}
START_VERSION = "default"


def model_number(tensors, adapter):
    return hash((tensors["a"], tensors["b"], int(adapter or 0)))


class ChangingNode(Node):
    def __init__(self, world, role):
        super().__init__(world, role)
        self.model = world.outside.models[self.member.id] = FakeModel(world.outside, START_TENSORS)
        self.follower = Follower(
            Peer(id=self.member.id), self.worker, self.model, Origin(START_VERSION, "start"), self._start
        )
        self.runner.model_for = self._model_for
        self.member.capacity.max_adapters, self.member.capacity.adapter_slots = 4, 3
        self._alarm = math.inf
        self._publish()

    def on_attached(self, router_id):
        self.post(EngineCommand(frame=RouterFrame(router_id=router_id)))

    def drain(self):
        super().drain()
        self.post(EngineCommand(leaving=True))

    def die(self):
        self.world.outside.models.pop(self.member.id, None)
        super().die()

    def _start(self, work):
        self.later(self.world.delay_s(), lambda: (work(), self.wake()))

    def _model_for(self, job):
        assert not self.model.released.ByteSize(), "a step ran in released memory"
        assert not job.adapter or job.adapter in self.model.adapters, "a step ran without its adapter"
        return model_number(self.model.tensors, job.adapter)

    def _work(self, events):
        follower, now = self.follower, self.world.now
        for event in events:
            follower.handle(event, now)
        self.worker.step(now)
        follower.advance(now)
        self._publish()
        # A node goes on trying for an adapter that nobody has, and the run must end all the same.
        if follower.deadline < (self._alarm if self._alarm > now else math.inf) and not self.world.is_over:
            self._alarm = max(follower.deadline, now)
            self.later(self._alarm - now, self.wake)
        return follower.take_report()

    def _publish(self):
        member, follower = self.member, self.follower
        member.wanted.CopyFrom(follower.wanted)
        member.holdings.CopyFrom(follower.holdings)
        member.capacity.fingerprint.weights = follower.fingerprint
        if member.state != STATE_DRAINING:
            member.state = STATE_PAUSED if follower.obstacle else STATE_READY


class Frames:
    """What `NodeCalls` takes for a stream."""

    def __init__(self, stream):
        self.stream = stream

    def message(self, weight=1):
        frame = RouterFrame()
        self.stream.world.later(0, partial(self.stream.command, frame))
        return frame


class ChangingRouter(Router):
    def __init__(self, world):
        super().__init__(world)
        self.wanted = self.dispatcher.fleet.wanted
        self.calls = NodeCalls()
        self.maker = ChangeMaker(self.id, self.dispatcher, self.calls, world.rng, lambda: world.now)
        self.tasks = []
        self._streams = {}
        self.dispatcher.follower.send = lambda node_id, needs: self._streams[node_id].command(RouterFrame(needs=needs))
        self.dispatcher.follower.listeners.append(self._on_news)
        for node in world.nodes.values():  # as it would from membership
            self.dispatcher.learn(node.member.wanted, world.now)

    def on_frame(self, stream, frame):
        node_id = stream.node.member.id
        if self._streams.get(node_id) is not stream:
            self._streams[node_id] = stream
            self.calls.on_attached(node_id, Frames(stream))
        super().on_frame(stream, frame)
        self.calls.on_answers(node_id, frame.answers)

    def lose(self, node):
        super().lose(node)
        self._streams.pop(node.member.id, None)
        self.calls.on_node_lost(node.member.id)

    def die(self):
        super().die()
        for task in self.tasks:
            task.cancel()

    async def tell_peers(self, generation):
        while any(peer.alive and peer.wanted.state.generation < generation for peer in self.world.routers):
            await asyncio.sleep(0.05)

    def _on_news(self):
        self.world.versions.setdefault(self.wanted.state.weights.version, self.wanted.state.weights)
        self.tick_soon()

    def _tick(self):
        super()._tick()
        if any(node.draining and not node.released for node in self.dispatcher.fleet.nodes.values()):
            self.tick_soon()


class ChangingClient(Client):
    """It checks each token against the weights that the router names for it."""

    def __init__(self, world, job, n, stop_token, adapter):
        super().__init__(world, job, n, stop_token)
        self.choices = [ChangingChoice(self, index) for index in range(n)]
        self.adapter, self.accepted, self.least_number = adapter, None, 0

    def start(self):
        world = self.world
        if self.ended:
            return
        router = world.rng.choice([router for router in world.routers if router.alive])
        if not router.dispatcher.fleet.started():
            world.later(0.1, self.start)
            return
        journals = [choice.new_journal() for choice in self.unfinished]
        try:
            request = GenerateRequest(lora_path=self.adapter)
            digest = self.accepted.adapter_digest if self.accepted else router.wanted.digest_for(request)
            for journal in journals:
                journal.job.adapter, journal.on_abort = digest, self.on_abort
            goes_on = router.dispatcher.follower.bind(journals, self.accepted)
        except RequestError as error:
            assert error.code == ERROR_CODE_MODEL_NOT_FOUND
            self.aborted = True
            return
        self.router, self.first, self.digest = router, self.unfinished[0], digest
        if not self.accepted:
            self.least_number = world.answered_number
        if goes_on:
            router.dispatcher.submit_choices(journals, world.now)
            router.tick_soon()
        else:
            self.on_abort()

    def on_abort(self):
        assert self.world.has_aborted, "a request was aborted although nobody had asked"
        self.world.tally["aborted_by_a_change"] += not self.ended
        self.abort()

    def on_error(self, error):
        # Replaced content, or a folder that is gone, lives only as long as a node that holds it.
        if self.digest and not any(self.digest in model.adapters for model in self.world.outside.models.values()):
            self.aborted = True
        else:
            self.error = error


class ChangingChoice(Choice):
    def __init__(self, client, index):
        super().__init__(client, index)
        self.versions = []

    def right_answer(self):
        """Each token follows the history before it, on one version of the weights and the adapter's first content."""
        job, answer, world = self.job, [], self.client.world
        for index, version in enumerate(self.versions[: len(self.tokens)]):
            model = model_number(world.tensors_of(version), self.client.digest)
            history = [*job.tokens, *self.tokens[:index]]
            answer.append(next_token(job, [kv(job, *pair, model) for pair in enumerate(history)]))
        return answer

    def on_placed(self):
        job = self.journal.job
        self.client.accepted = self.client.accepted or Accepted(weights_id=job.weights, adapter_digest=job.adapter)

    def on_output(self, output):
        version, client = self.journal.version or START_VERSION, self.client
        assert client.world.versions[version].number >= client.least_number, "an answered update was not seen"
        self.versions[len(self.tokens) :] = [version]
        super().on_output(output)

    def on_error(self, error):
        self.client.on_error(error)
