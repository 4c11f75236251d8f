"""A router's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.cluster.membership import Membership, role_name
from baton.cluster.metrics import members_gauge
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.router.admission import Admission
from baton.router.dispatcher import Dispatcher

COUNTERS = {
    "failovers": "Attempts that were lost to a fault and placed again.",
    "moves": "Attempts that were moved off a draining node.",
    "local_prefills": "Prompts that a decode node computed itself, for want of a prefill node.",
    "chosen_local_prefills": "Prompts that a decode node computed itself, because that was expected to be faster.",
    "holders_named": "Attempts that were told of a peer with a longer prefix.",
}


class RouterCollector(Collector):
    def __init__(
        self,
        admission: Admission,
        dispatcher: Dispatcher,
        membership: Membership | None = None,
        changes: Mapping[tuple[str, str], int] | None = None,
    ) -> None:
        self._changes = {} if changes is None else changes
        self._membership = membership
        self._admission = admission
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "baton_router_open_requests", "Requests that have not ended.", len(self._admission.open)
        )
        yield GaugeMetricFamily("baton_router_nodes", "Nodes with a live stream.", len(self._dispatcher.fleet.nodes))
        index = self._dispatcher.fleet.cache.index
        yield GaugeMetricFamily("baton_router_index_pages", "Pages whose holders the router knows.", len(index))
        yield GaugeMetricFamily("baton_router_index_stride", "The index keeps one page in so many.", index.stride)
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(f"baton_router_{name}", description, self._dispatcher.counts[name])
        lost = CounterMetricFamily("baton_router_nodes_lost", "Nodes that went without a drain.", labels=["role"])
        for role in (ROLE_PREFILL, ROLE_DECODE):
            lost.add_metric([role_name(role)], self._dispatcher.lost_nodes[role])
        yield lost
        wanted = self._dispatcher.fleet.wanted
        yield GaugeMetricFamily("baton_router_weight_updates", "Updates so far.", wanted.state.weights.number)
        yield GaugeMetricFamily("baton_router_adapters", "Adapters that requests may name.", len(wanted.adapters))
        yield GaugeMetricFamily("baton_router_paused", "1 while paused, or memory is released.", bool(wanted.hold))
        changes = CounterMetricFamily("baton_router_changes", "Calls to change the model.", labels=["call", "outcome"])
        for labels, count in list(self._changes.items()):
            changes.add_metric(labels, count)
        yield changes
        if self._membership:
            yield members_gauge(self._membership.members.values())
