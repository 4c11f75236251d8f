"""Host memory and a shared store below the pools of a prefill and a decode node."""

import os
import random
import signal
from array import array
from collections import Counter

import pytest

from baton.cluster.page_keys import extend_keys
from tests.e2e.calls import ADMIN_KEY, LLAMA_8B_SHAPE, body, exact, generate, http, idle_nodes
from tests.running import running_cluster

# Each prompt evicts the one before from a pool, and host memory holds three.
PROMPT_TOKENS, CACHED_TOKENS = 230, 224
FLAGS = ["--deterministic", "--kv-tokens=256", "--kv-host-tokens=768", "--kv-prefetch=always", "--kv-store-size=1 GiB"]
ON_GPU = ["--load-format=dummy", '--json-model-override-args={"num_hidden_layers": 2}', "--max-running-requests=4"]


def cache_metrics(cluster):
    """Sums over the nodes, by (name, tier) or (name, tier, cause)."""
    totals = Counter()
    for family in cluster.metric_families("nodes"):
        for name, labels, value, *_ in family.samples if family.name.startswith("baton_node_cache_") else ():
            key = name.removeprefix("baton_node_cache_"), labels["tier"], labels.get("cause")
            totals[tuple(filter(None, key))] += value
    return totals


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_answer_is_the_same_from_every_tier(device, request, tmp_path):
    model = [request.getfixturevalue("tiny_text_model")] if device == "cpu" else [LLAMA_8B_SHAPE, *ON_GPU]
    rng, store = random.Random(0), tmp_path / "store"
    call = body(rng.choices(range(256), k=PROMPT_TOKENS), 8, seed=1, temperature=0.9)
    with running_cluster(*model, *FLAGS, f"--kv-store={store}", f"--admin-key={ADMIN_KEY}") as cluster:

        def evict(prompts):
            for _ in range(prompts):
                generate(cluster, body(rng.choices(range(256), k=PROMPT_TOKENS), 8))

        def ask(cached_tokens, *counter, **fields):
            """The same answer, with the counter moving."""
            before = cache_metrics(cluster)[counter]
            reply = generate(cluster, call | fields)
            assert exact(reply) == answer and reply["meta_info"]["cached_tokens"] == cached_tokens
            cluster.wait_until(lambda: cache_metrics(cluster)[counter] > before, 10)

        def pages():
            return list(store.glob("*/*.page"))

        answer = exact(generate(cluster, call))
        ask(CACHED_TOKENS, "hit_tokens_total", "device")
        evict(1)
        ask(CACHED_TOKENS, "hit_tokens_total", "host")
        evict(4)
        ask(CACHED_TOKENS, "hit_tokens_total", "store")
        ask(0, "misses_total", "store", "absent", cache_salt="another tenant")

        [prefill] = cluster.nodes("prefill")
        os.kill(prefill["pid"], signal.SIGKILL)
        cluster.wait_until(
            lambda: any(n["id"] != prefill["id"] and n["state"] == "ready" for n in cluster.nodes("prefill"))
        )
        ask(CACHED_TOKENS, "hit_tokens_total", "store")
        cluster.wait_until(lambda: cluster.nodes("prefill")[0]["prompt_tokens_computed"] == 6, 10)

        evict(5)
        extend_keys(keys := [], array("i", call["input_ids"]), "", page_size=16, page_count=6)
        [sixth] = store.glob(f"*/*-{keys[5].hex()}.page")
        content = bytearray(sixth.read_bytes())
        content[-1] ^= 1
        sixth.write_bytes(content)
        ask(5 * 16, "misses_total", "store", "corrupt")
        cluster.wait_until(lambda: sixth.read_bytes() != content, 10)

        evict(1)  # its writes may still be on their way
        flushed = http.post(f"{cluster.url}/flush_cache", headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert flushed.status_code == 200 and not pages()
        ask(0, "misses_total", "host", "absent")
        idle_nodes(cluster)
        evict(1)
    assert len(pages()) == 2 * CACHED_TOKENS // 16  # a node that stops writes what it owes
