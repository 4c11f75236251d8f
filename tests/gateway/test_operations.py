import asyncio
import json
import signal
import sys
import uuid

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.membership import new_member, open_membership
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.proto import cluster_pb2
from tests.client.scripted_router import UNLIMITED, reply_text, scripted_router, until
from tests.gateway.served import BODIES, CHAT, COMPLETIONS, GENERATE, chunks_of, error_of

NODE = cluster_pb2.Member(
    id="decode-1",
    role=cluster_pb2.ROLE_DECODE,
    state=cluster_pb2.STATE_STARTING,
    host="h",
    pid=4,
    metrics_address="h:1",
)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("position", [-1, 0, 2], ids=["unaccepted", "accepted", "decoding"])
async def test_a_disconnect_cancels_the_request(gateway, stream, position):
    gateway.router.pause_at = position
    body = json.dumps(BODIES[CHAT] | {"stream": stream}).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
    await until(lambda: gateway.router.open and gateway.router.tokens_sent >= position)
    (reply,) = gateway.router.open.values()
    writer.close()
    await until(reply.done)
    assert reply.cancelled()
    assert "baton_gateway_open_requests 0.0" in (await gateway.http.get("/metrics")).text


async def test_abort_ends_a_request_by_its_rid(gateway):
    gateway.router.pause_at = 2
    reply = asyncio.create_task(gateway.post(COMPLETIONS, rid="r"))
    await until(lambda: gateway.router.tokens_sent == 2)
    assert (await gateway.http.post("/abort_request", json={"rid": "r"})).json() == {"aborted": 1}
    assert (await reply).json()["choices"][0]["finish_reason"] == "abort"
    assert error_of(await gateway.http.post("/abort_request", json={"abort_all": True}), 403)["param"] == "abort_all"
    assert error_of(await gateway.http.post("/abort_request", json={}))["param"] == "rid"


async def test_cluster_has_every_field_even_when_zero(gateway):
    gateway.router.cluster.nodes.append(NODE)
    gateway.router.cluster.routers.add(id="router-1", host="h", pid=5)
    counters = ["running", "waiting", "prompt_tokens_computed", "kv_tokens_received", "retractions"]
    assert (await gateway.http.get("/cluster")).json() == {
        "nodes": [
            {"id": "decode-1", "role": "decode", "host": "h", "pid": 4, "state": "starting", "ranks": 1}
            | dict.fromkeys([*counters, "draft_tokens", "draft_tokens_accepted"], 0)
            | {"weight_version": None, "adapters": [], "released": [], "trouble": None, "progress": ""}
            | {"kv_pages": {"total": 0, "free": 0, "cached": 0, "in_use": 0}}
        ],
        "routers": [{"id": "router-1", "host": "h", "pid": 5}],
        "weight_version": None,
        "adapters": [],
        "released": [],
        "paused": False,
        "pause_mode": None,
    }


async def test_ready_follows_the_router_and_health_does_not(gateway):
    assert (await gateway.http.get("/ready")).is_success
    gateway.router.cluster.ready, gateway.router.cluster.unready_reason = False, "no decode node"
    assert error_of(await gateway.http.get("/ready"), 503)["message"] == "no decode node"
    await gateway.router.kill()
    gateway.members.append(NODE)
    error_of(await gateway.http.get("/ready"), 503)
    error_of(await gateway.post(CHAT, stream=True), 503)
    assert (await gateway.http.get("/health")).is_success
    assert (await gateway.http.get("/cluster")).json()["nodes"][0]["id"] == "decode-1"


async def test_metrics_count_requests_and_list_targets(gateway):
    await gateway.post(COMPLETIONS, model="secret", stream=True)
    await gateway.post(CHAT, secret=1)
    text = (await gateway.http.get("/metrics")).text
    families = text_string_to_metric_families(text)
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert "secret" not in text and all(name.startswith("baton_") for name, *_ in values)
    assert values["baton_gateway_requests_total", "length", COMPLETIONS] == 1
    assert values["baton_gateway_requests_total", "invalid_request", CHAT] == 1
    assert values["baton_gateway_tokens_total", "completion"] == 16
    assert values["baton_gateway_tokens_total", "prompt"] == 7
    assert values["baton_gateway_time_to_first_token_seconds_count",] == 1
    gateway.members.append(NODE)
    targets = [{"targets": ["h:1"], "labels": {"role": "decode", "member": "decode-1"}}]
    assert (await gateway.http.get("/metrics/targets")).json() == targets


async def test_the_process_finds_its_router_and_drains_on_sigterm():
    settings = Settings(cluster=f"test-{uuid.uuid4().hex}")
    program = f"""
import sys
from baton.cluster.settings import Settings
from baton.gateway.server import serve
serve(Settings(cluster={settings.cluster!r}, port=0))
assert "torch" not in sys.modules
"""
    async with scripted_router() as router, open_membership(settings) as membership:

        def gateways(state):
            members = membership.members.values()
            return [each for each in members if each.role == cluster_pb2.ROLE_GATEWAY and each.state == state]

        member = new_member(cluster_pb2.ROLE_ROUTER, "127.0.0.1", router.address, "")
        member.state = cluster_pb2.STATE_READY
        membership.announce(member)
        router.pause_at = 2
        process = spawn([sys.executable, "-c", program])
        try:
            await until(lambda: gateways(cluster_pb2.STATE_READY))
            url = f"http://{gateways(cluster_pb2.STATE_READY)[0].address}"
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as http:
                reply = asyncio.create_task(http.post(GENERATE, json={"text": "hi", "stream": True}))
                await until(lambda: router.tokens_sent == 2)
                process.send_signal(signal.SIGTERM)
                await until(lambda: gateways(cluster_pb2.STATE_DRAINING))
                with pytest.raises(httpx.ConnectError):
                    async with asyncio.timeout(20):
                        while True:
                            await http.get("/health", headers={"connection": "close"})
                            await asyncio.sleep(0.3)
                router.pause_at = UNLIMITED
                assert chunks_of(await reply)[-1]["text"] == reply_text(128)
            await until(lambda: process.poll() is not None)
            assert process.returncode == 0
        finally:
            process.kill()
            process.wait()
