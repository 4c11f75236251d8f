"""Spans in Baton's terms: a parent is a traceparent, and times are on the monotonic clock. Needs the tracing extra."""

import os
import time
from collections.abc import Mapping
from typing import Literal

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from baton.cluster.traceparent import checked

Attributes = Mapping[str, str | bool | int | float]


class Tracer:
    """Each role is a service, and each member an instance of it."""

    def __init__(self, processor: SpanProcessor, role: str, member_id: str) -> None:
        self._processor = processor
        self._member_id = member_id
        self.set_role(role)

    def set_role(self, role: str) -> None:
        service = f"{os.environ.get('OTEL_SERVICE_NAME') or 'baton'}-{role}"
        names = {"service.name": service, "service.instance.id": self._member_id}
        provider = TracerProvider(resource=Resource.create(names), shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        self._tracer = provider.get_tracer("baton")

    def start(
        self, name: str, traceparent: str, kind: Literal["SERVER", "CLIENT"] = "SERVER", at: float | None = None
    ) -> "Span":
        """With a malformed or empty `traceparent`, this begins a trace."""
        parent = Context()
        if valid := checked(traceparent):
            trace_id, span_id, flags = (int(part, 16) for part in valid.split("-")[1:])
            remote = trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(flags))
            parent = trace.set_span_in_context(trace.NonRecordingSpan(remote), parent)
        return Span(self._tracer, name, parent, trace.SpanKind[kind], time.time_ns() - time.monotonic_ns(), at)


class Span:
    """`epoch_ns` is the wall clock's time at the monotonic clock's zero. A family shares it, so its times agree."""

    def __init__(
        self, tracer: trace.Tracer, name: str, parent: Context, kind: trace.SpanKind, epoch_ns: int, at: float | None
    ) -> None:
        self._tracer = tracer
        self._epoch_ns = epoch_ns
        self._span = tracer.start_span(name, parent, kind, start_time=self._ns(at))
        self._context = trace.set_span_in_context(self._span, parent)
        self.is_sampled = self._span.is_recording()

    @property
    def traceparent(self) -> str:
        ids = self._span.get_span_context()
        return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" if ids.is_valid else ""

    def call(self, name: str, at: float | None = None) -> "Span":
        """A child that another process continues."""
        return Span(self._tracer, name, self._context, trace.SpanKind.CLIENT, self._epoch_ns, at)

    def stage(self, name: str, start: float, end: float) -> None:
        """A child that is over."""
        self._tracer.start_span(name, self._context, start_time=self._ns(start)).end(self._ns(max(start, end)))

    def end(self, attributes: Attributes, error: str = "", at: float | None = None) -> None:
        """Neither may hold a prompt's text."""
        self._span.set_attributes(attributes)
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end(self._ns(at))

    def _ns(self, at: float | None) -> int:
        return self._epoch_ns + (time.monotonic_ns() if at is None else int(at * 1e9))
