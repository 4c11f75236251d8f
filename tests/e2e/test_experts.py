"""Mixtures of experts across the hand-off, and through the death of the node that decodes."""

import numpy as np
import pytest

from baton.client.sync import Admin
from tests.e2e.calls import ADMIN_KEY, assert_matches, body, generate, post, stream, total
from tests.e2e.test_admin import admin, results
from tests.e2e.test_failover import router_metric
from tests.models.drive import random_prompts
from tests.models.mixtures import choices_of, tiny_mixture
from tests.running import running_cluster

START, STOP, DUMP = (f"{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))
NODE_FLAGS = ["--device=cpu", "--kv-tokens=2048"]


@pytest.mark.parametrize(("family", "stages"), [("mixtral", 2), ("qwen3_moe", 1)])
def test_tokens_and_their_experts_are_transformers_across_the_hand_off_and_a_failover(family, stages, tmp_path):
    reference, [prompt] = tiny_mixture(family, tmp_path), random_prompts(40)
    with running_cluster(tmp_path, *NODE_FLAGS, "--prefill=0", "--no-restart", f"--admin-key={ADMIN_KEY}") as cluster:
        [spare], ranks = cluster.nodes("decode"), cluster.start_part("decode", *NODE_FLAGS, f"--pp-size={stages}")
        cluster.wait_until(lambda: [node["state"] for node in cluster.nodes()] == ["ready"] * 2)
        admin(cluster, "set_role", node=spare["id"], role="prefill")
        [decode] = cluster.wait_until(lambda: len(nodes := cluster.nodes("decode")) == 1 and nodes)

        assert post(cluster, f"/{START}", {}).status_code in (401, 403)
        assert START in admin(cluster, DUMP, 400)["error"]["message"]
        admin(cluster, START)
        reply = generate(cluster, body(prompt, 9))
        assert_matches(reference, prompt, reply)
        assert total(cluster, "decode", "kv_tokens_received") == len(prompt)
        admin(cluster, STOP)
        generate(cluster, body(prompt, 3))
        records = results(cluster, DUMP)
        counts = np.sum([record["counts"] for record in records.values()], axis=0).tolist()
        assert counts == choices_of(reference, prompt + reply["output_ids"][:-1], len(prompt))
        assert (
            np.sum(records[decode["id"]]["counts"], axis=1).tolist() == [8 * reference.config.num_experts_per_tok] * 2
        )
        with Admin(cluster.grpc_address, admin_key=ADMIN_KEY) as client:
            assert {each.id: each.result for each in client.dump_expert_distribution_record()} == records

        admin(cluster, "slow_down", node=decode["id"], forward_sleep_time=0.2)
        events = stream(cluster, body(prompt, 100))
        next(event for event in events if len(event["output_ids"]) > 2)
        admin(cluster, "set_role", node=spare["id"], role="decode")
        ranks.kill()
        assert_matches(reference, prompt, list(events)[-1])
        assert router_metric(cluster, "baton_router_failovers_total") == 1
