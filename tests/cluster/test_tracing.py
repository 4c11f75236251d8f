import json
import logging
import random
import socket
import subprocess
import sys

import pytest
from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.cluster.errors import StartError
from baton.cluster.logs import JsonFormatter, TextFormatter, about
from baton.cluster.span_encoding import encode_spans
from baton.cluster.traceparent import trace_id
from baton.cluster.tracer import Tracer
from baton.cluster.tracing import check_tracing, find_collector, open_tracer
from tests.otlp import receiving
from tests.running import BATON, wait_until

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"


def test_a_traceparent_is_read_as_opentelemetry_reads_it():
    rng, reference = random.Random(0), TraceContextTextMapPropagator()
    texts = [PARENT, "ff" + PARENT[2:], PARENT + "-x", f"01{PARENT[2:]}-x", PARENT.replace(TRACE_ID, "0" * 32), ""]
    for _ in range(2000):
        at = rng.randrange(len(PARENT) + 1)
        texts.append(PARENT[:at] + rng.choice(["", *"0f-Ag\u0661"]) + PARENT[at + rng.randint(0, 1) :])
    for text in texts:
        wanted = get_current_span(reference.extract({"traceparent": text})).get_span_context()
        assert trace_id(text) == (f"{wanted.trace_id:032x}" if wanted.is_valid else ""), text


@pytest.mark.parametrize(
    ("endpoint", "protocol", "wanted"),
    [
        ("host:4317", "", ("grpc", "http://host:4317")),
        ("grpc://[::1]:4317", "", ("grpc", "http://[::1]:4317")),
        ("https://host/", "", ("grpc", "https://host")),
        ("host:4318", "", ("http/protobuf", "http://host:4318/v1/traces")),
        ("https://host/otlp/v1/traces", "", ("http/protobuf", "https://host/otlp/v1/traces")),
        ("http://host:80", "http/protobuf", ("http/protobuf", "http://host:80/v1/traces")),
        ("http://host:4318", "grpc", ("grpc", "http://host:4318")),
        *((bad, "", None) for bad in ("", "host", "host:port", "ftp://host:1", "http://user:key@host", "http://[")),
        ("host:4318", "http/json", None),
        ("http://host/v1/traces", "grpc", None),
    ],
)
def test_endpoints_are_read_as_users_write_them(monkeypatch, endpoint, protocol, wanted):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    if wanted:
        assert find_collector(endpoint) == wanted
    else:
        with pytest.raises(StartError):
            find_collector(endpoint)


@pytest.mark.parametrize("over_http", [False, True])
async def test_the_standard_variables_hold_and_a_shutdown_sends_what_is_queued(monkeypatch, over_http):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=llm")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setattr("baton.cluster.span_export.FLUSH_TIMEOUT_S", 60)
    with receiving() as receiver:
        endpoint = f"http://{receiver.http_address}/v1/traces" if over_http else receiver.grpc_address
        async with open_tracer(endpoint, "decode", "decode-1") as tracer:
            tracer.start("not sampled", "").end({})
            tracer.start("before", PARENT).end({})
            tracer.set_role("prefill")
            tracer.start("after", PARENT).end({})
    assert [(span.name, span.service) for span in receiver.spans] == [
        ("before", "chat-decode"),
        ("after", "chat-prefill"),
    ]
    assert receiver.headers["x-team"] == "llm"


