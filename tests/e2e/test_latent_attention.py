"""DeepSeek's latents through the hand-off, the tiers and a failover."""

import os
import random
import signal

from tests.e2e.calls import assert_matches, body, exact, generate, stream, total
from tests.e2e.test_failover import router_metric
from tests.e2e.test_tiers import cache_metrics
from tests.models.deepseeks import tiny_deepseek
from tests.router.text_models import write_model
from tests.running import running_cluster

# Each prompt evicts most of the one before from a pool, and host memory holds two.
FLAGS = ["--deterministic", "--device=cpu", "--kv-tokens=400", "--kv-host-tokens=640", "--kv-prefetch=always"]
PROMPT_TOKENS = 300


def test_latents_survive_the_hand_off_the_tiers_and_a_killed_node(tmp_path):
    (folder := tmp_path / "model").mkdir()
    reference = tiny_deepseek("v3", write_model("qwen2", folder), vocab_size=256)
    prompt, *others = (random.Random(seed).choices(range(256), k=PROMPT_TOKENS) for seed in range(6))
    with running_cluster(folder, *FLAGS, f"--kv-store={tmp_path / 'store'}", "--kv-store-size=1 GiB") as cluster:
        first = generate(cluster, body(prompt, 8))
        assert_matches(reference, prompt, first)
        assert total(cluster, "decode", "prompt_tokens_computed") == 0

        def read_from(tier):
            return cache_metrics(cluster)["hit_tokens_total", tier]

        for tier, evicting in (("host", others[:1]), ("store", others[1:])):
            for other in evicting:
                generate(cluster, body(other, 1))
            again = generate(cluster, body(prompt, 8))
            assert exact(again) == exact(first) and again["meta_info"]["cached_tokens"] == 288
            cluster.wait_until(lambda tier=tier: read_from(tier), 10)

        call, [decode] = body(prompt[:20], 350), cluster.nodes("decode")
        whole, events = generate(cluster, call), stream(cluster, call)
        next(event for event in events if len(event["output_ids"]) > 3)
        os.kill(decode["pid"], signal.SIGKILL)
        assert exact(list(events)[-1]) == exact(whole)
        assert_matches(reference, prompt[:20], whole)
        assert router_metric(cluster, "baton_router_failovers_total") == 1
