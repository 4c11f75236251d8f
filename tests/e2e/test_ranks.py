"""Nodes of several rank processes, against Transformers. The tests share one cluster, and the last ones take it apart.

Replica 0 pairs two ranks with one. Replica 1 pairs two stages of two ranks, on two hosts, with four ranks that share
two KV heads.
"""

import os
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.e2e.calls import ADMIN_KEY, assert_matches, body, generate, generate_all, idle_nodes, logprobs, stream
from tests.e2e.rollouts import change
from tests.e2e.test_failover import router_metric
from tests.e2e.test_lora import prompt_of, write_adapter
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import is_gone, running_cluster, wait_until

SHAPE = {"vocab_size": 256, "num_hidden_layers": 3}
NODE_FLAGS = [
    *("--device=cpu", "--kv-tokens=2048", "--chunked-prefill-size=100", "--speculative-algorithm=ngram"),
    *("--enable-lora", "--max-lora-rank=64", "--kv-host-tokens=4096", "--kv-prefetch=always"),
]
REPLICAS = (0, 1)
RANK = "baton.node.rank_main"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_model("qwen2", tmp_path_factory.mktemp("ranks"))
    reference = tiny_model("qwen2", folder, **SHAPE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*NODE_FLAGS, "--prefill-tp-size=2", "--no-restart", f"--admin-key={ADMIN_KEY}"]
    with running_cluster(folder, *flags) as cluster:
        spanning = [*NODE_FLAGS, "--dp-rank=1", "--tp-size=2", "--pp-size=2", "--nnodes=2", "--dist-init-addr", address]
        hosts = [cluster.start_part("prefill", *spanning, f"--node-rank={rank}") for rank in (0, 1)]
        wide = cluster.start_part("decode", *NODE_FLAGS, "--dp-rank=1", "--tp-size=4")
        cluster.wait_until(lambda: [node["state"] for node in cluster.nodes()] == ["ready"] * 4, 240)
        yield SimpleNamespace(cluster=cluster, reference=reference, hosts=hosts, wide=wide)


def on(replica, payload):
    return payload | {"data_parallel_rank": replica}


def swap_roles(cluster):
    for node in sorted(cluster.nodes(), key=lambda node: node["role"] == "decode"):
        change(cluster, "/set_role", node=node["id"], role="prefill" if node["role"] == "decode" else "decode")


