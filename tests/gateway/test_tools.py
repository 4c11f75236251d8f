"""Tools, reasoning and forms, on the chat route."""

import json

import openai
import pydantic

from baton.gateway import chat, completions
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import MODEL
from tests.gateway.played import LENGTH, THINKS_AND_CALLS, WEATHER, play, sdk_of
from tests.gateway.served import BODIES, CHAT, COMPLETIONS, chunks_of, error_of

TOOL = {"type": "function", "function": WEATHER}


class Weather(pydantic.BaseModel):
    city: str


async def test_the_openai_client_reads_calls_and_sends_its_own_objects_back(gateway):
    play(gateway, THINKS_AND_CALLS)
    asked = dict(BODIES[CHAT], model=MODEL, tools=[openai.pydantic_function_tool(Weather, name="weather")])
    async with sdk_of(gateway) as sdk:
        parsed = await sdk.chat.completions.parse(**asked)
        async with sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for reply in (parsed, streamed):
            message = reply.choices[0].message
            assert (message.reasoning_content, message.content) == ("Two cities.", "Let me see.")
            assert [call.function.parsed_arguments.city for call in message.tool_calls] == ["Oslo", "Rome"]
            assert reply.choices[0].finish_reason == "tool_calls"
            assert reply.usage.completion_tokens_details.reasoning_tokens == 2
            for turn in (message, message.model_dump()):
                result = {"role": "tool", "tool_call_id": "call_a", "content": "rain"}
                await sdk.chat.completions.create(model=MODEL, messages=[turn, result])
                calls = [
                    {"index": 0, "id": "call_a", "name": "weather", "arguments": '{"city": "Oslo"}'},
                    {"index": 1, "id": "call_b", "name": "weather", "arguments": '{"city": "Rome"}'},
                ]
                sent = {"content": "Let me see.", "reasoning_content": "Two cities.", "tool_calls": calls}
                assert gateway.router.last_request.chat == pb.Chat(messages=[{"role": "assistant", **sent}, result])


async def test_only_a_calls_first_delta_has_its_id_type_and_name(gateway):
    play(gateway, THINKS_AND_CALLS[3:])
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(await gateway.post(CHAT, stream=True))]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    for index, call_id in enumerate(["call_a", "call_b"]):
        first, *rest = (piece for piece in pieces if piece["index"] == index)
        assert (first["id"], first["type"], first["function"]["name"]) == (call_id, "function", "weather")
        assert all(piece.keys() == {"index", "function"} and "name" not in piece["function"] for piece in rest)
    assert (await gateway.post(CHAT)).json()["choices"][0]["message"]["content"] is None

    play(gateway, [*THINKS_AND_CALLS[3:5], {"finish": {"reason": LENGTH, "called_tools": True}}])
    assert (await gateway.post(CHAT)).json()["choices"][0]["finish_reason"] == "length"


def test_tools_and_the_templates_switches_reach_the_router():
    def sent(**fields):
        return chat.translate(BODIES[CHAT] | {"tools": [TOOL]} | fields).request.chat

    (tool,) = sent().tools
    assert list(json.loads(tool.parameters_json)["properties"]) == ["z", "a"] and not tool.HasField("description")
    assert sent(tool_choice="required").tool_choice == pb.TOOL_CHOICE_REQUIRED
    assert sent(tool_choice="none").tool_choice == pb.TOOL_CHOICE_NONE
    named = {"type": "function", "function": {"name": "clock"}}
    assert (sent(tool_choice=named).tool_choice, sent(tool_choice=named).tool_name) == (pb.TOOL_CHOICE_NAMED, "clock")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    narrowed = sent(tools=[TOOL, named], tool_choice=allowed)
    assert (narrowed.tool_choice, [each.name for each in narrowed.tools]) == (pb.TOOL_CHOICE_REQUIRED, ["clock"])
    switches = dict.fromkeys(["parallel_tool_calls", "add_generation_prompt", "separate_reasoning"], False)
    switches["continue_final_message"] = True
    assert sent(tools=None, **switches) == pb.Chat(**BODIES[CHAT], **switches)


def test_every_name_for_a_form_gives_the_same_request():
    schema = {"type": "integer"}
    as_schema, as_object = {"json_schema": '{"type":"integer"}'}, {"json_schema": '{"type":"object"}'}
    for fields, expected in (
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}, as_schema),
        ({"response_format": {"type": "json_object"}}, as_object),
        ({"structured_outputs": {"json_object": True}}, as_object),
        ({"response_format": {"type": "text"}, "regex": ""}, {"regex": ""}),
        *(
            ({name: value}, as_schema)
            for name in ("json_schema", "guided_json")
            for value in (schema, *as_schema.values())
        ),
        ({"structured_outputs": {"json": schema}}, as_schema),
        *(({name: "a"}, {"regex": "a"}) for name in ("regex", "guided_regex")),
        ({"structured_outputs": {"regex": "a"}}, {"regex": "a"}),
        *(({name: "a"}, {"ebnf": "a"}) for name in ("ebnf", "guided_grammar")),
        ({"structured_outputs": {"grammar": "a"}}, {"ebnf": "a"}),
        *(({name: ["a"]}, {"choices": {"texts": ["a"]}}) for name in ("choices", "guided_choice")),
        ({"structured_outputs": {"choice": []}}, {"choices": {}}),
    ):
        for module, path in ((chat, CHAT), (completions, COMPLETIONS)):
            params = module.translate(BODIES[path] | {"max_tokens": 1} | fields).request.sampling_params
            assert params == pb.SamplingParams(max_new_tokens=1, **expected), fields


def test_the_other_extensions_reach_the_router():
    fields = {"min_tokens": 2, "include_stop_str_in_output": True, "custom_logit_processor": "p", "suffix": "s"}
    request = completions.translate(BODIES[COMPLETIONS] | fields | {"custom_params": {"a": 1}, "max_tokens": 0}).request
    assert request.suffix == "s" and request.sampling_params == pb.SamplingParams(
        max_new_tokens=0, min_new_tokens=2, no_stop_trim=True, custom_logit_processor="p", custom_params_json='{"a":1}'
    )


async def test_a_bad_grammar_is_refused_under_the_name_that_the_caller_used(gateway):
    gateway.router.error = pb.Error(code=pb.ERROR_CODE_INVALID_REQUEST, message="json_schema: no", param="json_schema")
    for name, value in (("guided_json", {}), ("response_format", {"type": "json_object"})):
        error = error_of(await gateway.post(CHAT, **{name: value}))
        assert (error["param"], error["message"]) == (name, f"{name}: no")
