"""The rendered containers as separate hosts, under mutual TLS. The tests follow one cluster's life, in order."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from numba.core.caching import _CacheLocator

from baton.bench.chaos.network import Network
from baton.kernels import attention_blocks_cpu, attention_rows_cpu, linear_cpu, rows_cpu
from tests.deploy.chart import BUNDLED, ROLES, ROOT, of_kind, policies_allow, render, selects
from tests.deploy.pods import Pod, secret_data
from tests.models.tiny import tiny_model
from tests.running import wait_until

MEMBERS = ("etcd-0", "etcd-1", "etcd-2")
PLACES = (*MEMBERS, *ROLES, "prometheus")
VALUES = {
    "model": "/cache/tiny",
    "modelCache": {"existingClaim": "models"},
    "kvStore": {"enabled": True, "existingClaim": "pages"},
    "tls": {"secret": "certificate"},
    "flags": {"threads": 1},
    "decode": {"flags": {"local-prefill": "never"}},
}


def certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=baton"
    command += " -addext subjectAltName=DNS:baton -keyout key -out cert"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    cert, key = (folder / "cert").read_text(), (folder / "key").read_text()
    return {"stringData": {"ca.crt": cert, "tls.crt": cert, "tls.key": key}}


def fill_model_cache(folder):
    """With the kernels as an earlier pod would have left them, which saves each node 15 s."""
    tiny_model("llama", folder / "tiny")
    for file in (folder / "tiny").iterdir():
        file.chmod(0o644)
    for module in (attention_blocks_cpu, attention_rows_cpu, linear_cpu, rows_cpu):
        kept = folder / "numba" / _CacheLocator.get_suitable_cache_subpath(module.__file__)
        kept.mkdir(parents=True, exist_ok=True)
        for file in (ROOT / "kernels/__pycache__").glob(f"{module.__name__.rpartition('.')[2]}.*.nb?"):
            shutil.copy(file, kept)


def host_names(objects, templates, network):
    """What the cluster's DNS would answer for the rendered Services."""
    lines = ["127.0.0.1 localhost"]
    for service in of_kind(objects, "Service"):
        name, spec = service["metadata"]["name"], service["spec"]
        for place, template in templates.items():
            if selects({"matchLabels": spec["selector"]}, template["metadata"]["labels"]):
                is_headless = spec.get("clusterIP") == "None" and spec["publishNotReadyAddresses"]
                lines.append(f"{network.hosts[place]} {f'baton-{place}.{name}' if is_headless else name}")
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """All but the nodes, which the first test starts."""
    folder, network = tmp_path_factory.mktemp("pods"), Network(PLACES)
    objects = render(BUNDLED, **VALUES) | {("Secret", "certificate"): certificate(folder)}
    claims = {name: folder / name for name in ("models", "pages")}
    fill_model_cache(claims["models"])
    templates = dict.fromkeys(MEMBERS, objects["StatefulSet", "baton-etcd"]["spec"]["template"])
    templates |= {place: objects["Deployment", f"baton-{place}"]["spec"]["template"] for place in PLACES[3:]}
    hosts = host_names(objects, templates, network)
    with network.built(), ExitStack() as stack:
        pods = {}
        for place, template in templates.items():
            pod = pods[place] = Pod(f"baton-{place}", template, network, place, folder / place, objects, claims, hosts)
            stack.callback(pod.kill)
            if place not in ("prefill", "decode"):
                pod.start()
        key = secret_data(objects, "baton-keys")["api-key"]
        url, headers = f"http://{pods['gateway'].ip}:8000", {"authorization": f"Bearer {key}"}
        http = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False))
        yield SimpleNamespace(objects=objects, pods=pods, http=http)


def wait_for(cluster, probe, places):
    for place in places:
        wait_until(lambda place=place: cluster.pods[place].passes(probe), 120)


