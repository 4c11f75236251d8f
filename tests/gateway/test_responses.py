import json
from itertools import groupby

import openai
import pydantic
import pytest

from baton.gateway import responses
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import MODEL
from tests.gateway.played import GONE, LENGTH, STOP, THINKS_AND_CALLS, WEATHER, play, sdk_of
from tests.gateway.served import RESPONSES

TOOL = {"type": "function", **WEATHER}


class Weather(pydantic.BaseModel):
    city: str


def events_of(response):
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert (name, events[-1]["sequence_number"]) == (f"event: {events[-1]['type']}", len(events) - 1)
    return events


def kinds(events):
    return [kind for kind, _ in groupby(event["type"].removeprefix("response.") for event in events)]


async def test_a_stream_opens_fills_and_closes_one_item_after_another(gateway):
    def item(*middle):
        return ["output_item.added", *middle, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    play(gateway, THINKS_AND_CALLS)
    events = events_of(await gateway.post(RESPONSES, stream=True, tools=[TOOL]))
    call = item("function_call_arguments.delta", "function_call_arguments.done")
    items = [*text("reasoning_text"), *text("output_text"), *call, *call]
    assert kinds(events) == ["created", "in_progress", *items, "completed"]
    final = events[-1]["response"]
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for index, whole in enumerate(["Two cities.", "Let me see.", '{"city": "Oslo"}', '{"city": "Rome"}']):
        deltas = [event for event in events if event.get("item_id") == final["output"][index]["id"]]
        assert "".join(event.get("delta", "") for event in deltas) == whole
        assert {event["output_index"] for event in deltas} == {index}

    # OpenAI's schema requires these even where its client does not.
    assert {"error", "incomplete_details", "instructions", "metadata", "temperature", "top_p"} <= final.keys()
    assert final["tools"] == [TOOL | {"strict": None}] and final["store"] is False
    assert final["output"][1]["content"][0]["logprobs"] == []
    assert final["usage"] == {
        "input_tokens": 7,
        "input_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 14,
    }


async def test_the_openai_client_reads_items_and_sends_its_own_objects_back(gateway):
    play(gateway, THINKS_AND_CALLS)
    asked = {"model": MODEL, "input": "hi", "tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    async with sdk_of(gateway) as sdk:
        parsed = await sdk.responses.parse(**asked)
        async with sdk.responses.stream(**asked) as stream:
            streamed = await stream.get_final_response()
        for reply in (parsed, streamed):
            assert (reply.output[0].content[0].text, reply.output_text) == ("Two cities.", "Let me see.")
            assert [call.parsed_arguments.city for call in reply.output[2:]] == ["Oslo", "Rome"]
            for items in (reply.output, [item.model_dump() for item in reply.output]):
                result = {"type": "function_call_output", "call_id": "call_a", "output": "rain"}
                question = {"role": "user", "content": [{"type": "input_text", "text": "hi"}]}
                await sdk.responses.create(model=MODEL, instructions="Be brief.", input=[question, *items, result])
                calls = [
                    {"index": 0, "id": "call_a", "name": "weather", "arguments": '{"city": "Oslo"}'},
                    {"index": 1, "id": "call_b", "name": "weather", "arguments": '{"city": "Rome"}'},
                ]
                assert list(gateway.router.last_request.chat.messages) == [
                    pb.ChatMessage(role="system", content="Be brief."),
                    pb.ChatMessage(role="user", content="hi"),
                    pb.ChatMessage(
                        role="assistant", content="Let me see.", reasoning_content="Two cities.", tool_calls=calls
                    ),
                    pb.ChatMessage(role="tool", content="rain", tool_call_id="call_a"),
                ]

        play(gateway, [{"text": '{"city": "Oslo"}', "finish": {"reason": STOP}}])
        assert (await sdk.responses.parse(model=MODEL, input="hi", text_format=Weather)).output_parsed.city == "Oslo"
        assert json.loads(gateway.router.last_request.sampling_params.json_schema)["required"] == ["city"]


async def test_a_reply_that_is_cut_short_or_fails_never_says_completed(gateway):
    play(gateway, [{"text": "a", "finish": {"reason": LENGTH}}])
    reply = (await gateway.post(RESPONSES, max_output_tokens=1)).json()
    assert (reply["status"], reply["output"][0]["status"]) == ("incomplete", "incomplete")
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert kinds(events_of(await gateway.post(RESPONSES, stream=True)))[-1] == "incomplete"

    play(gateway, [{"text": "a"}, GONE])
    *_, error, failed = events_of(await gateway.post(RESPONSES, stream=True))
    assert (error["type"], error["message"], failed["response"]["status"]) == ("error", "gone", "failed")
    async with sdk_of(gateway) as sdk:
        with pytest.raises(openai.APIError, match="gone"):
            async with sdk.responses.stream(model=MODEL, input="hi") as stream:
                await stream.until_done()


def test_text_between_two_calls_splits_neither():
    reply = responses.translate({"input": "hi"}).reply
    reply.chunks(pb.GenerateEvent(accepted={}, tool_calls=[{"id": "a", "name": "f", "arguments": "{"}]))
    pieces = [{"arguments": "}"}, {"index": 1, "id": "b", "name": "f", "arguments": "[]"}]
    *_, last = reply.chunks(pb.GenerateEvent(text="and", tool_calls=pieces, finish={"reason": STOP}))
    assert [item.get("arguments") for item in last["response"]["output"]] == ["{}", None, "[]"]


async def test_parallel_tool_calls_reaches_the_router_only_if_it_was_given(gateway):
    for given in (None, True):
        assert (await gateway.post(RESPONSES, parallel_tool_calls=given)).json()["parallel_tool_calls"] is True
        assert gateway.router.last_request.chat.HasField("parallel_tool_calls") == bool(given)
