"""Sends spans to the collector: in batches, from a thread, out of a bounded queue. Needs the tracing extra."""

import logging
import math
import os
import threading
import time

from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

# What OTEL_BSP_* leave unset. A killed process loses what is queued, and a batch is encoded under the interpreter's
# lock, so batches are more frequent and smaller than OpenTelemetry's own.
BATCHING = {"schedule_delay": 1000, "max_queue_size": 8192, "max_export_batch_size": 128}
FLUSH_TIMEOUT_S = 1.0
COMPLAINT_INTERVAL_S = 60.0
# A collector that failed this recently gets no time at a shutdown.
FAILING_FOR_S = 15.0

log = logging.getLogger(__name__)


class SpanExport:
    def __init__(self, url: str, over_grpc: bool) -> None:
        self._complaints = _Complaints()
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [self._complaints], False
        delay_ms, queued, batch = (int(os.environ.get(f"OTEL_BSP_{name.upper()}") or n) for name, n in BATCHING.items())
        self.processor = BatchSpanProcessor(_exporter(url, over_grpc), queued, delay_ms, min(batch, queued))

    def close(self) -> None:
        flush = threading.Thread(target=self.processor.shutdown, name="span-flush", daemon=True)
        flush.start()
        if time.monotonic() - self._complaints.last_at > FAILING_FOR_S:
            flush.join(FLUSH_TIMEOUT_S)


def _exporter(url: str, over_grpc: bool) -> SpanExporter:
    """Each reads its headers, certificates, compression and timeout from the environment."""
    if over_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter

        return grpc_exporter.OTLPSpanExporter(url, insecure=url.startswith("http:"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

    return http_exporter.OTLPSpanExporter(url)


class _Complaints(logging.Handler):
    """OpenTelemetry logs every retry and every span that it drops. This passes on one record a minute."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.last_at = self._logged_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        self.last_at = time.monotonic()
        if self.last_at - self._logged_at >= COMPLAINT_INTERVAL_S:
            self._logged_at = self.last_at
            log.warning("tracing: %s", record.getMessage())
