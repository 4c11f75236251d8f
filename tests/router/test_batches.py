"""Batches through the real stream, admission and dispatcher. The queue holds two requests."""

import asyncio

import pytest

from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ModelState
from baton.proto.node_pb2 import Job
from baton.router import admission, batches
from baton.router.multiplex import Multiplexed
from baton.router.node_streams import _Link
from tests.router.test_admission import Node, Router, until
from tests.router.test_intake import request, resume


class Caller:
    def __init__(self):
        self.router = Router()
        self.node = Node(self.router, "d", computes_prompts=True, max_running_requests=2)
        self.stream = Multiplexed(self.router.admission)
        self.router.stream = self.stream.events
        self.tags = 0

    async def send(self, *requests, size=0, cancels=()):
        async def messages():
            yield message

        message = pb.MultiplexRequest(cancels=cancels)
        for each in requests:
            self.tags += 1
            message.starts.add(tag=self.tags, request=each, batch=size, batch_size=size)
        await self.stream.read(messages())

    async def errors(self):
        self.stream.cancel_all()
        return [event.error for event in await self.router.events() if event.HasField("error")]


@pytest.fixture
def caller():
    return Caller()


async def test_no_request_runs_until_its_whole_batch_has_arrived_and_is_prepared(caller):
    await caller.send(request(), request(), size=3)
    assert not caller.node.jobs
    await caller.send(request(logit_bias={5: 1}), size=3)  # which is prepared in a thread
    async with asyncio.timeout(30):
        while not caller.node.jobs:
            await asyncio.sleep(0)
    assert len(caller.node.jobs) == 3


async def test_a_batch_that_does_not_fit_the_queue_is_refused_whole_and_leaves_its_room(caller):
    await caller.send(request())
    await caller.send(*[request()] * 5, size=5)
    assert len(caller.node.jobs) == len(caller.router.admission.open) == 1
    await caller.send(*[request()] * 3, size=3)
    assert len(caller.node.jobs) == 4
    assert [error.code for error in await caller.errors()] == [pb.ERROR_CODE_OVERLOADED] * 5


async def test_a_batch_larger_than_the_queue_needs_only_an_empty_one(caller, monkeypatch):
    monkeypatch.setattr(admission, "BATCH_ROOM", 2)
    await caller.send(*[request()] * 9, size=9)
    await caller.send(*[request()] * 8, size=8)
    assert len(caller.node.jobs) == 9 and len(await caller.errors()) == 8


async def test_one_bad_request_refuses_its_batch_and_is_heard_first(caller):
    await caller.send(request(), request(temperature=-1), request(), size=3)
    first, *others = await caller.errors()
    assert not caller.node.jobs and "temperature" in first.param
    assert [error.message for error in others] == [f"its batch was refused: {first.message}"] * 2


async def test_a_cancel_ends_only_its_own_request(caller):
    await caller.send(request(), request(), size=3, cancels=[1])
    await caller.send(request(), size=3)
    assert len(caller.node.jobs) == 2


async def test_a_batch_that_never_becomes_whole_gives_its_places_up(caller, monkeypatch):
    monkeypatch.setattr(batches, "ARRIVAL_TIMEOUT_S", 0.01)
    await caller.send(request(), request(), size=3)
    await until(lambda: not caller.router.admission.open)
    assert [error.message for error in await caller.errors()] == ["only 2 of the batch's 3 requests arrived"] * 2


async def test_the_jobs_of_one_turn_share_a_frame_until_it_is_large():
    link = _Link()
    for job in [Job(tokens=range(2000))] * 256 + [Job(input_embeds=bytes(8 << 20))] * 2:
        link.submit(job)
    link.frames.close()
    assert [len(frame.jobs) async for frame in link.frames] == [257, 1]


async def test_a_request_that_ends_as_its_batch_starts_lets_none_start_twice(caller):
    weights = {"id": "new", "running": "RUNNING_ABORT"}
    caller.node.member.holdings.weights.id = "new"
    caller.node.member.wanted.CopyFrom(ModelState(generation=1, weights=weights))
    caller.node.say(member=caller.node.member)
    await caller.send(request(), request(resume=resume()), request(), size=3)
    await until(lambda: caller.node.jobs)
    assert len(caller.node.jobs) == 2 and not await caller.errors()
