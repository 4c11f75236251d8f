"""A real Prometheus finds a cluster, and scrapes it through the death of a node."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.client.sync import Baton
from baton.cluster.addresses import listen
from tests.deploy.chart import ROOT, program
from tests.e2e.calls import body, generate, http, idle_nodes, post, stream
from tests.running import running_cluster

FILES = ROOT / "deploy/helm/baton/files"
FLAGS = ["--decode=2", "--gateway-workers=2", "--metrics-labels=team", "--no-restart", "--kv-tokens=1024"]
FLAGS += ["--kv-host-tokens=8192", "--kv-prefetch=always", "--crash-dump-folder=crashes"]
# So loose that the planner switches nothing.
FLAGS += ["--auto-roles", "--ttft-target=60000", "--itl-target=10000"]
PROMPTS, PROMPT_TOKENS, STREAM_TOKENS = 12, 200, 100


@contextlib.contextmanager
def running_prometheus(cluster, folder):
    """Yields a function from a query to its series."""
    discovery = {"url": f"{cluster.url}/metrics/targets", "refresh_interval": "1s"}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [str(FILES / "alerts.yml")],
        "scrape_configs": [{"job_name": "baton", "honor_labels": True, "http_sd_configs": [discovery]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with listen("127.0.0.1", 0) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        return http.get(f"http://{address}/api/v1/query", params={"query": expression}).raise_for_status().json()

    argv = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*argv, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield lambda expression: query(expression)["data"]["result"]
        finally:
            process.kill()


def send_load(cluster):
    """The pools hold a few of these prompts, so the second round fetches from host memory."""
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    for prompt in prompts * 2:
        generate(cluster, body(prompt, 4))
    batch = {"prompt": [[1, 2], [3, 4], [5, 6]], "n": 2, "max_tokens": 4, "ignore_eos": True}
    labels = {"x-custom-labels": '{"team": "a \\"b\\"", "user": "secret"}'}
    assert http.post(f"{cluster.url}/v1/completions", json=batch, headers=labels).is_success
    assert post(cluster, "/generate", body([10**6], 4)).status_code == 400
    with Baton([cluster.grpc_address]) as client:
        client.generate([1, 2], max_new_tokens=4, ignore_eos=True)


def kill_a_node_in_a_stream(cluster):
    """Returns its id."""

    def slow_down(seconds):
        http.post(
            f"{cluster.url}/slow_down", json={"forward_sleep_time": seconds}, headers={"authorization": "Bearer k"}
        )

    slow_down(0.1)  # or the stream might end before its node does
    events = stream(cluster, body([7, 8], STREAM_TOKENS))
    next(events)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, events)
        (victim,) = cluster.wait_until(lambda: [node for node in cluster.nodes("decode") if node["running"]], 20)
        os.kill(victim["pid"], signal.SIGKILL)
        slow_down(0)
        assert len(rest.result()[-1]["output_ids"]) == STREAM_TOKENS
    return victim["id"]


@pytest.fixture(scope="module")
def scraped(tiny_text_model, tmp_path_factory):
    with (
        running_cluster(tiny_text_model, *FLAGS, "--admin-key=k") as cluster,
        running_prometheus(cluster, tmp_path_factory.mktemp("prometheus")) as query,
    ):

        def value(expression):
            return sum(float(series["value"][1]) for series in query(expression))

        cluster.wait_until(lambda: value("up") == 5 and value("baton_planner_leader"))
        send_load(cluster)
        idle_nodes(cluster)
        cluster.wait_until(lambda: value('baton_node_stage_seconds_count{stage="transfer"}') == 2 * PROMPTS + 4, 20)
        early_alerts = query('ALERTS{alertstate="firing"}')
        victim = kill_a_node_in_a_stream(cluster)
        cluster.wait_until(lambda: value("baton_gateway_open_requests + on() baton_router_open_requests") == 0, 20)
        cluster.wait_until(lambda: value("baton_gateway_requests_total") >= 2 * PROMPTS + 3, 20)
        cluster.wait_until(lambda: value("baton_router_requests_total") >= 2 * PROMPTS + 6, 20)
        targets = http.get(f"{cluster.url}/metrics/targets").json()
        pages = [
            http.get(f"http://{each['targets'][0]}/metrics").text
            for each in targets
            if each["labels"]["member"] != victim
        ]
        yield SimpleNamespace(
            cluster=cluster, query=query, value=value, early_alerts=early_alerts, victim=victim, pages=pages
        )


def families(scraped):
    return [family for page in scraped.pages for family in text_string_to_metric_families(page)]


def test_each_request_counts_once(scraped):
    plain = 2 * PROMPTS
    completion_tokens = 4 * plain + 4 * 6 + STREAM_TOKENS
    expected = {
        'baton_gateway_requests_total{outcome="length"}': plain + 2,
        'baton_gateway_requests_total{outcome!="length"}': 1,
        "baton_gateway_requests_total{team='a \"b\"'}": 1,
        'baton_gateway_refusals_total{cause="invalid_request"}': 1,
        "baton_gateway_time_to_first_token_seconds_count": plain + 2,
        "baton_gateway_request_duration_seconds_count": plain + 2,
        'baton_gateway_tokens_total{kind="prompt"}': PROMPT_TOKENS * plain + 6 + 2,
        'baton_gateway_tokens_total{kind="completion"}': completion_tokens,
        # Each prompt of the batch, and the call over gRPC.
        'baton_router_requests_total{outcome="length"}': plain + 5,
        "baton_router_refusals_total": 1,
        "baton_router_time_to_first_token_seconds_count": plain + 5,
        'baton_router_tokens_total{kind="completion"}': completion_tokens + 4,
        "baton_router_failovers_total": 1,
        "baton_gateway_workers": 2,
    }
    assert {query: scraped.value(query) for query in expected} == expected
    assert not any("secret" in page for page in scraped.pages)


def test_a_killed_node_fires_its_alerts_and_nothing_fired_before(scraped):
    assert not scraped.early_alerts
    for labels in (
        'alertname="BatonNodeLost", role="decode"',
        f'alertname="BatonProcessGone", member="{scraped.victim}"',
    ):
        scraped.cluster.wait_until(lambda labels=labels: scraped.query(f'ALERTS{{alertstate="firing", {labels}}}'), 30)


def test_every_dashboard_query_returns_data_and_every_metric_is_shown(scraped):
    panels = [panel for path in FILES.glob("dashboards/*.json") for panel in json.loads(path.read_text())["panels"]]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    for query in queries:
        series = scraped.query(query.replace("$__rate_interval", "5m"))
        assert any(each["value"][1] != "NaN" for each in series), query

    def named_in(text):
        return {re.sub("_(total|bucket|sum|count)$", "", name) for name in re.findall(r"baton_\w+", text)}

    exported = {family.name for family in families(scraped)}
    assert named_in(" ".join(queries)) == exported >= named_in((FILES / "alerts.yml").read_text())


def test_promtool_passes_every_process(scraped):
    assert len(scraped.pages) == 4
    for page in scraped.pages:
        done = subprocess.run([program("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_reference_lists_what_is_exported(scraped):
    rows = re.findall(r"^\| `(baton_\w+)` \| (\w+) \|([^|]*)\|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    documented = {(name, kind, frozenset(re.findall(r"\w+", labels))) for name, kind, labels in rows}
    exported = {
        (family.name + "_total" * (family.type == "counter"), family.type, frozenset(sample.labels) - {"le", "team"})
        for family in families(scraped)
        for sample in family.samples
    }
    assert documented == exported
