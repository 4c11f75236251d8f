"""The admin calls on one cluster, which the last tests rearrange."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from transformers import AutoModelForCausalLM

from baton.client.admin import AsyncAdmin
from tests.cli.test_doctor import examine
from tests.e2e.calls import ADMIN_KEY, body, exact, generate, generate_all, http, idle_nodes, post, stream
from tests.e2e.test_any_body import damaged, field_names
from tests.engine.test_tensor_dump import assert_equal_to_transformers
from tests.node.test_profiler import complete_events
from tests.running import running_cluster

SECRET = "the secret of the admin tests"
WATCHDOG_S = 2
FIRST_PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("admin")


@pytest.fixture(scope="module")
def cluster(tiny_text_model, folder):
    flags = ["--routers=2", "--deterministic", f"--watchdog-timeout={WATCHDOG_S}", f"--profile-folder={folder}"]
    flags += [f"--debug-tensor-dump-folder={folder / 'dump'}", "--debug-tensor-dump-steps=2"]
    env = {"BATON_ADMIN_KEY": ADMIN_KEY, "BATON_CLUSTER_SECRET": SECRET}
    with running_cluster(tiny_text_model, *flags, env=env) as cluster:
        cluster.first_reply = generate(cluster, body(FIRST_PROMPT, 3))
        cluster.prefill, cluster.decode = (cluster.nodes(role)[0]["id"] for role in ("prefill", "decode"))
        yield cluster
        assert "Traceback" not in cluster.log()


def admin(cluster, call, status=200, /, **fields):
    response = http.post(f"{cluster.url}/{call}", json=fields, headers={"authorization": f"Bearer {ADMIN_KEY}"})
    assert response.status_code == status, response.text
    return response.json()


def results(cluster, call, **fields):
    return {each["id"]: each["result"] for each in admin(cluster, call, **fields)["results"]}


def state(cluster, node):
    return results(cluster, "get_internal_state", node=node)[node]


def test_both_halves_of_a_hand_off_dump_what_transformers_computes(cluster, folder, tiny_text_model):
    (prompt_step, *_), decode_steps = (
        sorted((folder / "dump" / each).iterdir()) for each in (cluster.prefill, cluster.decode)
    )
    reference = AutoModelForCausalLM.from_pretrained(tiny_text_model)
    tokens = FIRST_PROMPT + cluster.first_reply["output_ids"][:2]
    assert_equal_to_transformers([prompt_step, *decode_steps], reference, tokens)


def test_a_call_needs_the_admin_key_and_says_where_it_failed(cluster):
    assert post(cluster, "/slow_down", {"forward_sleep_time": 1}).status_code == 403
    reply = admin(cluster, "get_internal_state", 404, nodes=[cluster.decode, "decode-0"])
    assert [each["success"] for each in reply["results"]] == [True, False] and "decode-0" in reply["error"]["message"]
    assert SECRET not in str(reply) and ADMIN_KEY not in str(reply)
    received = reply["results"][0]["result"]["load"]["kv_tokens_received"]
    assert isinstance(received, int) and received >= len(FIRST_PROMPT)


def test_each_node_writes_a_trace_of_its_steps(cluster, folder):
    admin(cluster, "start_profile", 400, output_dir="..")
    promised = results(cluster, "start_profile", output_dir="run", num_steps=3)
    generate(cluster, body(range(60, 90), 8))
    written = results(cluster, "stop_profile")
    assert [written[each]["steps"] for each in (cluster.prefill, cluster.decode)] == [1, 3]
    assert {each["path"] for each in promised.values()} == {str(path) for path in (folder / "run").iterdir()}
    for each in written.values():
        assert sum(event["name"] == "aten::where" for event in complete_events(each["path"])) >= each["steps"]


def test_a_slowed_node_outlasts_its_watchdog_and_obeys_new_limits(cluster):
    payloads = [body([5, first], 4) for first in range(3)]
    expected = [exact(reply) for reply in generate_all(cluster, payloads)]
    admin(cluster, "set_internal_state", 400, server_args={"max_running_requests": 1, "chunked_prefill_size": 513})
    assert "page_size" in admin(cluster, "set_internal_state", 400, server_args={"page_size": 8})["error"]["param"]
    assert state(cluster, cluster.decode)["server_args"]["max_running_requests"] == 256
    limits = {"max_running_requests": 1, "chunked_prefill_size": 8, "itl_target": 50}
    assert results(cluster, "set_internal_state", server_args=limits)[cluster.decode]["server_args"] == limits
    admin(cluster, "slow_down", node=cluster.decode, forward_sleep_time=600)
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(generate_all, cluster, payloads)
        time.sleep(WATCHDOG_S + 1.6)
        cluster.wait_until(lambda: len(state(cluster, cluster.decode)["requests"]) == 3)
        assert [(node["state"], node["running"], node["waiting"]) for node in cluster.nodes("decode")] == [
            ("ready", 1, 2)
        ]
        admin(cluster, "slow_down", forward_sleep_time=None)
        assert [exact(reply) for reply in replies.result()] == expected
    steps = state(cluster, cluster.prefill)["steps"]
    generate(cluster, body(range(100, 140), 2))
    assert state(cluster, cluster.prefill)["steps"] == steps + 5
    assert {node["max_running_requests"] for node in http.get(f"{cluster.url}/get_server_info").json()["nodes"]} == {1}
    limits = {"max_running_requests": 256, "chunked_prefill_size": 512, "itl_target": None}
    assert results(cluster, "set_internal_state", server_args=limits)[cluster.decode]["server_args"] == limits


async def test_the_log_level_changes_on_every_router_and_node(cluster):
    members = sorted(member["id"] for kind in ("nodes", "routers") for member in cluster.cluster()[kind])
    async with AsyncAdmin(cluster.grpc_address, admin_key=ADMIN_KEY) as client:
        answers = await client.configure_logging(log_level="error")
        assert [(each.id, each.result["log_level"]) for each in answers] == [(each, "error") for each in members]
        await client.start_profile(cluster.decode)
        (trace,) = await client.stop_profile(cluster.decode)
        assert trace.result["path"] not in cluster.log()
        await client.configure_logging(members[:-1], log_level="info")
        assert [each.result["log_level"] for each in await client.configure_logging()] == [*["info"] * 3, "error"]
        await client.start_profile(cluster.decode)
        (trace,) = await client.stop_profile(cluster.decode)
        assert trace.result["path"] in cluster.log()


def test_the_doctor_measures_the_link_between_the_nodes(cluster):
    status, found = examine(f"--url={cluster.url}", f"--admin-key={ADMIN_KEY}", "--device=cpu")
    assert status == 0 and found["bandwidth"]["detail"].startswith(f"{cluster.prefill} to {cluster.decode}: ")
    assert examine(f"--port={cluster.url.rpartition(':')[2]}", "--admin-key=wrong")[1]["bandwidth"]["status"] == "fault"


def test_no_body_gives_a_5xx(cluster):
    good = [
        ("set_role", {"node": cluster.decode, "role": "decode"}),
        ("start_profile", {"output_dir": "x", "profile_prefix": "y", "start_step": 10**6, "activities": ["CPU"]}),
        ("stop_profile", {"nodes": [cluster.decode]}),
        (
            "set_internal_state",
            {"server_args": {"max_running_requests": 256, "chunked_prefill_size": 512, "itl_target": 0.0}},
        ),
        ("slow_down", {"forward_sleep_time": 0.0}),
        ("configure_logging", {"log_level": "info", "id": cluster.decode}),
        ("measure_bandwidth", {"source": "none"}),
        ("dump_expert_distribution_record", {"node": cluster.decode}),
    ]
    assert "not a mixture of experts" in admin(cluster, "start_expert_distribution_record", 400)["error"]["message"]
    rng, names, headers = random.Random(0), sorted(field_names()), {"authorization": f"Bearer {ADMIN_KEY}"}
    calls = [(call, damaged(rng, fields, names)) for call, fields in rng.choices(good, k=120)]
    for call, fields in [*calls, ("stop_profile", {}), *good[3:6]]:
        response = http.post(f"{cluster.url}/{call}", json=fields, headers=headers)
        assert response.status_code < 500, (call, fields, response.text)


def test_the_nodes_swap_roles_under_load_and_no_answer_changes(cluster):
    payloads = [body(range(first, first + 40), 24, temperature=1, seed=first) for first in range(6)]
    expected = [exact(reply) for reply in generate_all(cluster, payloads)]
    pids, stop = {node["id"]: node["pid"] for node in cluster.nodes()}, threading.Event()

    def keep_asking(index):
        while not stop.is_set():
            assert exact(generate(cluster, payloads[index])) == expected[index]

    assert (
        "last ready decode" in admin(cluster, "set_role", 400, node=cluster.decode, role="prefill")["error"]["message"]
    )
    long = body(range(200, 240), 150, temperature=1, seed=1)
    long_expected = exact(generate(cluster, long))
    admin(cluster, "slow_down", forward_sleep_time=0.01)  # so that the long reply spans the switches
    with ThreadPoolExecutor(len(payloads)) as threads, closing(stream(cluster, long)) as events:
        callers = [threads.submit(keep_asking, index) for index in range(len(payloads))]
        try:
            prefill, decode = cluster.prefill, cluster.decode
            for _ in range(3):
                next(events)
                assert (
                    results(cluster, "set_role", node_id=prefill, role="DECODE")[prefill]["previous_role"] == "prefill"
                )
                time.sleep(0.1)
                admin(cluster, "set_role", id=decode, role="prefill")
                time.sleep(0.1)
                prefill, decode = decode, prefill
            admin(cluster, "slow_down")
            assert exact(list(events)[-1]) == long_expected
        finally:
            stop.set()
        for caller in callers:
            caller.result()

    before = {node["id"]: node for node in idle_nodes(cluster)}
    assert {node_id: node["pid"] for node_id, node in before.items()} == pids
    for first in range(4):  # some go through each router
        generate(cluster, body(range(150 + first, 190 + first), 3))
    after = {node["id"]: node for node in idle_nodes(cluster)}
    assert after[prefill]["prompt_tokens_computed"] - before[prefill]["prompt_tokens_computed"] == 160
    assert after[decode]["kv_tokens_received"] - before[decode]["kv_tokens_received"] == 160

    def labels():
        return {
            each["labels"]["member"]: each["labels"]["role"]
            for each in http.get(f"{cluster.url}/metrics/targets").json()
        }

    cluster.wait_until(lambda: (labels()[cluster.prefill], labels()[cluster.decode]) == ("decode", "prefill"))


def test_a_switched_node_is_restarted_in_its_new_role(cluster):
    (victim,) = cluster.nodes("decode")
    assert victim["id"] == cluster.prefill
    time.sleep(0.5)  # the supervisor looks four times a second
    os.kill(victim["pid"], signal.SIGKILL)
    (successor,) = cluster.wait_until(
        lambda: [node for node in cluster.nodes() if node["id"] not in (cluster.prefill, cluster.decode)]
    )
    assert successor["role"] == "decode"
