import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton.gateway import chat, completions
from baton.gateway.reply import frames
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import MODEL, reply_text, token_text
from tests.gateway.served import BODIES, CHAT, COMPLETIONS, GENERATE, chunks_of

USAGE = {"prompt_tokens": 7, "completion_tokens": 4, "total_tokens": 11, "prompt_tokens_details": {"cached_tokens": 3}}


@pytest.fixture
async def sdk(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


async def test_the_openai_client_reads_whole_and_streamed_chat_alike(gateway, sdk):
    asked = dict(BODIES[CHAT], model=MODEL, max_completion_tokens=4, logprobs=True, top_logprobs=2)
    whole = await sdk.chat.completions.create(**asked)
    async with sdk.chat.completions.stream(**asked, stop="x", stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for reply, finish_reason in ((whole, "length"), (streamed, "stop")):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", reply_text(4))
        assert (choice.finish_reason, reply.model, reply.usage.to_dict()) == (finish_reason, MODEL, USAGE)
        assert [bytes(row.bytes).decode() for row in choice.logprobs.content] == [token_text(n) for n in range(4)]
        assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == [-0.5, -1.5]
    await sdk.chat.completions.create(model=MODEL, messages=[streamed.choices[0].message.model_dump()])
    assert gateway.router.last_request.chat.messages[0].content == reply_text(4)


async def test_the_openai_client_reads_whole_and_streamed_completions_alike(sdk):
    asked = {"model": MODEL, "prompt": [1, 2], "max_tokens": 4, "logprobs": 2}
    whole = await sdk.completions.create(**asked)
    chunks = [chunk.choices[0] async for chunk in await sdk.completions.create(**asked, stream=True)]
    (choice,) = whole.choices
    assert whole.usage.to_dict() == USAGE
    assert "".join(chunk.text for chunk in chunks) == choice.text == reply_text(4)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert choice.logprobs.text_offset == [0, 3, 6, 9]
    assert choice.logprobs.top_logprobs[1] == {token_text(1): -0.5, token_text(2): -1.5}
    for name, values in choice.logprobs.to_dict().items():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


async def test_the_openai_client_lists_and_retrieves_models(sdk):
    assert [model.id async for model in sdk.models.list()] == [MODEL]
    assert (await sdk.models.retrieve(MODEL)).owned_by == "baton"
    with pytest.raises(openai.NotFoundError, match="other"):
        await sdk.models.retrieve("other")


async def test_replies_hold_the_nulls_that_openais_schema_requires(gateway):
    chat = (await gateway.post(CHAT)).json()
    ChatCompletion.model_validate(chat, strict=True)
    assert chat["choices"][0]["logprobs"] is None and chat["choices"][0]["message"]["refusal"] is None
    assert (await gateway.post(CHAT, logprobs=True)).json()["choices"][0]["logprobs"]["refusal"] is None
    completion = (await gateway.post(COMPLETIONS)).json()
    Completion.model_validate(completion, strict=True)
    assert completion["choices"][0]["logprobs"] is None
    for chunk in chunks_of(await gateway.post(CHAT, stream=True, logprobs=True)):
        ChatCompletionChunk.model_validate(chunk, strict=True)
        assert "finish_reason" in chunk["choices"][0] and "usage" not in chunk


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_usage_comes_in_a_last_chunk_with_no_choices(gateway, path):
    response = await gateway.post(path, stream=True, max_tokens=4, stream_options={"include_usage": True})
    *chunks, last = chunks_of(response)
    assert (last["choices"], last["usage"]) == ([], USAGE)
    assert {(chunk["usage"], chunk["id"]) for chunk in chunks} == {(None, gateway.router.last_request.rid)}


async def test_continuous_usage_counts_the_tokens_so_far(gateway):
    options = {"continuous_usage_stats": True}
    count = 0
    for chunk in chunks_of(await gateway.post(COMPLETIONS, stream=True, max_tokens=4, stream_options=options)):
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert chunk["usage"] == USAGE


async def test_a_model_with_no_tokenizer_still_streams_its_tokens(gateway):
    gateway.router.has_text = False
    choices = [chunk["choices"][0] for chunk in chunks_of(await gateway.post(COMPLETIONS, stream=True, logprobs=2))]
    assert [token for choice in choices for token in choice["token_ids"]] == list(range(16))
    assert list(choices[0]["logprobs"]["top_logprobs"][0]) == ["token_id:0", "token_id:1"]


async def test_generate_streams_the_whole_reply_so_far(gateway):
    gateway.router.token_delay_s = 0.01
    asked = {"sampling_params": {"max_new_tokens": 3}, "rid": "r", "return_logprob": True, "top_logprobs_num": 1}
    rows = [[-0.5, n, token_text(n)] for n in range(3)]
    whole = (await gateway.post(GENERATE, **asked)).json()
    assert whole["meta_info"].pop("e2e_latency") > 0
    assert whole == {
        "text": reply_text(3),
        "output_ids": [0, 1, 2],
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "length", "length": 3},
            "prompt_tokens": 7,
            "completion_tokens": 3,
            "cached_tokens": 3,
            "total_retractions": 0,
            "weight_version": "v0",
            "token_steps": ["v0"] * 3,
            "input_token_logprobs": [],
            "input_top_logprobs": [],
            "output_token_logprobs": rows,
            "output_top_logprobs": [[row] for row in rows],
        },
    }
    *earlier, last = chunks_of(await gateway.post(GENERATE, **asked, stream=True))
    assert last["meta_info"].pop("e2e_latency") and last == whole
    for chunk in earlier:
        assert whole["text"].startswith(chunk["text"]) and chunk["meta_info"]["finish_reason"] is None
    stopped = (await gateway.post(GENERATE, sampling_params={"stop": "."})).json()
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": "."}


