import asyncio
import random
from unittest.mock import patch

import grpc
import pytest

from baton import AsyncBaton, Baton, RequestError
from baton.client.client import Client
from baton.client.inbox import Inbox
from baton.client.options import build_request
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import ScriptedRouter, reply_text, scripted_router, token_text, until
from tests.client.test_client import collect, connected


class RouterWithChoices(ScriptedRouter):
    """Choice c has the tokens 0 to c + 1, and the choices take turns."""

    def __init__(self):
        super().__init__()
        self.sessions = set()

    async def _reply(self, start, events):
        request = start.request
        if request.session_params.id not in {"", *self.sessions}:
            self.error = pb.Error(code=pb.ERROR_CODE_SESSION_NOT_FOUND)
            await super()._reply(start, events)
            self.error = None
            return
        if request.sampling_params.n < 2:
            await super()._reply(start, events)
            return
        done = {each.index: len(each.output_ids) for each in request.resume.choices}
        done = done or dict.fromkeys(range(request.sampling_params.n), 0)
        events.put_nowait(pb.GenerateEvent(tag=start.tag, accepted={"rid": request.rid}))
        for position in range(request.sampling_params.n + 1):
            await until(lambda position=position: position < self.pause_at)
            for choice in (choice for choice in done if done[choice] <= position <= choice + 1):
                event = pb.GenerateEvent(tag=start.tag, choice=choice, token_ids=[position], text=token_text(position))
                if position == choice + 1:
                    event.finish.reason = pb.FINISH_REASON_STOP
                events.put_nowait(event)

    async def OpenSession(self, request, context):
        self.sessions.add(request.session_id)
        return pb.OpenSessionResponse(session_id=request.session_id)

    async def CloseSession(self, request, context):
        if request.session_id not in self.sessions:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such session")
        self.sessions.remove(request.session_id)
        return pb.CloseSessionResponse()


@pytest.fixture
async def routers():
    with patch("tests.client.scripted_router.ScriptedRouter", RouterWithChoices):
        async with scripted_router() as first, scripted_router() as second:
            yield first, second


def in_session(session_id):
    return pb.GenerateRequest(text="hi", session_params={"id": session_id})


def random_event(rng, calls_begun):
    choice, index = rng.randrange(3), rng.randrange(2)
    event = pb.GenerateEvent(choice=choice, token_ids=[rng.randrange(99)], entropies=[rng.randrange(9)])
    event.text, event.reasoning_text = rng.choices(["", "a", "é🙂"], k=2)
    event.hidden_states.CopyFrom(pb.Matrix(columns=1, data=rng.randbytes(4)))
    if rng.random() < 0.5:
        opening = {} if (choice, index) in calls_begun else {"id": f"id{index}", "name": f"name{index}"}
        calls_begun.add((choice, index))
        event.tool_calls.add(index=index, arguments=rng.choice("xyz"), **opening)
    return event


def content(events):
    """All that the events say, whatever their boundaries."""
    said = {}
    for event in events:
        fields = {name: getattr(event, name) for name in ("text", "reasoning_text", "token_ids", "entropies")}
        for name, value in [*fields.items(), ("hidden_states", event.hidden_states.data)]:
            said.setdefault((event.choice, name), []).extend(value)
        for call in event.tool_calls:
            for name in ("id", "name", "arguments"):
                said.setdefault((event.choice, call.index, name), []).extend(getattr(call, name))
    return said


async def test_merging_keeps_choices_apart_and_loses_nothing():
    rng = random.Random(0)
    for _ in range(200):
        inbox, calls_begun, read = Inbox(), set(), []
        events = [random_event(rng, calls_begun) for _ in range(rng.randint(1, 30))]
        expected = content(events)
        for event in events:
            inbox.put(event)
            if rng.random() < 0.3:
                read.append(await inbox.get())
        inbox.fail(RequestError("the end"))
        with pytest.raises(RequestError):
            for _ in range(4):
                read.append(await inbox.get())
        assert content(read) == expected