def check_replies(cluster, reference, seed, **fields):
    """Several at once on each replica, so that chunks share their steps with streams."""
    prompts = [prompt_of(seed + index, length) for index, length in enumerate((5, 330, 77) * 2)]
    calls = [on(index // 3, body(prompt, 12) | fields) for index, prompt in enumerate(prompts)]
    for prompt, reply in zip(prompts, generate_all(cluster, calls), strict=True):
        assert_matches(reference, prompt, reply)


def family_of(*pids):
    tops = [psutil.Process(pid) for pid in pids]
    return [*tops, *(child for top in tops for child in top.children(recursive=True))]


def test_pages_are_resharded_both_ways_between_tensor_and_pipeline_layouts(served):
    cluster = served.cluster
    assert sorted(node["ranks"] for node in cluster.nodes("prefill")) == [2, 4]
    for seed in (0, 10):
        check_replies(cluster, served.reference, seed)
        swap_roles(cluster)

    def counts():
        return {(node["prompt_tokens_computed"], node["kv_tokens_received"]) for node in idle_nodes(cluster)}

    cluster.wait_until(lambda: counts() == {(412, 412)}, 10)  # each has sent its replica's three, and received three


def test_ranks_listen_on_loopback_alone(served):
    processes = family_of(*(node["pid"] for node in served.cluster.nodes()), served.hosts[1].pid)
    sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert len(sockets) > 11 and {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("replica", REPLICAS)
def test_prompt_logprobs_and_given_embeddings_cross_the_stages(served, replica):
    reference, prompt = served.reference, prompt_of(20, 130)
    reply = generate(served.cluster, on(replica, body(prompt, 2) | {"logprob_start_len": 0}))
    expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(129), prompt[1:]]
    scored = [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]
    torch.testing.assert_close(torch.tensor(scored), expected, atol=1e-3, rtol=0)

    embeds = reference.model.embed_tokens(torch.tensor(prompt)).tolist()
    given = body([], 5) | {"input_ids": None, "input_embeds": embeds}
    assert_matches(reference, prompt, generate(served.cluster, on(replica, given)))


def test_drafts_are_verified_on_every_layout(served):
    """A bias makes the reply repeat itself, and leaves the logprobs the model's own."""
    cluster, prompt = served.cluster, prompt_of(30, 20)
    for _ in range(2):
        for replica in REPLICAS:
            reply = generate(cluster, on(replica, body(prompt, 60, logit_bias={"7": 100})))
            assert reply["output_ids"] == [7] * 60
            expected = served.reference(torch.tensor([prompt + [7] * 59])).logits[0, -60:].log_softmax(-1)[:, 7]
            torch.testing.assert_close(torch.tensor(logprobs(reply)), expected, atol=1e-3, rtol=0)
        swap_roles(cluster)
    cluster.wait_until(lambda: all(node["draft_tokens_accepted"] for node in cluster.nodes()), 10)


def test_an_adapter_reaches_every_rank_and_equals_peft(served, tmp_path):
    adapted = write_adapter(served.reference, tmp_path, seed=1, kind="stabilised")
    change(served.cluster, "/load_lora_adapter", lora_name="tuned", lora_path=str(tmp_path))
    check_replies(served.cluster, adapted, 40, lora_path="tuned")
    change(served.cluster, "/unload_lora_adapter", lora_name="tuned")


def test_every_rank_lends_its_pool_refills_it_from_host_memory_and_takes_new_weights(served, tmp_path):
    cluster, prompt = served.cluster, prompt_of(45, 200)
    generate(cluster, on(1, body(prompt, 2)))
    ranks = [each for each in family_of(served.wide.pid) if RANK in each.cmdline()]
    held = [rank.memory_full_info().rss for rank in ranks]
    change(cluster, "/release_memory_occupation")
    assert [rank.memory_full_info().rss < before for rank, before in zip(ranks, held, strict=True)] == [True] * 3
    change(cluster, "/resume_memory_occupation")
    from_host_memory = generate(cluster, on(1, body(prompt, 4)))
    assert from_host_memory["meta_info"]["cached_tokens"] == 192
    assert_matches(served.reference, prompt, from_host_memory)

    for parameter in served.reference.parameters():
        parameter.add_(0.02 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
    served.reference.save_pretrained(tmp_path)
    change(cluster, "/update_weights_from_disk", model_path=str(tmp_path))
    check_replies(cluster, served.reference, 50)


def survives(served, replica, fault, doomed):
    """A stream goes on through `fault` with Transformers' tokens, and none of the `doomed` node's processes is left."""
    cluster, prompt = served.cluster, prompt_of(60, 20)
    failovers = router_metric(cluster, "baton_router_failovers_total")
    events = stream(cluster, on(replica, body(prompt, 300)))
    next(event for event in events if len(event["output_ids"]) > 3)
    fault()
    assert_matches(served.reference, prompt, list(events)[-1])
    assert router_metric(cluster, "baton_router_failovers_total") > failovers
    wait_until(lambda: all(map(is_gone, doomed)), 30)


def test_a_killed_rank_ends_its_node_and_the_stream_fails_over(served):
    doomed = family_of(served.wide.pid)
    rank = next(process for process in doomed if RANK in process.cmdline())
    survives(served, 1, rank.kill, doomed)
    assert served.wide.wait() == 1 and "rank 1 was killed by SIGKILL, so the node ends" in served.cluster.log()


def test_a_frozen_rank_on_another_host_ends_the_node_on_both(served):
    first, second = served.hosts
    (node,) = (node for node in served.cluster.nodes() if node["pid"] == first.pid)
    change(served.cluster, "/set_role", node=node["id"], role="decode")
    rank = psutil.Process(second.pid).children()[0]
    survives(served, 1, rank.suspend, family_of(first.pid, second.pid))
    assert [first.wait(), second.wait()] == [1, 1]
    assert served.cluster.log().count("rank 2 is frozen, so the node ends") == 2


def test_no_rank_outlives_a_killed_server(served):
    (node,) = (node for node in served.cluster.nodes("prefill") if node["ranks"] == 2)
    doomed = family_of(node["pid"])
    assert len(doomed) == 3
    doomed[1].suspend()
    os.kill(node["pid"], signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, doomed)), 10)
