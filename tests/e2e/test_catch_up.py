"""Nodes that join a cluster whose weights exist only in its nodes."""

import random
import signal

import safetensors.torch

from tests.e2e.calls import ADMIN_KEY, assert_matches, body, generate, total
from tests.models.tiny import tiny_model
from tests.running import http, running_cluster

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
PROMPT = random.Random(0).choices(range(512), k=100)


def test_a_node_from_another_checkpoint_fetches_an_upload_and_then_shares_pages(tmp_path):
    reference = tiny_model("llama", tmp_path / "start")
    tensors = {name: weight.roll(1, 0) for name, weight in reference.named_parameters()}
    reference.save_pretrained(tmp_path / "other", state_dict={name: -weight for name, weight in tensors.items()})
    reference.load_state_dict(tensors, strict=False)
    store = [f"--kv-store={tmp_path / 'store'}", "--kv-prefetch=always"]
    with running_cluster(tmp_path / "start", "--prefill=0", f"--admin-key={ADMIN_KEY}", *store) as cluster:

        def post(route, **arguments):
            response = http.post(f"{cluster.url}/{route}", headers=ADMIN, **arguments)
            assert response.status_code == 200, response.text

        generate(cluster, body(PROMPT, 8))
        post("update_weights_from_tensor?weight_version=new", content=safetensors.torch.save(tensors))
        reply = generate(cluster, body(PROMPT, 8))
        assert_matches(reference, PROMPT, reply)
        assert reply["meta_info"]["cached_tokens"] == 0

        cluster.model, states = str(tmp_path / "other"), set()
        joiner = cluster.start_part("prefill", *store)

        def has_caught_up():
            states.update((node["state"], node.get("weight_version")) for node in cluster.nodes("prefill"))
            return ("ready", "new") in states

        cluster.wait_until(has_caught_up)
        assert ("ready", "default") not in states
        longer = PROMPT + PROMPT[::-1]
        assert_matches(reference, longer, generate(cluster, body(longer, 8)))
        cluster.wait_until(lambda: total(cluster, "decode", "kv_tokens_received") == len(longer) - 96)
        assert total(cluster, "prefill", "prompt_tokens_computed") == len(longer) - 96

        post("pause_generation", json={"mode": "in_place"})
        cluster.wait_until(lambda: {node["state"] for node in cluster.nodes()} == {"paused"})
        joiner.send_signal(signal.SIGTERM)
        assert joiner.wait(30) == 0
