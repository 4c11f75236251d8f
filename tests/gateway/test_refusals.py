import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cluster.errors import RequestError
from baton.gateway import body, chat, completions, conversation, native, replay
from baton.proto import inference_pb2 as pb
from tests.gateway.served import BODIES, CHAT, COMPLETIONS, GENERATE, RESPONSES, chunks_of, error_of


def nested(depth, wrap=lambda value: {"a": value}):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def said(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


REFUSED = [
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 2**32 - 1}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    (CHAT, {"tools": [{"type": "function", "name": "f"}]}, "tools[0].name"),
    (CHAT, {"tool_choice": "any"}, "tool_choice"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    (CHAT, {"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    (CHAT, {"logit_bias": {"the": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"9" * 19: 1}}, "logit_bias"),
    (CHAT, {"min_tokens": 1, "min_new_tokens": 2}, "min_tokens"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    (CHAT, said("hi", tool_call_id="a"), "messages[0].tool_call_id"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"temprature": 1}, "temprature"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": 10**400}, "temperature"),
    (CHAT, {"max_tokens": 2**63}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    (CHAT, {"priority": 2**31}, "priority"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"stop": ["a"] * 1025}, "stop"),
    (CHAT, {"stream_options": {"usage": True}}, "stream_options.usage"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
    (CHAT, said("hi", role="king"), "messages[0].role"),
    (CHAT, said(None), "messages[0].content"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content[0].image_url"),
    (CHAT, {"chat_template_kwargs": nested(17)}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"a": [10**400]}}, "chat_template_kwargs"),
    (COMPLETIONS, {"prompt": [[1], ["b"]]}, "prompt[1][0]"),
    (COMPLETIONS, {"prompt": [1, "b"]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [2**64]}, "prompt[0]"),
    (COMPLETIONS, {"best_of": 3, "n": 2}, "best_of"),
    (COMPLETIONS, {"logprobs": -1}, "logprobs"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"store": True}, "store"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"n": 2}, "n"),
    (RESPONSES, {"reasoning": {"effort": "high"}}, "reasoning.effort"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
    (GENERATE, {"image_data": ["x"]}, "image_data"),
    (GENERATE, {"text": None}, "text"),
    (GENERATE, {"input_ids": [1]}, "text"),
    (GENERATE, {"text": None, "input_ids": ["a"]}, "input_ids[0]"),
    (GENERATE, {"sampling_params": {"stop_regex": "a"}}, "sampling_params.stop_regex"),
    (GENERATE, {"sampling_params": {"top_k": 1.5}}, "sampling_params.top_k"),
]


async def test_a_field_that_is_not_honoured_is_refused_by_name(gateway):
    for path, fields, param in REFUSED:
        error = error_of(await gateway.post(path, **fields))
        assert error["param"] == param and param in error["message"], fields
    assert not gateway.router.starts


async def test_replay_keeps_the_limits_of_the_other_routes(gateway):
    many = [1] * (replay.MAX_VALUES + 1)
    for fields, cause in (
        ({"chat": {"chat_template_kwargs": nested(17)}}, "levels deep"),
        ({"chat": {"chatTemplateKwargs": {"a": many}}}, "chat_template_kwargs has more than"),
        ({"text": "a", "sampling_params": {"stop_token_ids": many}}, "values"),
        ({"input_ids": {"ids": [*many, 1.0]}}, "values"),
        ({"text": "a", "resume": {}}, "no resume"),
    ):
        assert cause in error_of(await gateway.http.post("/replay", json=fields))["message"]
    assert not gateway.router.starts
    assert (await gateway.http.post("/replay", json={"input_ids": {"ids": many}, "cache_salt": "s"})).is_success
    assert gateway.router.last_request.input_ids.ids == many and gateway.router.last_request.cache_salt == "s"


async def test_neutral_values_and_fields_without_effect_are_accepted(gateway):
    neutral = {"n": 1, "logit_bias": {}, "user": "u", "metadata": {"a": "b"}, "store": False, "stop": []}
    assert (await gateway.post(CHAT, **neutral, tools=[], response_format={"type": "text"})).is_success
    assert (await gateway.post(COMPLETIONS, **neutral, echo=False, best_of=1, suffix=None)).is_success
    assert (await gateway.post(CHAT, chat_template_kwargs=nested(conversation.MAX_KWARGS_DEPTH))).is_success
    assert (await gateway.http.post(GENERATE, content=b'\xef\xbb\xbf{"text": "after a BOM"}')).is_success


async def test_a_body_that_is_not_sound_json_is_refused_with_the_cause(gateway):
    for content, cause in (
        (b"", "not valid JSON"),
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        (b'{"text": "\\ud800"}', "not valid JSON"),
        (b'{"text": "\\udc00 b"}', "not valid JSON"),
        (b'{"text": "a", "priority": NaN}', "not valid JSON"),
        (b'{"text": "a", "priority": 1e999}', "out of range"),
        (b'{"text": "a", "priority": %b}' % (b"9" * 100_000), "out of range"),
        ('{"text": "a"}'.encode("utf-16"), "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 1_000_000, "levels deep"),
        (b"[" + b"[]," * 200_000 + b"1]", "arrays and objects"),
        (b"[" + b'"",' * 300_000 + b"1]", "strings"),
        (b"[" + b"1," * 2_000_000 + b"1]", "values"),
    ):
        assert cause in error_of(await gateway.http.post(GENERATE, content=content))["message"], content[:40]


async def test_an_oversized_body_is_refused_with_or_without_a_length(gateway):
    async def pieces():
        for _ in range(49):
            yield b" " * (1 << 20)

    for content in (b" " * (body.MAX_BODY_BYTES + 1), pieces()):
        assert "48 MiB" in error_of(await gateway.http.post(CHAT, content=content), 413)["message"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text('[]{}",\\a'), max_size=4), st.integers(body.MAX_DEPTH - 2, body.MAX_DEPTH + 1))
def test_depth_is_measured_exactly_whatever_the_strings_hold(strings, depth):
    value = nested(depth, lambda inner: [*strings, inner])
    if depth <= body.MAX_DEPTH:
        assert body.decode_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(RequestError, match="levels deep"):
            body.decode_json(json.dumps(value).encode())


ATOMS = [None, True, 0, 1, -1, 2**31, 2**32, 2**63, -(2**63) - 1, 10**400, 0.5, 1e308, "", "text", "user", "\0", [], {}]


@pytest.mark.parametrize(
    ("path", "module", "kind"),
    [
        (CHAT, chat, chat.ChatRequest),
        (COMPLETIONS, completions, completions.CompletionRequest),
        (GENERATE, native, native.GenerateRequest),
    ],
)
def test_any_body_is_either_refused_or_becomes_a_request_that_parses(path, module, kind):
    rng = random.Random(0)
    inner_names = [*native.NativeSampling.__struct_fields__, "role", "content", "type", "text", "include_usage"]

    def value(depth):
        if depth == 0 or rng.random() < 0.5:
            return rng.choice(ATOMS)
        items = [value(depth - 1) for _ in range(rng.randint(1, 2))]
        return rng.choice([items, {rng.choice(inner_names): item for item in items}, said(items)["messages"]])

    translated = 0
    for _ in range(10_000):
        fields = BODIES[path] | {rng.choice([*kind.__struct_fields__, *kind.unsupported]): value(3)}
        try:
            request = module.translate(body.decode_json(json.dumps(fields).encode())).request
        except RequestError:
            continue
        assert pb.GenerateRequest.FromString(request.SerializeToString()) == request
        translated += 1
    assert 500 < translated < 9500


async def test_a_routers_refusal_has_its_status_even_for_a_stream(gateway):
    for code, status in (
        (pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED, 400),
        (pb.ERROR_CODE_DUPLICATE_REQUEST, 400),
        (pb.ERROR_CODE_MODEL_NOT_FOUND, 404),
        (pb.ERROR_CODE_OVERLOADED, 503),
        (pb.ERROR_CODE_UNAVAILABLE, 503),
        (pb.ERROR_CODE_INTERNAL, 500),
    ):
        gateway.router.error = pb.Error(code=code, message="why")
        for stream in (False, True):
            response = await gateway.post(CHAT, stream=stream)
            assert error_of(response, status)["message"] == "why"
            assert ("retry-after" in response.headers) == (status == 503)


async def test_a_routers_refusal_uses_the_callers_names(gateway):
    for path, fields, theirs, ours in (
        (CHAT, {}, "max_new_tokens", "max_tokens"),
        (CHAT, {"max_completion_tokens": 1}, "max_new_tokens", "max_completion_tokens"),
        (COMPLETIONS, {}, "input_ids", "prompt"),
        (COMPLETIONS, {}, "top_logprobs_num", "logprobs"),
        (GENERATE, {}, "max_new_tokens", "sampling_params.max_new_tokens"),
    ):
        gateway.router.error = pb.Error(code=pb.ERROR_CODE_INVALID_REQUEST, message=f"{theirs} is bad", param=theirs)
        error = error_of(await gateway.post(path, **fields))
        assert (error["param"], error["message"]) == (ours, f"{ours} is bad")


@pytest.mark.parametrize("path", BODIES)
async def test_a_failure_in_mid_reply_never_looks_like_an_end(gateway, path):
    gateway.router.error, gateway.router.error_at = pb.Error(code=pb.ERROR_CODE_UNAVAILABLE, message="gone"), 2
    *chunks, last = chunks_of(await gateway.post(path, stream=True))
    assert chunks and last["error"]["message"] == "gone"
    assert error_of(await gateway.post(path), 503)["message"] == "gone"


async def test_a_wrong_path_or_method_gets_openais_error_shape(gateway):
    assert "/v1/nothing" in error_of(await gateway.http.get("/v1/nothing"), 404)["message"]
    response = await gateway.http.get(CHAT)
    assert "GET" in error_of(response, 405)["message"] and response.headers["allow"] == "POST"