def generate(cluster):
    body = {"input_ids": list(range(1, 41)), "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}
    return cluster.http.post("/generate", json=body).raise_for_status().json()["output_ids"]


def test_no_probe_restarts_a_pod_for_want_of_nodes_and_a_loading_node_has_not_started(cluster):
    pods = cluster.pods
    wait_for(cluster, "startup", (*MEMBERS, "gateway", "router"))
    assert pods["gateway"].passes("liveness") and pods["gateway"].passes("readiness")
    assert pods["router"].passes("liveness") and not pods["router"].passes("readiness")
    pods["decode"].start()
    pods["prefill"].start()
    wait_for(cluster, "liveness", ["decode"])
    assert not pods["decode"].passes("startup") and not pods["decode"].passes("readiness")


def test_an_etcd_member_that_lost_its_data_replaces_itself_and_one_that_kept_it_stays(cluster):
    def ids():
        url = f"http://{cluster.pods['etcd-2'].ip}:2379/v3/cluster/member/list"
        return {each["name"]: each["ID"] for each in cluster.http.post(url, json={}).json()["members"]}

    wait_for(cluster, "readiness", MEMBERS)
    before = ids()
    for place in ("etcd-0", "etcd-1"):
        pod = cluster.pods[place]
        pod.kill()
        if place == "etcd-0":
            shutil.rmtree(pod.folder / "data")
        pod.start()
        wait_for(cluster, "readiness", MEMBERS)
    assert [ids()[name] == before[name] for name in sorted(before)] == [False, True, True]
    assert len(ids()) == 3


def test_every_probe_passes_and_a_request_crosses_the_hosts(cluster):
    for probe in ("startup", "readiness", "liveness"):
        wait_for(cluster, probe, PLACES)
    wait_until(lambda: cluster.http.get("/ready").is_success)
    assert len(generate(cluster)) == 8

    def nodes():
        return {node["host"]: node for node in cluster.http.get("/cluster").json()["nodes"]}

    wait_until(lambda: nodes()[cluster.pods["decode"].ip]["kv_tokens_received"] == 40)
    assert nodes()[cluster.pods["prefill"].ip]["role"] == "prefill"
    assert cluster.http.get("/cluster", headers={"authorization": ""}).status_code == 401


def test_prometheus_has_the_alerts_and_every_signal_that_a_role_is_scaled_on(cluster):
    plan = json.loads(cluster.objects["ConfigMap", "baton-scaler"]["data"]["plan.json"])
    url = f"http://{cluster.pods['prometheus'].ip}:9090/api/v1/query"
    assert cluster.http.get(url.replace("query", "rules")).json()["data"]["groups"]
    for role in ROLES:
        series = [text.partition(")")[0] for text in plan[f"baton-{role}"]["query"].split("sum(")[1:]]
        assert series
        for query in series:
            wait_until(lambda query=query: cluster.http.get(url, params={"query": query}).json()["data"]["result"])


def test_pods_use_the_ports_that_they_declare_and_that_the_policies_allow(cluster):
    pods, used = {pod.ip: pod for pod in cluster.pods.values()}, set()
    for source in pods.values():
        listening, dialled = source.sockets()
        assert listening == set(source.ports.values()), source.name
        used |= {(source, pods[ip], port) for ip, port in dialled if ip in pods and pods[ip] is not source}
    for source, target, port in used:
        assert policies_allow(cluster.objects, source.template, target.template, port), (source.name, target.name, port)

    stranger = {"metadata": {"labels": {}}}
    open_to_all = {
        (pod.name, port)
        for pod in pods.values()
        for port in pod.ports.values()
        if policies_allow(cluster.objects, stranger, pod.template, port)
    }
    assert open_to_all == {("baton-gateway", 8000), ("baton-router", 50051)}
    rules = [rule for each in of_kind(cluster.objects, "NetworkPolicy") for rule in each["spec"].get("ingress", [])]
    allowed = {port["port"] for rule in rules for port in rule["ports"]}
    # 9090 is for Grafana and the scaler, which do not run here.
    assert allowed - {"http", 9090} == {port for _, _, port in used} - {9100}


def test_sigterm_ends_each_role_cleanly(cluster):
    for role in ROLES:
        cluster.pods[role].process.terminate()
    for role in ROLES:
        pod = cluster.pods[role]
        assert pod.process.wait(60) == 0, pod.log()
        assert "Read-only file system" not in pod.log() and "Permission denied" not in pod.log()
