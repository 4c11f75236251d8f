import json
import os
import subprocess

import pytest
import yaml

from baton import __version__
from baton.cli.main import server_command
from tests.deploy.chart import (
    BUNDLED,
    CHART,
    DEPLOY,
    GPU,
    ROLES,
    ROOT,
    container_of,
    helm,
    of_kind,
    parse,
    policies_allow,
    program,
    render,
)

AUTO_ROLES = {"auto-roles": True, "ttft-target": 500, "itl-target": 30}


@pytest.mark.parametrize("files", [[], [GPU, BUNDLED]])
def test_helm_lint_passes(files):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, *files)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_plain_manifests_are_current_and_hold_no_secret(tmp_path):
    def read(folder):
        return {path.relative_to(folder): parse(path.read_text()) for path in folder.rglob("*.yaml")}

    program("helm")
    subprocess.run([DEPLOY / "render", tmp_path], env=os.environ | {"KUBECONFIG": os.devnull}, check=True)
    committed = read(DEPLOY / "kubernetes")
    is_current = committed == read(tmp_path)
    assert is_current, "deploy/kubernetes is stale: run deploy/render"
    assert not any(of_kind(objects, "Secret") for objects in committed.values())


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"replicas": {"min": 3}}}, "decode.replicas.min is above its max"),
        ({"router": {"replicas": {"min": 0, "max": 0}}}, "router.replicas.min must be at least 1"),
        ({"flags": {"api-key": "visible"}}, "flags cannot hold api-key; use keysSecret"),
        ({"flags": {"decode-tp-size": 2}}, "use tp-size in that role's flags"),
        ({"autoscaling": {"scaler": "bundled"}}, "needs monitoring.bundled"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, reason):
    with pytest.raises(RuntimeError, match=reason):
        render(**values)


