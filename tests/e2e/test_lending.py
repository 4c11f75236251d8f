"""Lending the nodes' memory, as a trainer that shares their device does between rollouts."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch

from tests.e2e.calls import ADMIN_KEY, assert_matches, body, exact, generate, stream, total
from tests.models.tiny import tiny_model
from tests.running import http, running_cluster

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
PROMPT = random.Random(0).choices(range(512), k=200)
# Layers, keys and values, heads, their width, float32.
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    reference = tiny_model("llama", folder := tmp_path_factory.mktemp("lent"))
    flags = ["--deterministic", "--kv-tokens=4096", "--kv-host-tokens=8192", "--kv-prefetch=always"]
    with running_cluster(folder, *flags, f"--admin-key={ADMIN_KEY}") as cluster:
        yield cluster, reference


def lend(cluster, verb, *tags):
    response = http.post(f"{cluster.url}/{verb}_memory_occupation", json={"tags": tags} if tags else {}, headers=ADMIN)
    assert response.status_code == 200, response.text


def pool_bytes(cluster):
    """What the engines have resident of their own pools and of each other's."""
    engines = [child for node in cluster.nodes() for child in psutil.Process(node["pid"]).children()]
    return sum(area.rss for engine in engines for area in engine.memory_maps() if "baton-pool" in area.path)


def test_the_pools_go_back_to_the_system_and_a_running_request_ends_as_it_would_have(served):
    cluster, _ = served
    call = body(PROMPT, 300, seed=1, temperature=0.9)
    answer = exact(generate(cluster, call))
    events = stream(cluster, call)
    next(events)
    assert pool_bytes(cluster) > 500 * TOKEN_BYTES
    lend(cluster, "release")
    assert pool_bytes(cluster) == 0 and not any(node["kv_pages"]["cached"] for node in cluster.nodes())
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(generate, cluster, call)
        lend(cluster, "resume", "weights")
        assert not waiting.done() and pool_bytes(cluster) == 0
        lend(cluster, "resume", "kv_cache")
        assert exact(waiting.result()) == exact([*events][-1]) == answer
    # Nothing of it is on the device any more, so this prompt comes from host memory.
    lend(cluster, "release", "kv_cache")
    lend(cluster, "resume", "kv_cache")
    reply = generate(cluster, call)
    assert exact(reply) == answer and reply["meta_info"]["cached_tokens"] == 192


@pytest.mark.parametrize("weights_are_back", [True, False])
def test_weights_are_updated_between_a_release_and_a_resume(served, weights_are_back):
    cluster, reference = served
    generate(cluster, body(PROMPT, 8))
    received, name = total(cluster, "decode", "kv_tokens_received"), "model.layers.0.self_attn.k_proj.weight"
    lend(cluster, "release", "kv_cache", "weights")
    if weights_are_back:
        lend(cluster, "resume", "weights")
    weight = reference.get_parameter(name)
    upload = safetensors.torch.save({name: weight.copy_(torch.roll(weight, 1, 0))})
    response = http.post(f"{cluster.url}/update_weights_from_tensor", content=upload, headers=ADMIN)
    assert response.status_code == 200, response.text
    lend(cluster, "resume")
    assert_matches(reference, PROMPT, generate(cluster, body(PROMPT, 8)))
    assert total(cluster, "decode", "kv_tokens_received") == received + len(PROMPT)
