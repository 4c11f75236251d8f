"""Embeddings, reranking and label scores through real clusters, against Transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from tests.e2e.calls import idle_nodes, post, total
from tests.running import running_cluster

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Ünïcödé, 熊猫 and 🐼",
    "word " * 254,  # with its two special tokens, all that the embedder takes
]


@pytest.fixture(scope="module")
def clusters():
    """They start together, since each spends a while on one core."""
    sizes = '--json-model-override-args={"matryoshka_dimensions": [64, 384]}'
    with (
        running_cluster(EMBEDDER, "--deterministic", "--no-restart", sizes, wait=False) as embedder,
        running_cluster(RERANKER, "--decode=0", "--threads=1", wait=False) as reranker,
    ):
        embedder.wait_until_ready()
        reranker.wait_until_ready()
        yield embedder, reranker


@pytest.fixture
def embedder(clusters):
    return clusters[0]


@pytest.fixture
def reranker(clusters):
    return clusters[1]


def embed(cluster, inputs, **options):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        return client.embeddings.create(model=cluster.model, input=inputs, **options)


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


def answer(cluster, path, **payload):
    response = post(cluster, path, payload)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(cluster, path, **payload):
    response = post(cluster, path, payload)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(torch.tensor(actual), expected, atol=tolerance, rtol=0)


@torch.inference_mode()
def test_embeddings_match_transformers_in_every_form(embedder):
    ids = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS).input_ids
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    means = torch.cat([model(torch.tensor([each])).last_hidden_state.mean(1) for each in ids])
    reply = embed(embedder, TEXTS)  # in base64, unless told otherwise
    found = vectors(reply)
    assert_close(found, torch.nn.functional.normalize(means))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (EMBEDDER, *[sum(map(len, ids))] * 2)
    assert vectors(embed(embedder, ids, encoding_format="float")) == found
    assert vectors(embed(embedder, TEXTS[1])) == vectors(embed(embedder, ids[1])) == [found[1]]
    assert_close(vectors(embed(embedder, TEXTS, dimensions=64)), torch.nn.functional.normalize(means[:, :64]))

    one, [listed] = (
        answer(embedder, "/encode", text=TEXTS[0]),
        answer(embedder, "/encode", input_ids=ids[:1], rid=["a"]),
    )
    assert one["embedding"] == listed["embedding"] == found[0]
    assert (listed["meta_info"]["id"], listed["meta_info"]["prompt_tokens"]) == ("a", len(ids[0]))
    assert total(embedder, "decode", "prompt_tokens_computed") == 0


def test_what_cannot_be_served_is_refused_by_name(embedder, reranker):
    too_long = refusal(embedder, "/v1/embeddings", input=["short", "word " * 255])
    assert (too_long["code"], too_long["param"]) == ("context_length_exceeded", "input")
    assert all(part in too_long["message"] for part in ("Item 1", "257", "256"))
    for cluster, path, payload, param in [
        (embedder, "/v1/embeddings", {"input": []}, "input"),
        (embedder, "/v1/embeddings", {"input": ["a", ""]}, "input"),
        (embedder, "/v1/embeddings", {"input": [30522]}, "input"),
        (embedder, "/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        (embedder, "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        (embedder, "/encode", {"text": "a", "input_ids": [1]}, "text"),
        (embedder, "/v1/completions", {"prompt": "a"}, "model"),
        (embedder, "/v1/rerank", {"query": "a", "documents": ["b"]}, "model"),
        (reranker, "/v1/embeddings", {"input": "a"}, "model"),
        (reranker, "/v1/rerank", {"query": "a", "documents": []}, "documents"),
        (reranker, "/v1/rerank", {"query": "a", "documents": ["word " * 509]}, "documents"),
        (reranker, "/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0].image"),
    ]:
        assert refusal(cluster, path, **payload)["param"] == param


def test_a_node_that_is_killed_under_a_batch_loses_nothing(embedder):
    texts = [f"{number} " + "word " * 40 for number in range(12)]
    expected = vectors(embed(embedder, texts))
    [prefill] = [node for node in idle_nodes(embedder) if node["role"] == "prefill"]
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(embed, embedder, texts * 6)
        embedder.wait_until(lambda: embedder.nodes("prefill")[0]["running"])
        os.kill(prefill["pid"], signal.SIGKILL)
        assert vectors(batch.result()) == expected * 6
    assert total(embedder, "decode", "prompt_tokens_computed") > 0


@torch.inference_mode()
def test_reranking_matches_transformers_with_no_decode_node(reranker):
    assert [node["role"] for node in reranker.nodes()] == ["prefill"]
    documents = [*TEXTS, "word " * 502]
    pairs = transformers.AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * len(documents), documents, padding=True, return_tensors="pt"
    )
    assert pairs.input_ids.shape[1] == 512
    logits, order = (
        transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)(**pairs)
        .logits[:, 0]
        .sort(descending=True)
    )

    ranked = answer(reranker, "/v1/rerank", query=QUERY, documents=documents)
    assert [(item["index"], item["document"]) for item in ranked] == [(i, documents[i]) for i in order.tolist()]
    assert_close([item["score"] for item in ranked], logits, 1e-4)
    [best] = answer(reranker, "/v1/rerank", query=QUERY, documents=TEXTS[:2], top_n=1, return_documents=False)
    assert best["index"] == 1 and "document" not in best

    objects = [{"text": text} for text in documents]
    reply = answer(reranker, "/v2/rerank", model=RERANKER, query=QUERY, documents=objects, top_n=2)
    assert [(item["index"], item["document"]) for item in reply["results"]] == [(1, objects[1]), (0, objects[0])]
    assert_close([item["relevance_score"] for item in reply["results"]], logits[:2].sigmoid())
    assert reply["usage"]["total_tokens"] == pairs.attention_mask.sum()


@torch.inference_mode()
def test_label_scores_match_transformers(tiny_cluster):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_cluster.model)
    query, items, labels = list(range(10, 80)), [[3, 4], [9]], [7, 200, 5, 7]

    def logits(prompts):
        return torch.cat([model(torch.tensor([prompt])).logits[:, -1] for prompt in prompts])

    def scores(**fields):
        return answer(tiny_cluster, "/v1/score", label_token_ids=labels, **fields)["scores"]

    found = scores(query=query, items=items)
    expected = logits([query + item for item in items]).log_softmax(-1)[:, labels]
    assert_close(torch.tensor(found).log().tolist(), expected, 1e-3)
    assert scores(query=query, items=items) == found  # from the prefix cache
    flipped = scores(query=query, items=items, item_first=True, apply_softmax=True)
    assert_close(flipped, logits([item + query for item in items])[:, labels].softmax(-1), 1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(tiny_cluster.model)("1+2=").input_ids
    assert scores(query="1+", items="2=") == scores(items=[ids])

    for payload, param in [
        ({"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        ({"query": "1", "items": ["2"], "label_token_ids": [256]}, "label_token_ids"),
        ({"query": "1", "items": ["2"], "label_token_ids": []}, "label_token_ids"),
    ]:
        assert refusal(tiny_cluster, "/v1/score", **payload)["param"] == param
    assert "--is-embedding" in refusal(tiny_cluster, "/v1/embeddings", input="a")["message"]
