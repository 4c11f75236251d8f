"""The manifests against a real kube-apiserver. It has the operator's CRDs only from the second test on."""

import json
import runpy
from pathlib import Path

import httpx
import pytest

from tests.deploy.api_server import api_server
from tests.deploy.chart import BUNDLED, CHART, DEPLOY, GPU, helm, of_kind, parse, render
from tests.running import wait_until

EVERY_OPTION = {
    "image": {"pullSecrets": ["pull"]},
    "modelTokenSecret": "hub",
    "flags": {"auto-roles": True, "ttft-target": 500, "itl-target": 30, "transport": "nixl"},
    "tls": {"secret": "certificate"},
    "gateway": {"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
    "decode": {"nodeSelector": {"a": "b"}, "flags": {"deterministic": True}},
    "modelCache": {"storageClass": "shared"},
    "kvStore": {"enabled": True, "storageClass": "shared"},
    "etcd": {"external": {"urls": ["https://e"], "tlsSecret": "e", "clientCertificate": True, "userSecret": "user"}},
    "networkPolicy": {"clients": [{"podSelector": {}}]},
    "monitoring": {"operator": True, "labels": {"release": "stack"}},
    "podAnnotations": {"a": "b"},
    "extraEnv": [{"name": "A", "value": "b"}],
    "extraVolumes": [{"name": "dumps", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "dumps", "mountPath": "/dumps"}],
}
MANIFESTS = {
    "cpu": lambda: render(monitoring={"operator": True}),
    "gpu": lambda: render(GPU, BUNDLED, monitoring={"operator": True}),
    "every-option": lambda: render(**EVERY_OPTION),
    "plain-gpu": lambda: parse((DEPLOY / "kubernetes/gpu/baton.yaml").read_text()),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture(scope="module")
def operator_crds(server):
    for definition in parse(Path(__file__).with_name("operator_crds.yaml").read_text()).values():
        server.create(None, definition).raise_for_status()
        path = f"/apis/monitoring.coreos.com/v1/{definition['spec']['names']['plural']}"
        wait_until(lambda path=path: server.http.get(path).is_success)


def pod_of(workload):
    """A workload that breaks the level only draws a warning. It is its pods that are refused."""
    template = workload["spec"]["template"]
    claims = [claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", [])]
    claimed = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    spec = template["spec"] | {"volumes": template["spec"]["volumes"] + claimed}
    metadata = template["metadata"] | {"name": workload["metadata"]["name"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def install(server, namespace, *arguments):
    command = ("upgrade", "--install", "baton", CHART, f"--namespace={namespace}")
    return helm(*command, *arguments, kubeconfig=server.kubeconfig)


def test_the_chart_installs_without_the_operator_and_its_keys_survive_an_upgrade(server):
    def keys():
        return server.http.get("/api/v1/namespaces/release/secrets/baton-keys").json()["data"]

    notes = install(server, server.restricted_namespace("release"))
    assert "No PodMonitor was made" in notes and "no custom metrics API" in notes
    before = keys()
    assert len(set(before.values())) == 3
    install(server, "release", BUNDLED)
    assert keys() == before
    with pytest.raises(RuntimeError, match="first run: kubectl -n release delete statefulset baton-etcd"):
        install(server, "release", GPU)


def test_the_scaler_moves_its_own_deployments_within_their_bounds_and_no_other(server, tmp_path, monkeypatch):
    """On the release above, with the account that the chart gave it."""
    scaler = runpy.run_path(str(CHART / "files/scaler.py"))
    reply = server.http.post("/api/v1/namespaces/release/serviceaccounts/baton-scaler/token", json={"spec": {}})
    files = {"token": reply.json()["status"]["token"], "namespace": "release", "ca.crt": server.ca.read_text()}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    plan = json.loads(server.http.get("/api/v1/namespaces/release/configmaps/baton-scaler").json()["data"]["plan.json"])
    entry = plan["baton-gateway"]

    def count_after(answer):
        result = [{"value": [0, answer]}] if answer else []
        reply = httpx.Response(503 if answer is None else 200, json={"data": {"result": result}})
        with httpx.Client(base_url="http://prometheus", transport=httpx.MockTransport(lambda _: reply)) as prometheus:
            needed = scaler["needed_pods"](prometheus, entry["query"])
        scaler["scale"](deployments, "baton-gateway", needed, entry["min"], entry["max"])
        return server.http.get("/apis/apps/v1/namespaces/release/deployments/baton-gateway").json()["spec"]["replicas"]

    with scaler["open_deployments"](tmp_path) as deployments:
        assert [count_after(answer) for answer in ("9", None, "", "0", "0", "0")] == [3, 3, 3, 2, 1, 1]
        assert deployments.get("baton-prometheus/scale").status_code == 403


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_manifest_and_every_pod_is_accepted_at_the_restricted_level(server, operator_crds, name):
    namespace, objects = server.restricted_namespace(name), MANIFESTS[name]()
    pods = [pod_of(workload) for workload in of_kind(objects, "Deployment", "StatefulSet")]
    assert len(pods) >= 4 and all(pod["spec"]["enableServiceLinks"] is False for pod in pods)
    for manifest in [*objects.values(), *pods]:
        reply = server.create(namespace, manifest)
        assert (reply.status_code, reply.headers.get("warning")) == (201, None), reply.text


def test_a_pod_that_may_gain_privileges_and_a_misspelt_field_are_refused(server):
    namespace = server.restricted_namespace("planted")
    deployment = parse((DEPLOY / "kubernetes/baton.yaml").read_text())["Deployment", "baton-decode"]
    pod = pod_of(deployment)
    del pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"]
    refusal = server.create(namespace, pod)
    assert refusal.status_code == 403 and 'violates PodSecurity "restricted' in refusal.json()["message"]
    deployment["spec"]["replica"] = 2
    assert server.create(namespace, deployment).status_code == 400
