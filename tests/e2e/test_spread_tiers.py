"""The tiers of a node with ranks, whose latents another layout receives and reads from the store."""

import random

import psutil

from tests.e2e.calls import assert_matches, body, generate, http, total
from tests.e2e.test_tiers import cache_metrics
from tests.models.deepseeks import tiny_deepseek
from tests.running import running_cluster

# Each prompt evicts most of the one before from a pool, and host memory holds two.
FLAGS = ["--device=cpu", "--kv-tokens=400", "--kv-host-tokens=640", "--kv-prefetch=always", "--no-restart"]
PROMPT_TOKENS, PAGED_TOKENS = 300, 288


def test_latents_pass_through_the_tiers_of_two_ranks_and_on_to_one(tmp_path):
    (folder := tmp_path / "model").mkdir()
    reference = tiny_deepseek("v3", folder, vocab_size=256)
    prompt, *others = (random.Random(seed).choices(range(256), k=PROMPT_TOKENS) for seed in range(7))
    with running_cluster(folder, *FLAGS, "--prefill-tp-size=2", f"--kv-store={tmp_path / 'store'}") as cluster:
        assert_matches(reference, others[-1], generate(cluster, body(others[-1], 8)))
        assert total(cluster, "decode", "prompt_tokens_computed") == 0

        def comes_from(tier, new_tokens):
            before = cache_metrics(cluster)["hit_tokens_total", tier]
            reply = generate(cluster, body(prompt, new_tokens))
            assert_matches(reference, prompt, reply)
            assert reply["meta_info"]["cached_tokens"] == PAGED_TOKENS
            cluster.wait_until(lambda: cache_metrics(cluster)["hit_tokens_total", tier] > before, 10)

        # One token needs the prefill node alone.
        generate(cluster, body(prompt, 1))
        for tier, evicting in (("host", others[:1]), ("store", others[1:-1])):
            for other in evicting:
                generate(cluster, body(other, 1))
            comes_from(tier, 1)

        [prefill] = cluster.nodes("prefill")
        max(psutil.Process(prefill["pid"]).children(recursive=True), key=psutil.Process.create_time).kill()
        cluster.wait_until(lambda: prefill["id"] not in http.get(f"{cluster.url}/metrics/targets").text)
        comes_from("store", 8)
