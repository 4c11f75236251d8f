"""A node's reports, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.node.stages import StageMetrics
from baton.proto.cluster_pb2 import Holdings, Load
from baton.proto.node_pb2 import EngineReport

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
    "draft_tokens": "Draft tokens that were verified.",
    "draft_tokens_accepted": "Draft tokens that were kept.",
    "adapters_paged_in": "Times that an adapter was brought to the device.",
}
TIER_COUNTERS = {
    "hit_tokens": "Tokens whose KV was found in a tier, and so not computed.",
    "written_tokens": "Tokens whose KV was written to a tier.",
}
TIER_GAUGES = {
    "held_tokens": ("baton_node_cache_held_tokens", "Tokens whose KV a tier below the device holds."),
    "token_s": ("baton_node_cache_token_seconds", "What bringing one token's KV from a tier takes; 0 until measured."),
}
# These series start at zero, so that a rate sees their first miss.
MISS_CAUSES = {
    "host": ("absent", "slower", "busy", "evicted"),
    "store": ("absent", "slower", "busy", "flushed", "stuck", "torn", "corrupt", "foreign", "version", "full", "io"),
    "peer": ("slower", "gone", "failed"),
}


class NodeMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._collector = LoadCollector()
        self._stages = StageMetrics(registry)
        registry.register(self._collector)

    def on_report(self, report: EngineReport) -> None:
        if report.HasField("capacity"):
            self._collector.kv_bytes_per_token = report.capacity.kv_bytes_per_token
        if report.HasField("load"):
            self._collector.load = report.load
        if report.HasField("holdings"):
            self._collector.holdings = report.holdings
        self._stages.observe(report.records)


class LoadCollector(Collector):
    def __init__(self) -> None:
        # Replaced whole, since another thread reads them.
        self.load = Load()
        self.holdings = Holdings()
        self.kv_bytes_per_token = 0

    def collect(self) -> Iterator[Metric]:
        load = self.load
        for field, (name, description) in GAUGES.items():
            yield GaugeMetricFamily(name, description, getattr(load, field))
        for field, description in COUNTERS.items():
            yield CounterMetricFamily(f"baton_node_{field}", description, getattr(load, field))
        received_bytes = load.kv_tokens_received * self.kv_bytes_per_token
        yield CounterMetricFamily("baton_node_transfer_bytes", "KV that arrived from another node.", received_bytes)
        yield CounterMetricFamily("baton_node_busy_seconds", "Time in which a step was running.", load.busy_s)
        pages = GaugeMetricFamily("baton_node_kv_pages", "KV pages, by state.", labels=["state"])
        for state in ("free", "cached", "in_use"):
            pages.add_metric([state], getattr(load.kv_pages, state))
        yield pages
        yield from _tier_metrics(load)
        yield from _model_metrics(self.holdings)


def _model_metrics(holdings: Holdings) -> Iterator[Metric]:
    updates, adapters = holdings.weights.number, len({adapter.digest for adapter in holdings.adapters})
    yield GaugeMetricFamily("baton_node_weight_updates", "Updates that led to the weights that it holds.", updates)
    yield GaugeMetricFamily("baton_node_adapters", "Adapters in host memory.", adapters)
    yield GaugeMetricFamily("baton_node_model_trouble", "1 while it cannot get what is wanted.", bool(holdings.trouble))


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
        for cause, count in sorted((dict.fromkeys(MISS_CAUSES.get(tier, ()), 0) | dict(own.misses)).items()):
            misses.add_metric([tier, cause], count)
    yield from (*families.values(), misses)
