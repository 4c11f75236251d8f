import asyncio

import httpx
from prometheus_client import CollectorRegistry, Gauge

from baton.cluster import probes
from baton.cluster.metrics import serve_metrics


async def test_health_needs_a_running_loop_and_ready_needs_more(monkeypatch):
    registry, is_ready = CollectorRegistry(), False
    Gauge("baton_example", "", registry=registry)
    port = serve_metrics("127.0.0.1", 0, registry, lambda: is_ready)

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:

        def statuses():
            return [client.get(path).status_code for path in ("/health", "/ready")]

        assert await asyncio.to_thread(statuses) == [200, 503]
        is_ready = True
        assert await asyncio.to_thread(statuses) == [200, 200]
        monkeypatch.setattr(probes, "LOOP_TIMEOUT_S", 0.01)
        assert statuses() == [503, 503]  # this call blocks the loop
        assert "baton_example" in client.get("/metrics").text
