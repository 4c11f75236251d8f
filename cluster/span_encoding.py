"""What is noted of a span, and its form in OTLP. Needs the tracing extra."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, starmap
from operator import attrgetter
from types import SimpleNamespace
from typing import ClassVar

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

Value = str | bool | int | float
Attributes = Mapping[str, Value]

LOCAL_PARENT = otlp.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
REMOTE_PARENT = LOCAL_PARENT | otlp.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
# Encoding holds the interpreter's lock. After this many spans, a fraction of a millisecond, the event loop has a turn.
SLICE_SPANS = 64
PAUSE_S = 0.001


@dataclass(slots=True)
class SpanRecord:
    """Ids are in hex. The first span of a trace has an empty `parent_id`."""

    # All that OpenTelemetry's queue asks of a span is whether it is sampled.
    context: ClassVar = SimpleNamespace(trace_flags=SimpleNamespace(sampled=True))

    source: otlp.ResourceSpans
    trace_id: str
    span_id: str
    parent_id: str
    has_remote_parent: bool
    name: str
    kind: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    error: str


def encode_source(resource: Mapping[str, object]) -> otlp.ResourceSpans:
    """What the spans of one service's instance have in common."""
    source = otlp.ResourceSpans(scope_spans=[otlp.ScopeSpans(scope=InstrumentationScope(name="baton"))])
    for key, value in resource.items():
        _set(source.resource.attributes.add(key=key).value, value)
    return source


def encode_spans(spans: Sequence[SpanRecord]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    for source, own in groupby(spans, attrgetter("source")):
        request.resource_spans.append(source)
        add = request.resource_spans[-1].scope_spans[0].spans.add
        for count, span in enumerate(own, 1):
            _fill(add(), span)
            if count % SLICE_SPANS == 0:
                time.sleep(PAUSE_S)
    return request


def _fill(message: otlp.Span, span: SpanRecord) -> None:
    shared = _encode_shared(span.name, span.kind, span.has_remote_parent, span.error)
    # Messages that are joined as bytes merge.
    message.MergeFromString(b"".join([shared, *starmap(_encode_attribute, span.attributes.items())]))
    message.trace_id = bytes.fromhex(span.trace_id)
    message.span_id = bytes.fromhex(span.span_id)
    message.parent_span_id = bytes.fromhex(span.parent_id)
    message.start_time_unix_nano = span.start_ns
    message.end_time_unix_nano = span.end_ns


@lru_cache(256)
def _encode_shared(name: str, kind: str, has_remote_parent: bool, error: str) -> bytes:
    status = otlp.Status(code=otlp.Status.STATUS_CODE_ERROR, message=error) if error else None
    flags = REMOTE_PARENT if has_remote_parent else LOCAL_PARENT
    number = otlp.Span.SpanKind.Value(f"SPAN_KIND_{kind}")
    return otlp.Span(name=name, kind=number, flags=flags, status=status).SerializeToString()


@lru_cache(1024, typed=True)
def _encode_attribute(key: str, value: Value) -> bytes:
    span = otlp.Span()
    _set(span.attributes.add(key=key).value, value)
    return span.SerializeToString()


def _set(message: AnyValue, value: object) -> None:
    if isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int):
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    else:
        message.string_value = str(value)
