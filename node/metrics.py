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
TIER_COUNTERS = {
    "hit_tokens": "Tokens whose KV was found in a tier, and so not computed.",
    "written_tokens": "Tokens whose KV was written to a tier.",
}
TIER_GAUGES = {
    "held_tokens": ("baton_node_cache_held_tokens", "Tokens whose KV a tier below the device holds."),
    "token_s": ("baton_node_cache_token_seconds", "What bringing one token's KV from a tier takes; 0 until measured."),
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
        yield from _tier_metrics(load)


def _tier_metrics(load: Load) -> Iterator[Metric]:
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for field, description in TIER_COUNTERS.items():
        families[field] = CounterMetricFamily(f"baton_node_cache_{field}", description, labels=["tier"])
    for field, (name, description) in TIER_GAUGES.items():
        families[field] = GaugeMetricFamily(name, description, labels=["tier"])
    description = "Reads from a tier, and pages written to it, that came to nothing."
    misses = CounterMetricFamily("baton_node_cache_misses", description, labels=["tier", "cause"])
    for tier, own in sorted(load.tiers.items()):
        for field, family in families.items():
            family.add_metric([tier], getattr(own, field))
        for cause, count in sorted(own.misses.items()):
            misses.add_metric([tier, cause], count)
    yield from (*families.values(), misses)
