"""Keys, the cluster's secret and TLS, on a cluster that has them all turned on."""

import os
import ssl
import subprocess

import grpc
import httpx
import pytest

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub
from tests.cluster.certificates import make_certificate
from tests.cluster.etcd_server import free_ports
from tests.e2e.calls import body, http
from tests.running import BATON, running_cluster

SECRETS = {
    "BATON_API_KEY": "user-key",
    "BATON_ADMIN_KEY": "admin-key",
    "BATON_CLUSTER_SECRET": "a secret of some length",
}
REQUEST = pb.GenerateRequest(input_ids={"ids": [5, 6]}, sampling_params={"max_new_tokens": 3, "ignore_eos": True})


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    ca, _ = make_certificate(folder, "ca")
    return MutualTls(*map(str, (ca, *make_certificate(folder, "member", "ca"))))


@pytest.fixture(scope="module")
def cluster(tiny_text_model, tls):
    files = {
        "TLS_CA": tls.ca,
        "TLS_CERT": tls.cert,
        "TLS_KEY": tls.key,
        "SSL_CERTFILE": tls.cert,
        "SSL_KEYFILE": tls.key,
    }
    env = SECRETS | {f"BATON_{name}": path for name, path in files.items()}
    with running_cluster(
        tiny_text_model, "--transport=tcp", "--local-prefill=never", "--routers=2", env=env
    ) as cluster:
        yield cluster
        assert not any(secret in cluster.log() for secret in SECRETS.values())


@pytest.fixture
def https(cluster, tls):
    with httpx.Client(
        base_url=cluster.url, verify=ssl.create_default_context(cafile=tls.ca), timeout=60, trust_env=False
    ) as client:
        yield client


def test_http_needs_a_key_and_pages_cross_mutual_tls(cluster, https):
    assert cluster.url.startswith("https://")
    for headers in ({}, bearer("wrong"), {"authorization": b"Bearer \xff"}):
        assert https.post("/generate", json=body([5], 3), headers=headers).json()["error"]["code"] == "unauthenticated"
        assert {https.get(path, headers=headers).status_code for path in ("/cluster", "/v1/models", "/nowhere")} == {
            401
        }
    assert {https.get(path).status_code for path in ("/health", "/ready", "/metrics")} == {200}
    for key in ("user-key", "admin-key"):
        assert len(https.post("/generate", json=body(range(40), 3), headers=bearer(key)).json()["output_ids"]) == 3
    assert not any(
        secret in https.get("/get_server_info", headers=bearer("user-key")).text for secret in SECRETS.values()
    )


def test_abort_all_needs_the_admin_key_and_reaches_every_router(https):
    long = body([5], 2000) | {"stream": True}
    requests = [https.build_request("POST", "/generate", json=long, headers=bearer("user-key")) for _ in range(12)]
    streams = [https.send(request, stream=True) for request in requests]
    assert https.post("/abort_request", json={"abort_all": True}, headers=bearer("user-key")).status_code == 403
    assert https.post("/abort_request", json={"abort_all": True}, headers=bearer("admin-key")).json() == {"aborted": 12}
    assert all(b'"type":"abort"' in stream.read() for stream in streams)


def test_grpc_needs_a_certificate_and_a_key(cluster, tls):
    def status(credentials, key, call=lambda stub, **options: list(stub.Generate(REQUEST, **options))):
        with grpc.secure_channel(cluster.grpc_address, credentials) as channel:
            try:
                call(InferenceStub(channel), metadata=list(bearer(key).items()))
            except grpc.RpcError as error:
                return error.code()
        return grpc.StatusCode.OK

    def abort_all(stub, **options):
        return stub.Abort(pb.AbortRequest(abort_all=True), **options)

    member, anonymous = grpc.ssl_channel_credentials(*tls.pem()), grpc.ssl_channel_credentials(tls.pem()[0])
    assert status(member, "user-key") == status(member, "admin-key", abort_all) == grpc.StatusCode.OK
    assert status(member, "wrong") == grpc.StatusCode.UNAUTHENTICATED
    assert status(member, "user-key", abort_all) == grpc.StatusCode.PERMISSION_DENIED
    assert status(anonymous, "user-key") == grpc.StatusCode.UNAVAILABLE


async def test_the_client_says_that_its_key_was_refused(cluster, tls):
    async with Client([cluster.grpc_address], api_key="wrong", tls=tls) as client:
        with pytest.raises(RequestError, match="API key"):
            await anext(client.generate(REQUEST))


def test_a_gateway_with_only_the_admin_key_lends_it_to_nobody(cluster, tls):
    [port] = free_ports(1)
    env = {"BATON_ADMIN_KEY": "admin-key", "BATON_TLS_CA": tls.ca, "BATON_TLS_CERT": tls.cert, "BATON_TLS_KEY": tls.key}
    with subprocess.Popen(
        [*BATON, "gateway", f"--cluster={cluster.name}", f"--port={port}"], env=os.environ | env
    ) as gateway:
        try:
            reply = cluster.wait_until(lambda: http.post(f"http://127.0.0.1:{port}/generate", json=body([5], 3)))
            assert reply.status_code == 401
        finally:
            gateway.terminate()


def test_an_empty_key_variable_never_means_no_key():
    result = subprocess.run(
        [*BATON, "gateway"], env=os.environ | {"BATON_API_KEY": ""}, capture_output=True, text=True, timeout=60
    )
    assert "BATON_API_KEY is empty" in result.stderr


def test_the_commands_take_the_key(cluster, tls):
    command = [*BATON, "status", "--url", cluster.url, "--api-key=user-key"]
    assert "decode-" in subprocess.check_output(command, env=os.environ | {"SSL_CERT_FILE": tls.ca}, text=True)


def test_a_node_with_another_secret_gets_no_stream(cluster, https):
    cluster.start_part("decode", "--cluster-secret=some other long secret")
    cluster.wait_until(lambda: "the cluster secrets differ" in cluster.log())
    assert len(https.get("/cluster", headers=bearer("user-key")).json()["nodes"]) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["decode", "model", "--host=0.0.0.0"], "needs a --cluster-secret"),
        (["router", "model", "--cluster-secret=short"], "at least 16"),
        (["gateway", "--api-key="], "--api-key must be"),
        (["gateway", "--tls-ca=ca.pem"], "needs all of"),
        (["gateway", "--ssl-certfile=missing.pem"], "No such file"),
    ],
)
def test_an_open_or_half_set_up_part_refuses_to_start(arguments, cause):
    result = subprocess.run([*BATON, *arguments], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line
