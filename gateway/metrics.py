"""The gateway's Prometheus metrics, for all its workers. Only a custom label holds anything that a caller sent."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request

from baton.cluster.errors import RequestError
from baton.cluster.metrics import cumulative, members_gauge
from baton.gateway import labels, meter
from baton.gateway.meter import Meter
from baton.gateway.tally import Tally, TallyFiles
from baton.proto.cluster_pb2 import Member

# For each value of a counter's label, the cells that add up to it.
Cells = dict[str, Sequence[int]]
TOKENS: Cells = {
    "prompt": [meter.PROMPT_TOKENS],
    "cached": [meter.CACHED_TOKENS],
    "completion": [meter.FIRST_TOKENS, *range(meter.BETWEEN_TOKENS.first, meter.BETWEEN_TOKENS.total)],
}
REFUSALS: Cells = {cause: [cell] for cause, cell in meter.REFUSALS.items()}
ABORTS: Cells = {
    cause: [meter.REQUESTS[route, outcome] for route in range(meter.MAX_ROUTES)]
    for cause, outcome in (("requested", "abort"), ("disconnected", "disconnected"))
}
HISTOGRAMS = {
    "time_to_first_token": (meter.FIRST_TOKEN, "From a request to its first token."),
    "time_between_tokens": (meter.BETWEEN_TOKENS, "The wait for each token after a reply's first."),
    "time_per_output_token": (meter.PER_TOKEN, "A reply's mean, after its first token."),
    "request_duration": (meter.DURATION, "From a request to its last token."),
}

# A combination of custom labels, and its counts.
Sums = list[tuple[labels.Values, list[float]]]


class Metrics(Collector):
    def __init__(
        self, members: Callable[[], Iterable[Member]] = list, files: TallyFiles | None = None, worker: int = 0
    ) -> None:
        self._members = members
        self._tally = Tally(files or TallyFiles.create())
        self._names = self._tally.files.names
        self._worker = worker
        self._own_row = self._tally.row(0, worker)
        self._own_row[meter.WORKER_UP] = 1
        self._routes: list[str] = []
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def add_route(self, path: str) -> int:
        """Returns its number. Every worker adds the same routes in the same order."""
        assert len(self._routes) < meter.MAX_ROUTES
        self._routes.append(path)
        return len(self._routes) - 1

    def meter(self, route: int, request: Request) -> Meter:
        """Counts and raises the refusal of a header that cannot be read."""
        row = self._own_row
        if self._names and (header := request.headers.get(labels.HEADER)):
            try:
                values = labels.read_header(header, self._names)
            except RequestError:
                Meter(row, row, route).end("invalid_request")
                raise
            row = self._tally.row(self._tally.combinations.number(values), self._worker)
        return Meter(row, self._own_row, route)

    def count_wrong_key(self, path: str) -> None:
        """Its labels are not read, or anyone could use up their values."""
        if path in self._routes:
            Meter(self._own_row, self._own_row, self._routes.index(path)).end("unauthenticated")

    def collect(self) -> Iterator[Metric]:
        sums = [(values, self._tally.sums(number)) for number, values in enumerate(self._tally.combinations.all())]
        plain = sums[0][1]
        yield GaugeMetricFamily("baton_gateway_open_requests", "Generation requests under way.", plain[meter.OPEN])
        yield GaugeMetricFamily("baton_gateway_workers", "HTTP workers that serve.", plain[meter.WORKER_UP])
        yield CounterMetricFamily("baton_gateway_worker_deaths", "Workers that died.", plain[meter.WORKER_DEATHS])
        yield members_gauge(self._members())
        yield self._requests(sums)
        yield self._counter("tokens", "Prompt, cached and completion tokens.", "kind", TOKENS, sums)
        yield self._counter("refusals", "Requests that failed before a node took them.", "cause", REFUSALS, sums)
        yield self._counter("aborts", "Requests that were ended early.", "cause", ABORTS, sums)
        for name, (buckets, description) in HISTOGRAMS.items():
            family = HistogramMetricFamily(f"baton_gateway_{name}_seconds", description, labels=self._names)
            for values, row in sums:
                counts = row[buckets.first : buckets.total]
                family.add_metric(values, cumulative(buckets.bounds_s, counts), row[buckets.total])
            yield family

    def _counter(self, name: str, description: str, label: str, cells: Cells, sums: Sums) -> Metric:
        family = CounterMetricFamily(f"baton_gateway_{name}", description, labels=[label, *self._names])
        for values, row in sums:
            for word, own in cells.items():
                family.add_metric([word, *values], sum(row[cell] for cell in own))
        return family

    def _requests(self, sums: Sums) -> Metric:
        requests = CounterMetricFamily(
            "baton_gateway_requests", "Generation requests that have ended.", labels=["route", "outcome", *self._names]
        )
        for values, row in sums:
            for route, path in enumerate(self._routes):
                counts = {outcome: row[meter.REQUESTS[route, outcome]] for outcome in meter.OUTCOMES}
                # A combination has series only for the routes that it uses.
                for outcome, count in counts.items() if any(counts.values()) or not any(values) else ():
                    requests.add_metric([path, outcome, *values], count)
        return requests
