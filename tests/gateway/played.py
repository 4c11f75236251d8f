"""Replies that a test writes out, event by event, for the scripted router to play."""

import asyncio

import openai

from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import MODEL

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH
HANG = object()
GONE = {"error": {"code": pb.ERROR_CODE_UNAVAILABLE, "message": "gone"}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"z": {}, "a": {}}}}
THINKS_AND_CALLS = [
    {"token_ids": [1], "reasoning_text": "Two "},
    {"token_ids": [2], "reasoning_text": "cities.", "text": "Let "},
    {"token_ids": [3], "text": "me see."},
    {"token_ids": [4], "tool_calls": [{"id": "call_a", "name": "weather"}]},
    {"token_ids": [5], "tool_calls": [{"arguments": '{"city": '}]},
    {"token_ids": [6], "tool_calls": [{"arguments": '"Oslo"}'}, {"index": 1, "id": "call_b", "name": "weather"}]},
    {
        "token_ids": [7],
        "tool_calls": [{"index": 1, "arguments": '{"city": "Rome"}'}],
        "cached_tokens": 3,
        "finish": {"reason": STOP, "completion_tokens": 7, "reasoning_tokens": 2, "called_tools": True},
    },
]


def accepted(request, prompt_tokens=7):
    return {"accepted": {"rid": request.rid, "model": MODEL, "prompt_tokens": prompt_tokens}}


def play(gateway, script):
    """`script` is the events that follow `accepted`, or a function from a request to all of them."""

    async def reply(start, queue):
        for event in script(start.request) if callable(script) else [accepted(start.request), *script]:
            if event is HANG:
                await asyncio.Future()
            queue.put_nowait(pb.GenerateEvent(tag=start.tag, **event))
            await asyncio.sleep(0.003)  # so that most events travel alone

    gateway.router._reply = reply


def sdk_of(gateway):
    """It validates every reply against its own types."""
    url = f"{gateway.url}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)