def test_each_command_line_of_the_gpu_values_parses_with_an_outside_etcd(tmp_path):
    external = {"urls": ["https://a", "https://b"], "tlsSecret": "e", "clientCertificate": True}
    own = {"kv-host-tokens": 2_000_000, "deterministic": True, "json-model-override-args": {"a": 1}}
    objects = render(GPU, etcd={"external": external}, decode={"flags": own}, flags={"context-length": 1_000_000})
    assert not [name for _, name in objects if "etcd" in name]
    (tmp_path / "flags.json").write_text(objects["ConfigMap", "baton-flags"]["data"]["flags.json"])
    for role in ROLES:
        name, *arguments = (word.replace("/config/", f"{tmp_path}/") for word in container_of(objects, role)["args"])
        flags = server_command(name).make_context(name, arguments).params
        assert (flags["etcd"], flags["etcd_key"]) == ("https://a,https://b", "/etcd-tls/tls.key")
    assert (flags["device"], flags["kv_tokens"], flags["context_length"]) == ("cuda", None, 1_000_000)
    assert flags["no_cpu_affinity"], "the pods of a machine would all take the same cores"
    assert [flags[name.replace("-", "_")] for name in own] == [2_000_000, True, '{"a":1}']
    assert container_of(objects, "decode")["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_a_node_asks_for_a_gpu_for_each_rank():
    objects = render(GPU, flags={"tp-size": 2}, prefill={"flags": {"tp-size": 4, "pp-size": 2}})
    for role, gpus in {"prefill": 8, "decode": 2, "router": None}.items():
        assert {each.get("nvidia.com/gpu") for each in container_of(objects, role)["resources"].values()} == {gpus}
    assert "nvidia.com/gpu" not in container_of(render(flags={"tp-size": 2}), "decode")["resources"]["limits"]


def test_the_policies_allow_what_a_second_replica_or_a_switched_role_needs():
    objects = render(BUNDLED, networkPolicy={"clients": [{"podSelector": {"matchLabels": {"a": "b"}}}]})

    def allowed(source, target, port):
        pods = (objects["Deployment", f"baton-{name}"]["spec"]["template"] for name in (source, target))
        return policies_allow(objects, *pods, port)

    assert allowed("gateway", "router", 50051) and allowed("router", "router", 50051)
    assert allowed("prefill", "decode", 8998) and allowed("decode", "decode", 8998)
    assert allowed("prometheus", "gateway", 8000) and allowed("scaler", "prometheus", 9090)
    assert not (allowed("decode", "router", 50051) or allowed("gateway", "decode", 50052))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, {"gateway": 2, "router": 1, "prefill": 5, "decode": 3}),
        (AUTO_ROLES, {"gateway": 2, "router": 1, "prefill": 0, "decode": 7}),
    ],
)
def test_the_scalers_queries_give_each_role_the_pods_of_its_own_signal(flags, wanted, tmp_path):
    series = {
        'baton_gateway_open_requests{role="gateway",member="a"}': "150x90",
        'baton_gateway_open_requests{role="gateway",member="b"}': "150x90",
        'baton_router_open_requests{role="router"}': "2000x10 10x79",  # a peak that is over ten minutes old
        'baton_node_queued_tokens{role="prefill"}': "5000x60 0x29",  # and one that is not
        'baton_node_queued_tokens{role="decode"}': "90000x90",
        'baton_node_running_requests{role="decode"}': "4x90",
        'baton_node_kv_pages{role="decode",state="in_use"}': "2000x90",
        'baton_node_kv_pages{role="decode",state="free"}': "9000x90",
        'baton_planner_wanted_nodes{role="prefill"}': "0x90",
        'baton_planner_wanted_nodes{role="decode"}': "7x90",
    }
    plan = json.loads(render(BUNDLED, flags=flags)["ConfigMap", "baton-scaler"]["data"]["plan.json"])
    checks = [
        {"expr": plan[f"baton-{role}"]["query"], "eval_time": "15m", "exp_samples": [{"labels": "{}", "value": count}]}
        for role, count in wanted.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    file = tmp_path / "test.yml"
    file.write_text(json.dumps({"tests": [{"interval": "10s", "input_series": inputs, "promql_expr_test": checks}]}))
    done = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_with_auto_roles_the_nodes_autoscalers_follow_the_planner():
    objects = render(flags=AUTO_ROLES)
    for role in ("prefill", "decode"):
        (metric,) = objects["HorizontalPodAutoscaler", f"baton-{role}"]["spec"]["metrics"]
        selector = {"matchLabels": {"role": role}}
        assert metric["object"]["metric"] == {"name": "baton_planner_wanted_nodes", "selector": selector}
        assert "replicas" not in objects["Deployment", f"baton-{role}"]["spec"]


def test_the_rules_and_dashboards_reach_the_operator_and_the_bundled_pods_unchanged():
    objects = render(BUNDLED, monitoring={"operator": True})
    rules = yaml.safe_load((CHART / "files/alerts.yml").read_text())
    assert objects["PrometheusRule", "baton"]["spec"] == rules
    assert yaml.safe_load(objects["ConfigMap", "baton-prometheus"]["data"]["alerts.yml"]) == rules
    dashboards = {f"baton-{path.name}": json.loads(path.read_text()) for path in CHART.glob("files/dashboards/*.json")}
    offered = objects["ConfigMap", "baton-dashboards"]["data"]
    assert {name: json.loads(text) for name, text in offered.items()} == dashboards


def test_the_images_context_holds_the_folder_of_every_link():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    linked = {path.resolve().name for path in (ROOT / "src/baton").iterdir() if path.is_symlink()}
    assert kept == linked | {"src", "pyproject.toml", "README.md", "LICENSE"}


def test_composes_command_parses_and_its_files_exist():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    name, *arguments = services["baton"]["command"]
    command = server_command(name)
    assert command.make_context(name, arguments).params["advertise_host"] == "baton"
    assert set(services["baton"]["environment"]) - {each.envvar for each in command.params} == {"HF_TOKEN"}
    mounts = [volume.partition(":")[0] for service in services.values() for volume in service["volumes"]]
    assert all((DEPLOY / mount).exists() for mount in mounts if mount.startswith("."))
