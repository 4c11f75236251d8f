"""Calls to a running cluster, and checks that many tests share."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.running import http

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADMIN_KEY = "admin-key-of-the-tests"
LLAMA_8B_SHAPE = Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b"


def body(input_ids, new_tokens, **params):
    params = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | params
    return {"input_ids": list(input_ids), "sampling_params": params, "return_logprob": True}


def post(cluster, path, payload):
    return http.post(cluster.url + path, json=payload)


def generate(cluster, payload):
    response = post(cluster, "/generate", payload)
    assert response.status_code == 200, response.text
    return response.json()


def generate_all(cluster, payloads):
    with ThreadPoolExecutor(len(payloads)) as threads:
        return list(threads.map(lambda payload: generate(cluster, payload), payloads))


def stream(cluster, payload):
    """Yields /generate's events, each of which holds the whole reply so far."""
    url, payload = f"{cluster.url}/generate", payload | {"stream": True}
    with http.stream("POST", url, json=payload) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield event


def logprobs(reply):
    return [row[0] for row in reply["meta_info"]["output_token_logprobs"]]


def exact(reply):
    return tuple(reply["output_ids"]), tuple(logprobs(reply))


def idle_nodes(cluster):
    """Waits until no node holds a request or a page, and returns the nodes."""

    def settled():
        nodes = cluster.nodes()
        return not any(node["running"] or node["waiting"] or node["kv_pages"]["in_use"] for node in nodes) and nodes

    nodes = cluster.wait_until(settled, 30)
    assert all(node["kv_pages"]["free"] + node["kv_pages"]["cached"] == node["kv_pages"]["total"] for node in nodes)
    return nodes


def total(cluster, role, counter):
    return sum(node[counter] for node in idle_nodes(cluster) if node["role"] == role)


def assert_matches(reference, prompt, reply, tolerance=1e-3):
    """Each token is the one that Transformers finds likeliest after the tokens before it, so the two agree greedily."""
    output = reply["output_ids"]
    with torch.inference_mode():
        logits = reference(torch.tensor([[*prompt, *output[:-1]]]), logits_to_keep=len(output)).logits[0]
    best = logits.float().log_softmax(-1).max(-1)
    assert output == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs(reply)), best.values, atol=tolerance, rtol=0)
