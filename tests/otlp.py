"""An OTLP receiver, over gRPC and HTTP, on OpenTelemetry's own service stubs and messages."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.headers = {}
        self.raw = b""
        self.grpc_address = self.http_address = None

    def Export(self, request, context):
        self.take(request, dict(context.invocation_metadata()))
        return otlp.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.headers = headers
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            resource = _values(group.resource.attributes)
            self.spans += [_span(span, resource) for scope in group.scope_spans for span in scope.spans]

    def trace(self, trace_id):
        return sorted((span for span in self.spans if span.trace_id == trace_id), key=lambda span: span.start)


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _span(span, resource):
    return SimpleNamespace(
        name=span.name,
        service=resource["service.name"],
        member=resource["service.instance.id"],
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
        attributes=_values(span.attributes),
    )


@contextlib.contextmanager
def receiving():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.take(otlp.ExportTraceServiceRequest.FromString(body), dict(self.headers) | {":path": self.path})
            self.send_response(200)
            self.end_headers()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.grpc_address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        receiver.http_address = f"127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            http.shutdown()
            server.stop(0)
