"""Each family, device and cluster shape, on tiny random models against Transformers."""

import random
import signal

import pytest

from tests.cluster.etcd_server import etcd_servers
from tests.e2e.calls import assert_matches, body, generate, generate_all, idle_nodes, total
from tests.models.tiny import tiny_model
from tests.running import running_cluster, wait_until


def prompts(count, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, 512), k=rng.randint(1, 150)) for _ in range(count)]


def assert_serves(cluster, reference, count=8, seed=0):
    batch = prompts(count, seed)
    for prompt, reply in zip(batch, generate_all(cluster, [body(prompt, 40) for prompt in batch]), strict=True):
        assert_matches(reference, prompt, reply)
    return sum(map(len, batch))


@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("mistral", {"sliding_window": 24}, ["--transport=ipc"]),
        ("qwen2", {"tie_word_embeddings": True}, ["--transport=tcp"]),
        ("qwen3", {}, ["--page-size=4"]),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_family_matches_across_the_hand_off(tmp_path, family, config, flags, device):
    reference = tiny_model(family, tmp_path, **config)
    sizes = ["--chunked-prefill-size=40", "--kv-tokens=8192", "--max-running-requests=16"]
    with running_cluster(tmp_path, f"--device={device}", "--dtype=float32", *sizes, *flags) as cluster:
        prompt_tokens = assert_serves(cluster, reference)
        assert total(cluster, "decode", "kv_tokens_received") == prompt_tokens
        assert total(cluster, "decode", "prompt_tokens_computed") == 0
        assert ("come over tcp" if "--transport=tcp" in flags else "come over ipc") in cluster.log()


def test_a_single_node_serves_and_nodes_join_and_leave_through_etcd(tmp_path):
    reference = tiny_model("llama", tmp_path / "model")
    with (
        etcd_servers(tmp_path) as [etcd],
        running_cluster(
            tmp_path / "model", "--prefill=0", env={"BATON_ETCD": etcd.url, "BATON_THREADS": "1"}
        ) as cluster,
    ):
        prompt_tokens = assert_serves(cluster, reference)
        assert [node["prompt_tokens_computed"] for node in idle_nodes(cluster)] == [prompt_tokens]

        joiners = [cluster.start_part(role) for role in ("prefill", "prefill", "decode")]

        def serves_and_all_have_joined():
            generate(cluster, body([5, 6, 7], 4))
            assert all(joiner.poll() is None for joiner in joiners)
            return [node["state"] for node in cluster.nodes()] == ["ready"] * 4

        wait_until(serves_and_all_have_joined, 240)
        computed = total(cluster, "decode", "prompt_tokens_computed")
        assert_serves(cluster, reference, count=16, seed=1)
        for node in idle_nodes(cluster):
            assert node["prompt_tokens_computed" if node["role"] == "prefill" else "kv_tokens_received"] > 100
        assert total(cluster, "decode", "prompt_tokens_computed") == computed

        for joiner in joiners:
            joiner.send_signal(signal.SIGTERM)
        assert_serves(cluster, reference, seed=2)
        assert [joiner.wait(60) for joiner in joiners] == [0, 0, 0]
        cluster.wait_until(lambda: len(cluster.nodes()) == 1)
