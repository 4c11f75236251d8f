"""A node's load report, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.proto.cluster_pb2 import Load

GAUGES = {
    "running": ("baton_node_running_requests", "Requests that hold pages."),
    "waiting": ("baton_node_waiting_requests", "Requests that wait for pages."),
    "queued_tokens": ("baton_node_queued_tokens", "Prompt tokens that are yet to be computed."),
}
COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed here, without cache hits.",
    "kv_tokens_received": "Positions whose KV arrived from another node.",
    "tokens_generated": "Tokens sampled here.",
    "retractions": "Running requests that gave their pages up, to be computed again.",
}


class LoadCollector(Collector):
    def __init__(self) -> None:
        # Replaced whole, since another thread reads it.
        self.load = Load()

    def collect(self) -> Iterator[Metric]:
        load = self.load
        for field, (name, description) in GAUGES.items():
            yield GaugeMetricFamily(name, description, getattr(load, field))
        for field, description in COUNTERS.items():
            yield CounterMetricFamily(f"baton_node_{field}", description, getattr(load, field))
        pages = GaugeMetricFamily("baton_node_kv_pages", "KV pages, by state.", labels=["state"])
        for state in ("free", "cached", "in_use"):
            pages.add_metric([state], getattr(load.kv_pages, state))
        yield pages
