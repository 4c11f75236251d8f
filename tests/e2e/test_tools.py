"""Tools on a real model whose template knows nothing of them, through the openai client."""

import json

import openai
import pytest

from tests.e2e.calls import SMOLLM

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_time"}},
]
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
ASK = {"model": SMOLLM, "tools": TOOLS, "temperature": 0}


@pytest.fixture(scope="module")
def completions(smol_cluster):
    with openai.OpenAI(base_url=f"{smol_cluster.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def test_a_named_call_streams_as_it_comes_whole_and_its_result_reaches_the_model(completions):
    named = {"type": "function", "function": {"name": "get_weather"}}
    ask = ASK | {"messages": [QUESTION], "tool_choice": named, "max_tokens": 80}
    whole = completions.create(**ask)
    [choice] = whole.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert list(json.loads(call.function.arguments)) == ["city", "metric"]
    with completions.stream(**ask) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.id and streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing. " * 10}
    answer = completions.create(**ASK, messages=[QUESTION, choice.message, result], max_tokens=1)
    assert answer.usage.prompt_tokens > whole.usage.total_tokens + 40


def test_a_required_call_is_made_by_every_choice(completions):
    ask = ASK | {"messages": [QUESTION], "tool_choice": "required", "n": 2}
    calls = [call for choice in completions.create(**ask, max_tokens=80).choices for call in choice.message.tool_calls]
    assert len({call.id for call in calls}) == len(calls) == 2
    assert all(isinstance(json.loads(call.function.arguments), dict) for call in calls)
