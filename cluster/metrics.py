"""What the roles' metrics share, and `/metrics` for processes that have no HTTP server of their own."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, product

from prometheus_client import CollectorRegistry, disable_created_metrics, make_wsgi_app, start_http_server
from prometheus_client.core import GaugeMetricFamily

from baton.cluster.addresses import join_address
from baton.cluster.errors import StartError
from baton.cluster.probes import Probes
from baton.proto.cluster_pb2 import Member, Role, State

LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
TOKEN_BUCKETS_S = (0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
FINISHES = ("stop", "length", "abort")
ERRORS = (
    "invalid_request",
    "context_length_exceeded",
    "duplicate_request",
    "model_not_found",
    "session_not_found",
    "unauthenticated",
    "forbidden",
    "overloaded",
    "unavailable",
    "deadline_exceeded",
    "internal",
)


def members_gauge(members: Iterable[Member]) -> GaugeMetricFamily:
    counts = Counter[tuple[int, int]]((member.role, member.state) for member in members)
    family = GaugeMetricFamily("baton_members", "The members that this process sees.", labels=["role", "state"])
    for (role_name, role), (state_name, state) in product(Role.items()[1:], State.items()[1:]):
        family.add_metric([name.partition("_")[2].lower() for name in (role_name, state_name)], counts[role, state])
    return family


def cumulative(bounds: Sequence[float], counts: Iterable[float]) -> list[tuple[str, float]]:
    """A histogram's buckets, from a count for each bound and one for what is beyond them."""
    return list(zip([*(str(float(bound)) for bound in bounds), "+Inf"], accumulate(counts), strict=True))


def serve_metrics(host: str, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool] | None = None) -> int:
    """Serves `registry` from a thread until the process ends, and returns the port. `is_ready` adds the probes."""
    disable_created_metrics()  # or each series has a twin, the time of its creation
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise StartError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error
    if is_ready is not None:
        server.set_app(Probes(make_wsgi_app(registry), is_ready))
    return server.server_port
