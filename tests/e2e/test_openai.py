"""The `openai` client against SmolLM2, across the hand-off."""

import re
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from tests.e2e.calls import SMOLLM, idle_nodes, post

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for `completions`

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]


@pytest.fixture(scope="module")
def client(smol_cluster):
    with openai.OpenAI(base_url=f"{smol_cluster.url}/v1", api_key="unused", max_retries=0, timeout=60) as client:
        yield client
    idle_nodes(smol_cluster)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


def test_what_an_evaluation_harness_sends_is_scored_as_transformers_scores_it(client, tokenizer):
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    context = "Question: Which planet is known as the red planet, and has two small moons?\nAnswer:"
    prompts = [tokenizer.encode(context + answer) for answer in (" Mars", " Jupiter, of course", " 日本")]
    asked = {**GREEDY, "prompt": prompts, "logprobs": 1, "seed": 1234, "echo": True}
    cold, cached = (client.completions.create(**asked, max_tokens=tokens) for tokens in (1, 0))
    assert (cached.usage.prompt_tokens, cached.usage.completion_tokens) == (sum(map(len, prompts)), 0)
    for prompt, choice, echoed in zip(prompts, cold.choices, cached.choices, strict=True):
        with torch.inference_mode():
            expected = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        first, *scores = choice.logprobs.token_logprobs
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        targets = [*prompt[1:], expected[-1].argmax()]
        assert first is None
        torch.testing.assert_close(torch.tensor(scores), expected[range(len(prompt)), targets], atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.tensor(best), expected.max(-1).values, atol=1e-3, rtol=0)
        assert (echoed.text, echoed.finish_reason) == (tokenizer.decode(prompt), "length")
        assert echoed.logprobs.token_logprobs == choice.logprobs.token_logprobs[:-1]
        spans = tokenizer(echoed.text, return_offsets_mapping=True)["offset_mapping"]
        assert choice.logprobs.text_offset == [start for start, _ in spans] + [len(echoed.text)]


def test_prompts_times_n_stream_what_each_prompt_gives_alone(client):
    prompts = ["Once upon a time", "def add("]
    asked = {"model": SMOLLM, "n": 2, "seed": 5, "temperature": 1.5, "max_tokens": 4}
    alone = [choice.text for each in prompts for choice in client.completions.create(**asked, prompt=each).choices]
    *chunks, last = client.completions.create(
        **asked, prompt=prompts, stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0] for chunk in chunks]
    assert ["".join(each.text for each in pieces if each.index == index) for index in range(4)] == alone
    assert len(set(alone)) == 4 and (last.usage.prompt_tokens, last.usage.completion_tokens) == (7, 16)
    with pytest.raises(openai.BadRequestError, match="Item 1"):
        client.completions.create(**asked, prompt=[[5], [49152]], stream=True)


def test_the_parse_and_stream_helpers_get_the_form_that_they_ask_for(client):
    asked = {**GREEDY, "messages": QUESTION, "response_format": Capital}
    whole = client.chat.completions.parse(**asked).choices[0].message
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.parsed == Capital(city="Paris")
    with client.responses.stream(**GREEDY, input=QUESTION, text_format=Capital) as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.output_parsed) == (whole.content, whole.parsed)

    again = client.chat.completions.create(**GREEDY, messages=[*QUESTION, whole, *QUESTION], max_tokens=3)
    same = client.responses.create(**GREEDY, input=[*QUESTION, *response.output, *QUESTION], max_output_tokens=3)
    assert (same.output_text, same.usage.input_tokens) == (again.choices[0].message.content, again.usage.prompt_tokens)
    assert same.usage.input_tokens_details.cached_tokens > 0


def test_a_required_call_parses_and_its_result_goes_back_to_the_model(client):
    tools = [openai.pydantic_function_tool(Capital, name="visit")]
    asked = {**GREEDY, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**asked, messages=QUESTION) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Capital)
    called = client.responses.parse(**asked, input=QUESTION)
    (item,) = called.output
    assert (item.name, item.arguments) == ("visit", call.function.arguments)

    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It rains."}]
    items = [*QUESTION, item, {"type": "function_call_output", "call_id": item.call_id, "output": "It rains."}]
    chat = client.chat.completions.create(**GREEDY, tools=tools, messages=messages, max_tokens=1)
    flat_tools = [{"type": "function", **tools[0]["function"]}]
    response = client.responses.create(**GREEDY, tools=flat_tools, input=items, max_output_tokens=1)
    assert response.usage.input_tokens == chat.usage.prompt_tokens > called.usage.total_tokens


def test_the_extensions_shape_the_reply(client, tokenizer):
    def said(messages=QUESTION, max_tokens=12, **fields):
        reply = client.chat.completions.create(**GREEDY, messages=messages, max_tokens=max_tokens, extra_body=fields)
        return reply.choices[0].message.content

    assert said(guided_choice=["Rome", "Paris"]) == "Paris"
    assert re.fullmatch(r"\d{2}", said(structured_outputs={"regex": r"\d{2}"}))
    assert said(stop=" of", include_stop_str_in_output=True) == "The capital of"
    assert said(max_tokens=2, logit_bias={tokenizer.encode("cat")[0]: 100}) == "catcat"
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert said(begun, continue_final_message=True) == " Paris."
    assert len(said(begun, max_tokens=5, continue_final_message=True, min_tokens=5)) > len(" Paris.")


def test_a_chat_is_tokenised_once_whatever_shape_its_messages_have(client, tokenizer):
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi", "name": None},
        {"role": "assistant", "content": None, "tool_calls": None},
        *QUESTION,
    ]
    meant = [{"role": "system", "content": "Be brief."}, sent[1], {"role": "assistant", "content": ""}, *QUESTION]
    ids = tokenizer.apply_chat_template(meant, add_generation_prompt=True)["input_ids"]
    chat = client.chat.completions.create(
        **GREEDY, messages=sent, max_completion_tokens=1, logprobs=True, stop=[], seed=None, n=None
    )
    plain = client.completions.create(**GREEDY, prompt=ids, max_tokens=1, logprobs=0)
    assert chat.usage.prompt_tokens == len(ids)
    assert chat.choices[0].logprobs.content[0].logprob == plain.choices[0].logprobs.token_logprobs[0]


def test_extreme_values_are_served_or_refused_before_status_200(tiny_cluster):
    def ask(**fields):
        return post(tiny_cluster, "/v1/completions", {"prompt": [5, 6], "max_tokens": 4, "logprobs": 20} | fields)

    greedy = ask(temperature=0).json()["choices"][0]["token_ids"]
    for fields in ({"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1, "seed": 10**30}):
        assert ask(**fields).json()["choices"][0]["token_ids"] == greedy
    for name, value in (
        ("logit_bias", {"256": 1}),
        ("guided_json", {"$ref": "#"}),
        ("guided_json", {"type": "integer", "minimum": 2, "maximum": 1}),
        ("guided_regex", "("),
    ):
        response = ask(**{name: value}, stream=True)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