def test_spans_are_encoded_as_opentelemetry_encodes_them():
    rng, records = random.Random(0), []
    tracer = Tracer(records.append, "router", "router-1")
    values = ["", "é日\0", "1", True, False, 0, 1, -1, 1 << 62, 0.0, 1.0, 0.25]
    for _ in range(100):
        span = tracer.start("request", rng.choice([PARENT, ""]), rng.choice(["SERVER", "CLIENT"]))
        span.stage("tokenize", 1.0, 2.0)
        for each in (span.call("attempt"), span):
            each.end({key: rng.choice(values) for key in rng.sample("abcd", rng.randrange(5))}, rng.choice(["", "é"]))
    resource = Resource.create({"service.name": "baton-router", "service.instance.id": "router-1"})

    def reference(record):
        trace = int(record.trace_id, 16)
        is_remote = record.parent_id in PARENT
        return ReadableSpan(
            record.name,
            SpanContext(trace, int(record.span_id, 16), False),
            SpanContext(trace, int(record.parent_id, 16), is_remote) if record.parent_id else None,
            resource,
            record.attributes,
            kind=SpanKind[record.kind],
            status=Status(StatusCode.ERROR, record.error) if record.error else None,
            start_time=record.start_ns,
            end_time=record.end_ns,
            instrumentation_scope=InstrumentationScope("baton"),
        )

    assert len({record.span_id for record in records}) == 300
    assert encode_spans(records) == trace_encoder.encode_spans([reference(record) for record in records])


@pytest.mark.parametrize(
    ("sampler", "parent", "shares"),
    [
        ("parentbased_traceidratio", "", (0.1, 0.4)),
        ("parentbased_traceidratio", PARENT, (1, 1)),
        ("parentbased_traceidratio", PARENT[:-1] + "0", (0, 0)),
        ("always_on", PARENT[:-1] + "0", (1, 1)),
        ("always_off", PARENT, (0, 0)),
    ],
)
def test_the_sampler_decides_and_the_next_process_is_told(monkeypatch, sampler, parent, shares):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    records, reference, told = [], TraceContextTextMapPropagator(), 0
    tracer = Tracer(records.append, "router", "")
    for _ in range(1000):
        span = tracer.start("request", parent).call("attempt")
        span.stage("queue", 1.0, 2.0)
        span.end({})
        context = get_current_span(reference.extract({"traceparent": span.traceparent})).get_span_context()
        assert context.is_valid
        told += context.trace_flags.sampled
    assert len(records) == 2 * told
    assert shares[0] <= told / 1000 <= shares[1]


async def test_a_collector_that_never_answers_costs_one_warning_and_no_wait(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "16")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # so that any wait for it would hang the test
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with open_tracer(f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces", "router", "") as tracer:
            for _ in range(500):
                tracer.start("request", "").end({})
            wait_until(lambda: caplog.records)
        assert [record.name for record in caplog.records] == ["baton.cluster.span_export"]


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "baton.cluster.span_export", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace.export", None)
    with pytest.raises(StartError, match=r"--otlp-traces-endpoint needs the tracing extra"):
        check_tracing("127.0.0.1:1")


def test_no_server_imports_opentelemetry_by_itself():
    code = "import sys, baton.cli.up, baton.gateway.server, baton.router.server, baton.node.server; print(*sys.modules)"
    assert "opentelemetry" not in subprocess.check_output([sys.executable, "-P", "-c", code], text=True)


def test_a_request_log_level_alone_is_refused_also_in_json():
    ran = subprocess.run([*BATON, "router", "x", "--log-requests-level=0", "--log-format=json"], capture_output=True)
    assert ran.returncode == 1
    assert "without --log-requests" in json.loads(ran.stderr)["message"]


def test_no_text_starts_a_line_or_moves_the_terminal():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('\n\r\x1b\x7f\x85\x9b\u2028\u202e\ud800"\\%s é日', k=12))
        record = logging.LogRecord("test", logging.ERROR, "", 0, "%s", (text,), (ValueError, ValueError(text), None))
        record.__dict__.update(about(text, PARENT))
        first, *traceback = TextFormatter("router").format(record).split("\n")
        assert first.endswith(f'trace_id="{TRACE_ID}"')
        assert all(line.startswith("  | ") for line in traceback)
        assert "".join([first, *traceback, line := JsonFormatter("router").format(record)]).isprintable()
        assert json.loads(line)["request_id"] == json.loads(line)["message"] == text
