"""SmolLM2 through gateway, router, prefill node and decode node, against Transformers in float32."""

import random

import grpc
import httpx
import openai
import pytest
import torch
import transformers
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub
from tests.e2e.calls import SMOLLM, assert_matches, body, generate, generate_all, idle_nodes, post, stream, total
from tests.running import running_cluster

POOL_TOKENS = 2048
CHUNK_TOKENS = 48
STORY = """The lighthouse keeper counted the ships each evening and wrote their names in a green book. One winter a
storm took the roof from the boat shed, and she mended it with planks that the sea had left on the sand. Her brother, a
baker in the town, sent bread on Mondays and letters on Fridays. In 1912 they bought a telescope for 14 pounds, and from
then on they argued about the moons of Jupiter. Nobody knows who won, but the book lists four of them."""
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(SMOLLM, f"--kv-tokens={POOL_TOKENS}", f"--chunked-prefill-size={CHUNK_TOKENS}") as cluster:
        yield cluster
        idle_nodes(cluster)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def story(tokenizer):
    return tokenizer.encode(STORY)


@pytest.fixture
def client(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0)


def test_the_openai_client_streams_what_transformers_generates(client, reference, tokenizer):
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].shape[1]
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)[0, prompt_tokens:]
    options = {"model": SMOLLM, "messages": QUESTION, "temperature": 0}
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})

    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text and text == tokenizer.decode(expected, skip_special_tokens=True)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (prompt_tokens, len(expected))
    assert client.chat.completions.create(**options).choices[0].message.content == text


def test_a_stop_string_ends_a_completion_and_never_shows(client):
    options = {"model": SMOLLM, "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 40, "stop": [", 7"]}
    whole = client.completions.create(**options).choices[0]
    assert (whole.text, whole.finish_reason) == (" 4, 5, 6", "stop")
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)) == whole.text


@pytest.mark.parametrize("length", [1, 15, 16, 17, 47, 48, 49, 97])
def test_greedy_tokens_match_across_page_and_chunk_boundaries(cluster, reference, story, length):
    received = total(cluster, "decode", "kv_tokens_received")
    computed = total(cluster, "decode", "prompt_tokens_computed")
    reply = generate(cluster, body(story[:length], 18) | {"cache_salt": f"boundary {length}"})
    assert_matches(reference, story[:length], reply)
    assert reply["meta_info"]["cached_tokens"] == 0
    assert total(cluster, "decode", "kv_tokens_received") == received + length
    assert total(cluster, "decode", "prompt_tokens_computed") == computed


def test_greedy_tokens_match_with_32_at_once(cluster, reference, story):
    prompts = [story[start : start + 2 + start % 16] for start in range(32)]
    for prompt, reply in zip(prompts, generate_all(cluster, [body(prompt, 8) for prompt in prompts]), strict=True):
        assert_matches(reference, prompt, reply)


def test_a_cache_hit_matches_and_is_neither_computed_nor_sent_again(cluster, reference, story):
    generate(cluster, body(story[:70], 2) | {"cache_salt": "hit"})
    computed = total(cluster, "prefill", "prompt_tokens_computed")
    received = total(cluster, "decode", "kv_tokens_received")
    reply = generate(cluster, body(story[:90], 12) | {"cache_salt": "hit"})
    assert_matches(reference, story[:90], reply)
    assert reply["meta_info"]["cached_tokens"] == 64
    assert total(cluster, "prefill", "prompt_tokens_computed") == computed + 90 - 64
    assert total(cluster, "decode", "kv_tokens_received") == received + 90 - 64


def test_a_request_that_ends_on_its_first_token_needs_no_transfer(cluster, reference, story):
    received = total(cluster, "decode", "kv_tokens_received")
    only = generate(cluster, body(story[3:30], 1))
    assert_matches(reference, story[3:30], only)
    stopped = generate(cluster, body(story[3:30], 20, stop_token_ids=only["output_ids"]))
    assert stopped["output_ids"] == only["output_ids"] and stopped["meta_info"]["finish_reason"]["type"] == "stop"
    assert total(cluster, "decode", "kv_tokens_received") == received


def test_bad_and_abandoned_requests_disturb_no_stream_and_hold_no_page(cluster, reference, story):
    good = stream(cluster, body(story[:20], 60))
    next(good)
    completion = {"model": SMOLLM, "prompt": "Hi"}
    for payload, status, cause in [
        (completion | {"max_tokens": "ten"}, 400, "max_tokens"),
        (completion | {"model": "gpt-4"}, 404, "gpt-4"),
        (completion | {"prompt": [1, 49152]}, 400, "49152"),
        (completion | {"max_tokens": 8192}, 400, "context"),
        (completion | {"max_tokens": POOL_TOKENS}, 400, "pool"),
    ]:
        response = post(cluster, "/v1/completions", payload)
        assert response.status_code == status and cause in response.json()["error"]["message"]
    malformed = httpx.post(f"{cluster.url}/v1/completions", content='{"prompt": ', trust_env=False)
    assert malformed.status_code == 400 and "JSON" in malformed.json()["error"]["message"]

    rng = random.Random(0)
    for wait_s in (0.01, 0.1, 0.5):  # while queued, and at points of the prefill
        with pytest.raises(httpx.TimeoutException):
            payload = body(rng.choices(range(1000), k=300), 1500)
            httpx.post(f"{cluster.url}/generate", json=payload, timeout=httpx.Timeout(30, read=wait_s), trust_env=False)
    decoding = stream(cluster, body(story[:9], 1900))
    while len(next(decoding)["output_ids"]) < 3:
        pass
    decoding.close()

    *_, reply = good
    assert_matches(reference, story[:20], reply)
    idle_nodes(cluster)


def test_grpc_takes_text_chat_and_token_ids(cluster, tokenizer):
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    prompts = [{"text": rendered}, {"chat": {"messages": QUESTION}}, {"input_ids": {"ids": tokenizer.encode(rendered)}}]
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        stub = InferenceStub(channel)
        for prompt in prompts:
            events = list(stub.Generate(pb.GenerateRequest(**prompt, sampling_params={"temperature": 0})))
            assert "".join(event.text for event in events) == "The capital of France is Paris."
            assert events[0].accepted.model == SMOLLM and events[-1].finish.reason == pb.FINISH_REASON_STOP
        with pytest.raises(grpc.RpcError) as refusal:
            list(stub.Generate(pb.GenerateRequest(text="Hi", model="other")))
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_grpc_has_health_and_reflection(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="baton.v1.Inference"))
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        service = DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName("baton.v1.Inference")
        assert "Generate" in service.methods_by_name


def test_every_process_has_metrics(cluster):
    groups = httpx.get(f"{cluster.url}/metrics/targets", trust_env=False).json()
    pages = [httpx.get(f"http://{target}/metrics", trust_env=False) for group in groups for target in group["targets"]]
    assert len(pages) == 4 and all("\nbaton_" in page.text for page in pages)


def test_greedy_tokens_match_over_tcp_with_a_pool_that_forces_retraction(reference, story):
    with running_cluster(SMOLLM, "--kv-tokens=112", "--transport=tcp", "--local-prefill=never") as small:
        # Each grows from one page to three, and the pool has seven.
        prompts = [story[start : start + 10] for start in range(0, 30, 10)]
        for prompt, reply in zip(prompts, generate_all(small, [body(prompt, 30) for prompt in prompts]), strict=True):
            assert_matches(reference, prompt, reply)
        assert total(small, "decode", "retractions") > 0
        assert "come over tcp" in small.log()
