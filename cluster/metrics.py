"""`/metrics` for processes that have no HTTP server of their own."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

from baton.cluster.addresses import join_address
from baton.cluster.errors import StartError
from baton.cluster.probes import Probes


def serve_metrics(host: str, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool] | None = None) -> int:
    """Serves `registry` from a thread until the process ends, and returns the port. `is_ready` adds the probes."""
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise StartError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error
    if is_ready is not None:
        server.set_app(Probes(make_wsgi_app(registry), is_ready))
    return server.server_port
