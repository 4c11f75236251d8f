"""--deterministic between nodes with different numbers of rank processes, against one rank in this process."""

import psutil

from tests.e2e.calls import ADMIN_KEY, body, exact, generate, stream, total
from tests.e2e.rollouts import change
from tests.e2e.test_failover import router_metric
from tests.e2e.test_lora import prompt_of
from tests.models import drive
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import running_cluster

FLAGS = ["--device=cpu", "--deterministic", "--prefill-tp-size=2", "--kv-tokens=2048", "--chunked-prefill-size=64"]
NEW_TOKENS = 300


def test_a_reply_keeps_its_bits_from_two_ranks_to_one_and_back_in_a_failover(tmp_path):
    tiny_model("qwen2", write_model("qwen2", tmp_path), vocab_size=256)
    prompt = prompt_of(0, 150)
    (alone,) = drive.generate(drive.load(tmp_path, deterministic=True), [prompt], NEW_TOKENS)
    expected = tuple(alone.tokens), tuple(sample.logprob for sample in alone.samples)
    with running_cluster(tmp_path, *FLAGS, "--no-restart", f"--admin-key={ADMIN_KEY}") as cluster:
        assert exact(generate(cluster, body(prompt, NEW_TOKENS))) == expected
        assert total(cluster, "decode", "kv_tokens_received") == len(prompt)

        (two_ranks,), (one_rank,) = cluster.nodes("prefill"), cluster.nodes("decode")
        events = stream(cluster, body(prompt, NEW_TOKENS))
        next(events)
        psutil.Process(one_rank["pid"]).kill()
        change(cluster, "/set_role", node=two_ranks["id"], role="decode")
        assert exact([*events][-1]) == expected
        assert router_metric(cluster, "baton_router_failovers_total") >= 1
