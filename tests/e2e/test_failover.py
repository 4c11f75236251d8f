"""No client sees a dead worker: streams go on, bit for bit, through kills, freezes and drains."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.bootstrap.relay import Relay, flip_a_bit
from tests.cluster.etcd_server import free_ports
from tests.e2e.calls import body, http, idle_nodes, post, total
from tests.running import running_cluster, wait_until

NEW_TOKENS = 200


def completion(cluster, seed, prompt_tokens=300):
    """Its stop string never comes whole, so text is held back again and again."""
    prompt = random.Random(seed).choices(range(256), k=prompt_tokens)
    sampling = {"seed": seed, "temperature": 0.8, "presence_penalty": 0.4, "repetition_penalty": 1.2}
    ending = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "stop": [f"{letter}-never" for letter in "abcdefgh"]}
    return {"model": cluster.model, "prompt": prompt, "logprobs": 2, "stream": True, **sampling, **ending}


class Streams:
    """Four completions under way. Each is retold as (text, logprobs, finish reason)."""

    def __init__(self, cluster, salt=""):
        self.logprobs = [[] for _ in range(4)]
        threads = ThreadPoolExecutor(4)
        self._futures = [threads.submit(self._read, cluster, seed, salt) for seed in range(4)]
        threads.shutdown(wait=False)

    def wait_for_tokens(self):
        wait_until(lambda: any(len(logprobs) > 10 for logprobs in self.logprobs))

    def answers(self):
        return [future.result() for future in self._futures]

    def _read(self, cluster, seed, salt):
        payload, text = completion(cluster, seed) | {"cache_salt": salt}, ""
        with http.stream("POST", f"{cluster.url}/v1/completions", json=payload) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    assert '"error"' not in line[:16], line
                    [choice] = json.loads(line.removeprefix("data: "))["choices"]
                    text += choice["text"]
                    self.logprobs[seed] += (choice["logprobs"] or {}).get("token_logprobs", [])
        assert len(self.logprobs[seed]) == NEW_TOKENS
        return text, self.logprobs[seed], choice["finish_reason"]


def router_metric(cluster, name):
    families = cluster.metric_families("routers")
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def wait_until_whole(cluster, nodes=3, routers=2, without=None):
    def whole():
        view = cluster.cluster()
        pids = [part["pid"] for part in view["nodes"] + view["routers"]]
        states = [node["state"] for node in view["nodes"]]
        return states == ["ready"] * nodes and len(view["routers"]) == routers and without not in pids

    cluster.wait_until(whole)


def busy_node(cluster, role):
    return cluster.wait_until(lambda: next((node for node in cluster.nodes(role) if node["running"]), None))


@pytest.fixture(scope="module")
def cluster(tiny_text_model):
    # Chunks of two tokens make a hand-off last long enough to be hit.
    flags = ["--decode=2", "--routers=2", "--deterministic", "--chunked-prefill-size=2", "--kv-tokens=8192"]
    with running_cluster(tiny_text_model, *flags, "--device=cpu", "--watchdog-timeout=5") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def right_answers(cluster):
    return Streams(cluster).answers()


@pytest.fixture
def streams(cluster, right_answers, request):
    """Whatever the test does to the cluster, these must end as if nothing had happened."""
    wait_until_whole(cluster)
    streams = Streams(cluster, salt=request.node.name)
    yield streams
    assert streams.answers() == right_answers
    idle_nodes(cluster)


def test_a_decode_node_is_killed_and_restarted(cluster, streams):
    failovers = router_metric(cluster, "baton_router_failovers_total")
    streams.wait_for_tokens()
    os.kill(pid := busy_node(cluster, "decode")["pid"], signal.SIGKILL)
    wait_until_whole(cluster, without=pid)
    assert router_metric(cluster, "baton_router_failovers_total") > failovers


def test_the_only_prefill_node_is_killed_in_mid_transfer(cluster, streams):
    local = router_metric(cluster, "baton_router_local_prefills_total")
    os.kill(busy_node(cluster, "prefill")["pid"], signal.SIGKILL)
    streams.answers()
    assert router_metric(cluster, "baton_router_local_prefills_total") > local


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_frozen_node_is_left_and_harms_nothing_when_it_wakes(cluster, streams, role):
    failovers = router_metric(cluster, "baton_router_failovers_total")
    os.killpg(pid := busy_node(cluster, role)["pid"], signal.SIGSTOP)
    cluster.wait_until(lambda: router_metric(cluster, "baton_router_failovers_total") > failovers)
    os.killpg(pid, signal.SIGCONT)
    cluster.wait_until(lambda: pid in [node["pid"] for node in cluster.nodes()])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_routers_are_lost_one_after_the_other(cluster, streams, fault):
    streams.wait_for_tokens()
    first, second = (router["pid"] for router in cluster.cluster()["routers"])
    os.kill(first, fault)
    os.kill(second, signal.SIGKILL)
    streams.answers()
    if fault == signal.SIGSTOP:
        os.kill(first, signal.SIGCONT)
    wait_until_whole(cluster, without=second)


def test_the_watchdog_logs_a_stuck_engines_stacks_and_ends_the_node(cluster, streams):
    node = psutil.Process(busy_node(cluster, "decode")["pid"])
    [engine] = node.children()
    engine.suspend()
    wait_until_whole(cluster, without=node.pid)
    assert "_step_forever" in cluster.log().partition("watchdog: the step loop has been stuck")[2]


def test_a_draining_node_moves_its_requests_and_exits_with_0(cluster, streams):
    moves = router_metric(cluster, "baton_router_moves_total")
    os.kill(busy_node(cluster, "decode")["pid"], signal.SIGTERM)
    cluster.wait_until(lambda: "exited with status 0" in cluster.log())
    assert router_metric(cluster, "baton_router_moves_total") > moves


def test_a_draining_router_and_gateway_finish_their_streams(cluster, streams):
    cluster.wait_until(lambda: router_metric(cluster, "baton_router_open_requests") == 4)
    exits = cluster.log().count("exited with status 0")
    for part in psutil.Process(cluster.process.pid).children():
        if {"router", "gateway"} & set(part.cmdline()):
            part.terminate()
    cluster.wait_until(lambda: cluster.log().count("exited with status 0") == exits + 3)
    wait_until_whole(cluster)


def test_the_last_decode_node_finishes_its_requests_and_then_new_ones_wait_and_get_503(tiny_text_model):
    flags = ["--prefill=0", "--no-restart", "--node-wait-timeout=1", "--device=cpu"]
    with running_cluster(tiny_text_model, *flags) as cluster:
        streams = Streams(cluster)
        wait_until(lambda: all(streams.logprobs))
        os.kill(cluster.nodes()[0]["pid"], signal.SIGTERM)
        assert [reason for *_, reason in streams.answers()] == ["length"] * 4
        cluster.wait_until(lambda: "exited with status 0" in cluster.log())

        refusal = post(cluster, "/generate", body([5], 5))
        assert refusal.status_code == 503 and refusal.headers["retry-after"]
        assert "no decode node" in refusal.json()["error"]["message"]
        assert http.get(f"{cluster.url}/ready").status_code == 503


@pytest.fixture(scope="module")
def strict(tiny_text_model):
    """One node of each role, and a decode node that may never compute a prompt."""
    flags = ["--deterministic", "--transport=tcp", "--local-prefill=never", "--device=cpu"]
    with running_cluster(tiny_text_model, *flags) as cluster:
        yield cluster
        assert total(cluster, "decode", "kv_tokens_received") > 0 == total(cluster, "decode", "prompt_tokens_computed")


def test_a_stream_waits_for_the_only_decode_node_to_come_back(strict, right_answers):
    streams = Streams(strict)
    streams.wait_for_tokens()
    os.kill(strict.nodes("decode")[0]["pid"], signal.SIGKILL)
    assert streams.answers() == right_answers


def test_a_flipped_bit_on_the_wire_costs_a_retry(strict, right_answers):
    # A second prefill node, which peers reach only through relays on another loopback address.
    node_port, kv_port = free_ports(2)
    ports = [f"--node-port={node_port}", f"--bootstrap-port={kv_port}", "--advertise-host=127.0.0.2"]
    Relay(f"127.0.0.1:{node_port}", None, listen_on=("127.0.0.2", node_port))
    relay = Relay(f"127.0.0.1:{kv_port}", flip_a_bit, listen_on=("127.0.0.2", kv_port))
    strict.start_part("prefill", "--deterministic", "--device=cpu", "--threads=1", *ports)
    wait_until_whole(strict, nodes=3, routers=1)
    failovers = router_metric(strict, "baton_router_failovers_total")
    assert Streams(strict, salt="relayed").answers() == right_answers
    assert relay.damaged and router_metric(strict, "baton_router_failovers_total") > failovers
