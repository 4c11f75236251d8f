"""The chart, rendered by a real Helm."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/baton"
GPU = f"--values={CHART / 'values-gpu.yaml'}"
BUNDLED = f"--values={CHART / 'values-bundled.yaml'}"
ROLES = ("gateway", "router", "prefill", "decode")
SOURCES = {
    "helm": "conda install -c conda-forge kubernetes-helm",
    "kube-apiserver": "conda install -c conda-forge kubernetes-server",
    "etcd": "apt-get install etcd-server",
    "prometheus": "apt-get install prometheus",
    "promtool": "apt-get install prometheus",
}


def program(name):
    path = shutil.which(name)
    assert path, f"this test needs {name} on PATH: {SOURCES[name]}"
    return path


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Returns what it printed. It sees no cluster but that of `kubeconfig`."""
    done = subprocess.run(
        [program("helm"), *arguments, "--values=-"],
        input=json.dumps(values or {}),
        env={"KUBECONFIG": str(kubeconfig), "HOME": "/nonexistent"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


def parse(text):
    """The objects by kind and name."""
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(text, yaml.CSafeLoader) if each}


def render(*arguments, **values):
    return parse(helm("template", "baton", CHART, *arguments, values=values))


def of_kind(objects, *kinds):
    return [each for (kind, _), each in objects.items() if kind in kinds]


def container_of(objects, component):
    return objects["Deployment", f"baton-{component}"]["spec"]["template"]["spec"]["containers"][0]


def selects(selector, labels):
    assert all(each["operator"] == "In" for each in selector.get("matchExpressions", []))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", [])
    )


def policies_allow(objects, source, target, port):
    """Whether one pod template may reach a port of another in its namespace."""
    names = [each["name"] for each in target["spec"]["containers"][0].get("ports", []) if each["containerPort"] == port]
    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy")]
    policies = [each for each in policies if selects(each["podSelector"], target["metadata"]["labels"])]
    return not policies or any(
        ("ports" not in rule or any(each["port"] in (port, *names) for each in rule["ports"]))
        and any(selects(peer["podSelector"], source["metadata"]["labels"]) for peer in rule.get("from") or EVERYONE)
        for policy in policies
        for rule in policy.get("ingress", [])
    )


EVERYONE = [{"podSelector": {}}]
