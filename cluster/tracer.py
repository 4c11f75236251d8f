"""Spans in Baton's terms: a parent is a traceparent, and times are on the monotonic clock. Needs the tracing extra.

OpenTelemetry's own spans cost too much for a request's path. These only note what happened, for a thread to encode.
"""

import os
import random
import time
from collections.abc import Callable
from typing import Literal

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import NoOpTracer, TraceFlags

from baton.cluster.span_encoding import Attributes, SpanRecord, encode_source
from baton.cluster.traceparent import checked

# W3C's flag for a trace whose id is random.
RANDOM_ID = 2


class Tracer:
    """Each role is a service, and each member an instance of it."""

    def __init__(self, export: Callable[[SpanRecord], None], role: str, member_id: str) -> None:
        self.export = export
        self._member_id = member_id
        self._random = random.Random()
        # It reads OTEL_TRACES_SAMPLER and OTEL_SDK_DISABLED.
        provider = TracerProvider(shutdown_on_exit=False)
        self._sampler = ALWAYS_OFF if isinstance(provider.get_tracer("baton"), NoOpTracer) else provider.sampler
        self._follows_parent = isinstance(self._sampler, ParentBased)
        self.set_role(role)

    def set_role(self, role: str) -> None:
        service = f"{os.environ.get('OTEL_SERVICE_NAME') or 'baton'}-{role}"
        names = {"service.name": service, "service.instance.id": self._member_id}
        self.source = encode_source(Resource.create(names).attributes)

    def start(
        self, name: str, traceparent: str, kind: Literal["SERVER", "CLIENT"] = "SERVER", at: float | None = None
    ) -> "Span":
        """With a malformed or empty `traceparent`, this begins a trace."""
        if valid := checked(traceparent):
            _, trace_id, parent_id, given = valid.split("-")
            flags = int(given, 16) & (RANDOM_ID | TraceFlags.SAMPLED)
        else:
            trace_id, parent_id, flags = self.new_id() + self.new_id(), "", RANDOM_ID
        if not (valid and self._follows_parent):
            decision = self._sampler.should_sample(Context(), int(trace_id, 16), name).decision
            flags = flags & RANDOM_ID | decision.is_sampled()
        record = SpanRecord(self.source, trace_id, self.new_id(), parent_id, bool(valid), name, kind, 0, 0, {}, "")
        return Span(self, record, flags, time.time_ns() - time.monotonic_ns(), at)

    def new_id(self) -> str:
        return (self._random.getrandbits(64) or 1).to_bytes(8).hex()


class Span:
    """`epoch_ns` is the wall clock's time at the monotonic clock's zero. A family shares it, so its times agree."""

    __slots__ = ("_epoch_ns", "_flags", "_record", "_tracer", "is_sampled")

    def __init__(self, tracer: Tracer, record: SpanRecord, flags: int, epoch_ns: int, at: float | None) -> None:
        self.is_sampled = bool(flags & TraceFlags.SAMPLED)
        self._tracer = tracer
        self._record = record
        self._flags = flags
        self._epoch_ns = epoch_ns
        record.start_ns = self._ns(at)

    @property
    def traceparent(self) -> str:
        return f"00-{self._record.trace_id}-{self._record.span_id}-0{self._flags}"

    def call(self, name: str, at: float | None = None) -> "Span":
        """A child that another process continues."""
        return Span(self._tracer, self._child(name, "CLIENT", 0, 0), self._flags, self._epoch_ns, at)

    def stage(self, name: str, start: float, end: float) -> None:
        """A child that is over."""
        if self.is_sampled:
            self._tracer.export(self._child(name, "INTERNAL", self._ns(start), self._ns(max(start, end))))

    def end(self, attributes: Attributes, error: str = "", at: float | None = None) -> None:
        """Neither may hold a prompt's text. `attributes` is read later, so it must not change."""
        if self.is_sampled:
            record = self._record
            record.attributes, record.error, record.end_ns = attributes, error, self._ns(at)
            self._tracer.export(record)

    def _child(self, name: str, kind: str, start_ns: int, end_ns: int) -> SpanRecord:
        own, span_id = self._record, self._tracer.new_id()
        return SpanRecord(own.source, own.trace_id, span_id, own.span_id, False, name, kind, start_ns, end_ns, {}, "")

    def _ns(self, at: float | None) -> int:
        return self._epoch_ns + (time.monotonic_ns() if at is None else int(at * 1e9))
