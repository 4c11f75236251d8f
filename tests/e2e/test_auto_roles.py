"""--auto-roles with real processes."""

import contextlib
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.calls import body, exact, generate, http, idle_nodes
from tests.models.tiny import tiny_model
from tests.running import running_cluster

CLIENTS = 10


@contextlib.contextmanager
def load(cluster, new_payload):
    """Yields the replies so far, and fails if any request does."""
    replies, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            replies.append(generate(cluster, new_payload()))

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client) for _ in range(CLIENTS)]
        try:
            yield replies
        finally:
            stop.set()
            for each in clients:
                each.result()


def planner_metrics(cluster):
    """By the pid of each live router."""
    pids, metrics = {router["id"]: router["pid"] for router in cluster.cluster()["routers"]}, {}
    for target in http.get(f"{cluster.url}/metrics/targets").json():
        if pid := pids.get(target["labels"]["member"]):
            families = text_string_to_metric_families(http.get(f"http://{target['targets'][0]}/metrics").text)
            samples = (sample for family in families if "planner" in family.name for sample in family.samples)
            metrics[pid] = {each.labels.get("role", each.name): each.value for each in samples}
    return metrics


def planner_that_switched(cluster, prefills):
    """Waits until the only leader has brought about this split, and returns its pid."""

    def leader():
        metrics = planner_metrics(cluster)
        leaders = [pid for pid, values in metrics.items() if values["baton_planner_leader"]]
        if len(leaders) == 1 and metrics[leaders[0]]["baton_planner_switches_total"]:
            assert [pid for pid, values in metrics.items() if "prefill" in values and "decode" in values] == leaders
            return len(cluster.nodes("prefill")) == prefills and leaders[0]
        return None

    return cluster.wait_until(leader)


def test_roles_follow_the_load_through_the_planners_death_and_no_request_fails(tmp_path):
    tiny_model("llama", tmp_path)
    flags = ["--auto-roles", "--ttft-target=20", "--itl-target=200", "--prefill=1", "--decode=2", "--routers=2"]
    flags += ["--local-prefill=never", "--max-running-requests=4", "--deterministic", "--no-restart"]
    with running_cluster(tmp_path, *flags, "--kv-tokens=16384") as cluster:
        pids, long_reply = {node["pid"] for node in cluster.nodes()}, body([1, 2, 3], 150)
        expected = exact(generate(cluster, long_reply))
        with load(cluster, lambda: body(random.choices(range(100), k=1500), 2)):
            first = planner_that_switched(cluster, prefills=2)
        with load(cluster, lambda: long_reply) as replies:
            cluster.wait_until(lambda: any(node["running"] for node in cluster.nodes("decode")))
            os.kill(first, signal.SIGKILL)
            assert planner_that_switched(cluster, prefills=1) != first
        assert {exact(reply) for reply in replies} == {expected}
        assert {node["pid"] for node in idle_nodes(cluster)} == pids
