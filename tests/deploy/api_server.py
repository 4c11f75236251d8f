"""A real kube-apiserver on loopback, with RBAC and Pod Security, and no controller or kubelet."""

import json
import secrets
import ssl
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.cluster.certificates import make_certificate
from tests.cluster.etcd_server import etcd_servers, free_ports
from tests.deploy.chart import program
from tests.running import wait_until

IRREGULAR_PLURALS = {"NetworkPolicy": "networkpolicies"}


class ApiServer:
    def __init__(self, folder, port, token):
        self.port = port
        self.ca = folder / "ca.pem"
        self.kubeconfig = folder / "kubeconfig"
        url, trust = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=self.ca)
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, verify=trust, timeout=60, trust_env=False)
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(self.ca)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def create(self, namespace, manifest, **params):
        """An unknown or repeated field is an error."""
        version, kind = manifest["apiVersion"], manifest["kind"]
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        path = f"{group}{scope}/{IRREGULAR_PLURALS.get(kind, f'{kind.lower()}s')}"
        return self.http.post(path, json=manifest, params={"fieldValidation": "Strict", **params})

    def restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.create(None, namespace).raise_for_status()
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        self.create(name, account).raise_for_status()  # a controller's job
        return name


@contextmanager
def api_server(folder):
    program("etcd")
    make_certificate(folder, "ca")
    cert, key = make_certificate(folder, "server", "ca")
    token = secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    with etcd_servers(folder) as (etcd,), (folder / "log").open("wb") as log:
        server = ApiServer(folder, *free_ports(1), token)
        argv = [
            program("kube-apiserver"),
            f"--etcd-servers={etcd.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={server.port}",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'tokens'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={cert}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.96.0.0/16",
        ]
        with subprocess.Popen(argv, stdout=log, stderr=log) as process, server.http:
            try:
                wait_until(lambda: process.poll() is not None or server.is_ready())
                assert process.poll() is None, (folder / "log").read_text()
                yield server
            finally:
                process.kill()
