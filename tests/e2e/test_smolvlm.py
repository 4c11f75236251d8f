"""SmolVLM's own weights and a photograph, through the `openai` client, on one cluster whose tests run in order.

The pictures come with matplotlib. Low detail makes each one tile, where the whole takes seventeen.
"""

import json
import os
import signal

import openai
import pytest
import torch
import transformers
from click.testing import CliRunner
from matplotlib.cbook import get_sample_data
from PIL import Image

from baton import Baton
from baton.cli.main import baton
from tests.e2e.calls import generate, post, total
from tests.router.media_models import SMOLVLM, data_url
from tests.running import http, running_cluster, wait_until

PORTRAIT, PRESENT = "grace_hopper.jpg", "Minduka_Present_Blue_Pack.png"
QUESTION = "Describe this image in detail."
NEW_TOKENS = 32


def url_of(name):
    with get_sample_data(name) as file:
        return data_url(file.read())


def about(name, question, detail="low"):
    image = {"type": "image_url", "image_url": {"url": url_of(name), "detail": detail}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@pytest.fixture(scope="module")
def cluster(dumps):
    flags = ["--deterministic", "--kv-tokens=512", "--chunked-prefill-size=48", f"--dump-requests-folder={dumps}"]
    with running_cluster(SMOLVLM, *flags, "--page-size=2", "--device=cpu") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def expected(cluster):
    """The prompt's token ids, the answer, and its logprobs."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    with get_sample_data(PORTRAIT) as file:
        inputs = processor(text=text, images=[Image.open(file)], do_image_splitting=False, return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    reply, prompt = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options), inputs["input_ids"][0].tolist()
    logprobs = torch.cat(reply.logits).log_softmax(-1).amax(-1).tolist()
    return prompt, processor.decode(reply.sequences[0, len(prompt) :], skip_special_tokens=True), logprobs


def ask(client, messages, new_tokens, **options):
    options |= {"model": SMOLVLM, "temperature": 0, "logprobs": True}
    return client.chat.completions.create(messages=messages, max_tokens=new_tokens, **options)


def test_it_answers_as_transformers_does_across_the_hand_off(cluster, client, expected):
    (prompt, text, logprobs), messages = expected, about(PORTRAIT, QUESTION)
    assert post(cluster, "/tokenize", {"messages": messages}).json()["tokens"] == prompt
    [choice] = ask(client, messages, 16).choices
    assert "uniform" in text and text.startswith(choice.message.content)
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(logprobs[:16], abs=1e-3)
    cluster.wait_until(lambda: total(cluster, "decode", "kv_tokens_received") == len(prompt), 10)
    assert total(cluster, "decode", "prompt_tokens_computed") == 0
    assert http.get(f"{cluster.url}/get_model_info").json()["has_image_understanding"]


def test_a_second_question_hits_the_cache_on_any_route_and_another_picture_does_not(cluster, client):
    question = "What is this? Answer in one word."
    second, other = (ask(client, about(name, question), 2) for name in (PORTRAIT, PRESENT))
    assert second.usage.prompt_tokens == other.usage.prompt_tokens
    # Five tokens come before the image's 64, and one after.
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (second, other)] == [70, 4]
    cached = (other.usage.prompt_tokens - 1) // 2 * 2
    assert [reply.choices[0].message.content for reply in (second, other)] == [" Photograph", " Box."]

    parts = [{"type": "input_image", "image_url": url_of(PRESENT), "detail": "low"}]
    parts.append({"type": "input_text", "text": question})
    response = client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=2, temperature=0)
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == (" Box.", cached)
    body = {"text": f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"}
    body |= {"image_data": {"url": url_of(PRESENT), "detail": "low"}}
    reply = generate(cluster, body | {"sampling_params": {"max_new_tokens": 2, "temperature": 0}})
    assert (reply["text"], reply["meta_info"]["cached_tokens"]) == (" Box.", cached)
    with Baton([cluster.grpc_address]) as direct:
        replies = direct.generate_batch([about(PRESENT, question)], n=2, max_new_tokens=2, temperature=0)
    assert [(reply.text, reply.cached_tokens) for reply in replies] == [(" Box.", cached)] * 2


def test_a_corrupt_file_and_too_many_tiles_get_400(client):
    (corrupt := about(PORTRAIT, QUESTION))[0]["content"][0]["image_url"]["url"] = url_of(PORTRAIT)[:4002]
    for messages, code, cause in (
        (corrupt, "invalid_request", "image 1 is corrupt"),
        (about(PRESENT, QUESTION, "high"), "context_length_exceeded", "tokens with its media"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            ask(client, messages, 1)
        assert (caught.value.code, caught.value.param) == (code, "messages")


def test_an_answer_goes_on_through_the_deaths_of_its_node_and_its_router(cluster, client, expected, dumps):
    victims = [cluster.nodes("decode")[0]["pid"], cluster.cluster()["routers"][0]["pid"]]
    text, logprobs = "", []
    for chunk in ask(client, about(PORTRAIT, QUESTION), NEW_TOKENS, stream=True, extra_body={"rid": "moved"}):
        text += chunk.choices[0].delta.content or ""
        logprobs += [entry.logprob for entry in getattr(chunk.choices[0].logprobs, "content", ())]
        if victims and len(logprobs) >= (3 if len(victims) == 2 else NEW_TOKENS // 2):
            os.kill(victims.pop(0), signal.SIGKILL)
    assert text == expected[1] and logprobs == pytest.approx(expected[2], abs=1e-3)

    def resumed():
        lines = (line for file in dumps.glob("*.jsonl") for line in file.read_text().split("\n")[:-1])
        return any(record.get("rid") == "moved" and record.get("resumed") for record in map(json.loads, lines))

    wait_until(resumed, 20)


def test_a_dump_holds_the_pictures_and_replays_alike(cluster, dumps):
    result = CliRunner().invoke(baton, ["replay", f"--url={cluster.url}", "--speed=0", str(dumps)])
    assert result.exit_code == 0 and "9 requests: 7 same, 0 different, 2 skipped" in result.stdout, result.output
