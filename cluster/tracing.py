"""From --otlp-traces-endpoint to a tracer. Without the flag, nothing of OpenTelemetry is imported."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from baton.cluster.errors import StartError

if TYPE_CHECKING:
    from baton.cluster.span_export import SpanExport
    from baton.cluster.tracer import Tracer

FLAG = "--otlp-traces-endpoint"
GRPC, HTTP = "grpc", "http/protobuf"
HTTP_PORT = 4318


class Collector(NamedTuple):
    protocol: str
    url: str


def find_collector(endpoint: str) -> Collector:
    """Takes HOST:PORT, alone or after grpc://, http:// or https://."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_whole = url.hostname and (url.port or url.scheme in ("http", "https")) and " " not in endpoint
    except ValueError:
        is_whole = False
    if "@" in endpoint:
        raise StartError(f"{FLAG} takes no password; put it in OTEL_EXPORTER_OTLP_TRACES_HEADERS")
    if not is_whole or url.scheme not in ("", "grpc", "http", "https"):
        raise StartError(f"{FLAG} must be HOST:PORT or an http://, https:// or grpc:// URL, not {endpoint!r}")
    path = url.path.rstrip("/")
    protocol = _variable("PROTOCOL") or (HTTP if url.scheme != "grpc" and (path or url.port == HTTP_PORT) else GRPC)
    if protocol not in (GRPC, HTTP):
        raise StartError(f"OTEL_EXPORTER_OTLP_[TRACES_]PROTOCOL must be {GRPC} or {HTTP}, not {protocol!r}")
    if protocol == GRPC and path:
        raise StartError(f"{FLAG} has the path {path!r}, but the protocol is gRPC, which takes none")
    is_secure = url.scheme == "https" or (url.scheme != "http" and _variable("INSECURE").lower() == "false")
    if protocol == HTTP:
        path = path or "/v1/traces"
    return Collector(protocol, url._replace(scheme="https" if is_secure else "http", path=path).geturl())


def check_tracing(endpoint: str | None) -> None:
    if endpoint is not None:
        _start(endpoint, "", "")[1].close()


@asynccontextmanager
async def open_tracer(endpoint: str | None, role: str, member_id: str) -> AsyncIterator[Tracer | None]:
    if endpoint is None:
        yield None
        return
    tracer, export = _start(endpoint, role, member_id)
    with closing(export):
        yield tracer


def _start(endpoint: str, role: str, member_id: str) -> tuple[Tracer, SpanExport]:
    collector = find_collector(endpoint)
    try:
        from baton.cluster.span_export import SpanExport
        from baton.cluster.tracer import Tracer

        export = SpanExport(collector.url, over_grpc=collector.protocol == GRPC)
        return Tracer(export.add, role, member_id), export
    except ImportError as error:
        raise StartError(f"{FLAG} needs the tracing extra: pip install 'baton-serve[tracing]' ({error})") from None
    except (OSError, ValueError) as error:
        raise StartError(f"{FLAG} cannot be used with these OTEL_* variables: {error}") from None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