@pytest.mark.parametrize("path", BODIES)
async def test_every_sampling_field_reaches_the_router(gateway, path):
    sampling = {
        "temperature": 0,
        "top_p": 0.5,
        "top_k": -1,
        "min_p": 0.25,
        "seed": 5,
        "stop": ["a", "b"],
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
        "stop_token_ids": [4],
        "ignore_eos": True,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "min_new_tokens": 1,
        "logit_bias": {5: -1},
        "regex": "a",
    }
    elsewhere = {"max_new_tokens", "default_max_new_tokens", "n", "json_schema", "ebnf", "choices"}
    elsewhere |= {"custom_logit_processor", "custom_params_json"}
    assert {*sampling, *elsewhere} == set(pb.SamplingParams.DESCRIPTOR.fields_by_name)
    fields = {"sampling_params": sampling | {"max_new_tokens": 2}} if path == GENERATE else sampling | {"max_tokens": 2}
    assert (await gateway.post(path, **fields, rid="r", cache_salt="s", priority=-3)).is_success
    request = gateway.router.last_request
    assert request.sampling_params == pb.SamplingParams(**sampling, max_new_tokens=2)
    assert (request.rid, request.cache_salt, request.priority) == ("r", "s", -3)


async def test_absent_and_null_fields_are_left_to_the_router(gateway):
    nulls = dict.fromkeys(["temperature", "seed", "stop", "max_tokens", "n", "stream", "stream_options", "logprobs"])
    for path, fields, default in (
        (CHAT, nulls, None),
        (COMPLETIONS, nulls, 16),
        (GENERATE, {"sampling_params": None}, 128),
        (GENERATE, {"sampling_params": {"max_new_tokens": None}}, None),
    ):
        assert (await gateway.post(path, **fields)).is_success
        assert gateway.router.last_request.sampling_params == pb.SamplingParams(default_max_new_tokens=default)


async def test_what_sglangs_and_vllms_clients_always_send_is_accepted(gateway):
    sampling = {"spaces_between_special_tokens": True, "stop": [""]}
    assert (await gateway.post(GENERATE, return_routed_experts=False, sampling_params=sampling)).is_success
    assert not gateway.router.last_request.sampling_params.stop
    assert (await gateway.post(CHAT, guided_json=None, use_beam_search=False)).is_success


async def test_what_frameworks_add_is_accepted_and_peers_names_are_honoured(gateway):
    added = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}}
    fields = {"request_id": "r", "extra_key": "s", "top_k": 40.0, "mm_processor_kwargs": {}}
    assert (await gateway.post(CHAT, messages=[{"role": "user", "content": "hi", **added}], **fields)).is_success
    request = gateway.router.last_request
    assert (request.rid, request.cache_salt, request.sampling_params.top_k) == ("r", "s", 40)


async def test_messages_are_normalised(gateway):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "user", "content": "c", "name": "n"},
    ]
    assert (await gateway.post(CHAT, messages=messages, chat_template_kwargs={"think": False})).is_success
    assert gateway.router.last_request.chat == pb.Chat(
        messages=[{"role": "developer", "parts": ["a", "b"]}, {"role": "assistant"}, messages[2]],
        chat_template_kwargs={"think": False},
    )


async def test_a_prompt_may_be_text_or_ids_alone_or_in_a_list(gateway):
    for prompt, text, ids in (("a", "a", []), (["a"], "a", []), ([3, 4], "", [3, 4]), ([[3, 4]], "", [3, 4])):
        assert (await gateway.post(COMPLETIONS, prompt=prompt)).is_success
        assert (gateway.router.last_request.text, gateway.router.last_request.input_ids.ids) == (text, ids)


async def test_any_integer_is_a_seed(gateway):
    for seed, sent in ((-1, 2**64 - 1), (2**64 - 1, 2**64 - 1), (2**200 + 3, 3)):
        assert (await gateway.post(CHAT, seed=seed)).is_success
        assert gateway.router.last_request.sampling_params.seed == sent


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("usage", [False, True])
def test_the_quick_frames_in_a_replys_middle_equal_the_general_ones(path, usage):
    translate = {CHAT: chat.translate, COMPLETIONS: completions.translate}[path]
    reply = translate(BODIES[path] | {"stream": True, "stream_options": {"include_usage": usage}}).reply
    reply.chunks(pb.GenerateEvent(accepted={"rid": '%b "]}\n\n', "model": "é%"}))
    for text, token_ids in [("", []), ("", [1]), ('%s"\\\n\n\x00🙂', [0, 2**32 - 1]), ("a", [])]:
        event = pb.GenerateEvent(text=text, token_ids=token_ids)
        assert reply.middle_frames(event) == frames(reply.chunks(event))
