"""`/metrics` for processes that have no HTTP server of their own."""

from prometheus_client import CollectorRegistry, start_http_server

from baton.cluster.addresses import join_address
from baton.cluster.errors import StartError


def serve_metrics(host: str, port: int, registry: CollectorRegistry) -> int:
    """Serves `registry` from a thread until the process ends, and returns the port."""
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise StartError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error
    return server.server_port