async def test_only_unfinished_choices_go_on_at_another_router(routers):
    first, second = routers
    first.pause_at = 2
    async with connected(first) as client:
        events, seen = client.generate(pb.GenerateRequest(text="hi", sampling_params={"n": 3})), []
        while sum(len(event.token_ids) for event in seen) < 6:
            seen.append(await anext(events))
        await first.kill()
        client.set_routers([second.address])
        seen += await collect(events)
    resumed = [(each.index, each.output_ids, each.text_length) for each in second.last_request.resume.choices]
    assert resumed == [(choice, [0, 1], len(reply_text(2))) for choice in (1, 2)]
    for choice in range(3):
        assert "".join(event.text for event in seen if event.choice == choice) == reply_text(choice + 2)
    assert sum(event.HasField("accepted") for event in seen) == 1


async def test_a_new_client_finds_a_session_on_whichever_router_holds_it(routers):
    for number in range(8):
        holder = routers[number % 2]
        holder.sessions.add(session_id := f"session-{number}")
        async with Client([router.address for router in routers]) as client:
            assert (await collect(client.generate(in_session(session_id))))[-1].HasField("finish")
            await client.close_session(session_id)
            assert not holder.sessions
            with pytest.raises(RequestError, match="No router holds"):
                await client.close_session(session_id)


async def test_a_session_opens_where_other_clients_ask_first(routers):
    async with connected(*routers) as opener, connected(*reversed(routers)) as other:
        for _ in range(10):
            await collect(other.generate(in_session(await opener.open_session())))
    assert sum(len(router.starts) for router in routers) == 10


@pytest.mark.parametrize("count", [1, 2])
async def test_a_session_that_is_lost_with_its_router_fails_without_waiting_for_one(routers, count):
    routers[0].sessions.add("mine")
    routers[0].pause_at = 2
    async with connected(*routers[:count], router_wait_s=3600) as client:
        events = client.generate(in_session("mine"))
        await anext(events)
        await routers[0].kill()
        for attempt in (events, client.generate(in_session("mine"))):
            with pytest.raises(RequestError, match="lost with its router") as failure:
                await collect(attempt)
            assert failure.value.code == pb.ERROR_CODE_SESSION_NOT_FOUND


async def test_a_batch_returns_each_prompts_choices_in_order(routers):
    async with AsyncBaton(",".join(router.address for router in routers)) as client:
        replies = await client.generate_batch(["a", [1, 2]], n=2, rid="r")
    assert [(reply.rid, reply.choice, reply.text) for reply in replies] == [
        (rid, choice, reply_text(choice + 2)) for rid in ("r_0", "r_1") for choice in (0, 1)
    ]


async def test_the_blocking_client_cancels_a_dropped_stream_and_fails_what_is_open_when_it_closes(routers):
    router = routers[0]
    router.pause_at = 1
    client = Baton(router.address)
    assert await asyncio.to_thread(lambda: next(client.stream("hi")).token_ids) == [0]
    await until(lambda: not router.open)
    waiting = asyncio.create_task(asyncio.to_thread(client.generate, "hi"))
    await until(lambda: router.open)
    await asyncio.to_thread(client.close)
    for call in (waiting, asyncio.to_thread(client.generate, "hi")):
        with pytest.raises(RequestError, match="closed"):
            await call


def test_plain_values_become_a_request():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"b": 1, "a": 2}}}
    options = {"tools": [tool], "tool_choice": tool, "stop": "x", "seed": None, "session": "s", "after": "r"}
    assert build_request(
        messages, options | {"chat_template_kwargs": {"k": True}, "temperature": 0}
    ) == pb.GenerateRequest(
        chat={
            "messages": [
                {"role": "user", "parts": ["hi"]},
                {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]},
            ],
            "tools": [{"name": "f", "parameters_json": '{"b": 1, "a": 2}'}],
            "tool_choice": pb.TOOL_CHOICE_NAMED,
            "tool_name": "f",
            "chat_template_kwargs": {"k": True},
        },
        sampling_params={"stop": ["x"], "temperature": 0},
        session_params={"id": "s", "rid": "r"},
    )


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": []}, "tools"),
        ({"top_k": "2"}, "top_k"),
        ({"regex": "a", "ebnf": "b"}, "ebnf"),
        ({"after": "r"}, "after"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(options, param):
    with pytest.raises(RequestError) as failure:
        build_request("hi", options)
    assert failure.value.param == param
    assert build_request("hi", {"top_k": 2, "regex": "a"}).sampling_params.top_k == 2
    with pytest.raises(TypeError, match="max_tokens"):
        build_request("hi", {"max_tokens": 1})
