"""`baton gateway --gateway-workers 2` as real processes, in front of a scripted router."""

import asyncio
import json
import signal
import ssl
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.membership import new_member, open_membership
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_GATEWAY, ROLE_ROUTER, STATE_DRAINING, STATE_READY
from tests.client.scripted_router import UNLIMITED, scripted_router, until
from tests.cluster.certificates import make_certificate
from tests.gateway.served import GENERATE
from tests.running import BATON, is_gone


@asynccontextmanager
async def running_gateway(*flags):
    settings = Settings(cluster=f"test-{uuid.uuid4().hex}")
    async with scripted_router() as router, open_membership(settings) as membership:

        def gateways():
            return [each for each in membership.members.values() if each.role == ROLE_GATEWAY]

        member = new_member(ROLE_ROUTER, "127.0.0.1", router.address, "")
        member.state = STATE_READY
        membership.announce(member)
        process = spawn([*BATON, "gateway", f"--cluster={settings.cluster}", "--port=0", "--gateway-workers=2", *flags])
        try:
            await until(gateways)
            workers = psutil.Process(process.pid).children
            yield SimpleNamespace(router=router, process=process, members=gateways, workers=workers)
        finally:
            process.kill()
            process.wait()


async def value(http, name, **labels):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"baton_gateway_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def test_two_workers_are_one_gateway_through_a_death_and_a_drain(tmp_path):
    authority, _ = make_certificate(tmp_path, "ca")
    certificate, key = make_certificate(tmp_path, "gateway", "ca")
    flags = [f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}", "--api-key=k"]
    flags += ["--metrics-labels=team", "--metrics-label-values=1"]
    async with running_gateway(*flags) as gateway, AsyncExitStack() as stack:
        (member,), router = gateway.members(), gateway.router
        options = {"verify": ssl.create_default_context(cafile=authority), "headers": {"authorization": "Bearer k"}}

        async def connect(worker):
            """A client whose one connection is to `worker`, since the other is stopped while it is made."""
            (other,) = set(gateway.workers()) - {worker}
            http = httpx.AsyncClient(
                base_url=f"https://{member.address}", timeout=30, limits=httpx.Limits(keepalive_expiry=60), **options
            )
            other.suspend()
            await (await stack.enter_async_context(http)).get("/health")
            other.resume()
            return http

        async def start(http, **fields):
            before = len(router.starts)
            reply = asyncio.create_task(http.post(GENERATE, json={"text": "hi"} | fields))
            await until(lambda: len(router.starts) > before)
            return reply

        doomed, survivor = gateway.workers()
        first, second = await connect(doomed), await connect(survivor)
        for http, team in ((first, "a"), (second, "b"), (second, "a")):
            labels = {"x-custom-labels": json.dumps({"team": team})}
            assert (await http.post(GENERATE, json={"text": "hi"}, headers=labels)).is_success
        assert (await first.post(GENERATE, headers={"authorization": "wrong"})).status_code == 401
        assert (await first.post(GENERATE, headers={"x-custom-labels": "{"})).status_code == 400
        for http in (first, second):
            assert [await value(http, "requests_total", team=team) for team in ("a", "__overflow__", "")] == [2, 1, 2]
        assert await value(second, "refusals_total", cause="unauthenticated") == 1
        async with asyncio.timeout(30):  # a worker may not have seen its own gateway join yet
            while not (targets := (await first.get("/metrics/targets")).json()):
                await asyncio.sleep(0.1)
        assert targets[0]["labels"]["__scheme__"] == "https"

        router.pause_at = 2
        batch = await start(first, text=["a", "b"], rid="batch")
        assert (await second.post("/abort_request", json={"rid": "batch"})).json() == {"aborted": 2}
        assert [each["meta_info"]["finish_reason"]["type"] for each in (await batch).json()] == ["abort"] * 2

        lost = await start(first)
        assert await value(second, "open_requests") == 1
        doomed.kill()
        with pytest.raises(httpx.TransportError):
            await lost
        async with asyncio.timeout(30):
            while not (await value(second, "worker_deaths_total") == 1 and await value(second, "workers") == 2):
                await asyncio.sleep(0.1)
        (replacement,) = set(gateway.workers()) - {survivor}
        first = await connect(replacement)
        assert (await value(first, "requests_total"), await value(first, "open_requests")) == (6, 0)
        assert gateway.members() == [member]

        replies = [await start(first), await start(second)]
        for process in (gateway.process, survivor):  # as a service manager signals every process
            process.send_signal(signal.SIGTERM)
        await until(lambda: gateway.members()[0].state == STATE_DRAINING)
        router.pause_at = UNLIMITED
        assert [(await reply).json()["meta_info"]["completion_tokens"] for reply in replies] == [128, 128]
        await stack.aclose()  # or the end of TLS would wait 30 s for an idle client
        await until(lambda: gateway.process.poll() is not None)
        assert gateway.process.returncode == 0 and is_gone(survivor) and is_gone(replacement)


async def test_no_worker_outlives_a_killed_parent():
    async with running_gateway() as gateway:
        workers = gateway.workers()
        workers[0].suspend()
        gateway.process.kill()
        await until(lambda: all(map(is_gone, workers)))
        assert len(workers) == 2
