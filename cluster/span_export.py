"""Sends spans to the collector: in batches, from a thread, out of a bounded queue. Needs the tracing extra."""

import importlib.util
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import cast

from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from baton.cluster.span_encoding import SpanRecord, encode_spans

# What OTEL_BSP_* leave unset. A killed process loses what is queued, so batches are more frequent than by default.
BATCHING = {"schedule_delay": 1000, "max_queue_size": 8192, "max_export_batch_size": 512}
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
        self._processor = BatchSpanProcessor(_exporter(url, over_grpc), queued, delay_ms, min(batch, queued))
        self.add = cast(Callable[[SpanRecord], None], self._processor.on_end)

    def close(self) -> None:
        flush = threading.Thread(target=self._processor.shutdown, name="span-flush", daemon=True)
        flush.start()
        if time.monotonic() - self._complaints.last_at > FAILING_FOR_S:
            flush.join(FLUSH_TIMEOUT_S)


def _exporter(url: str, over_grpc: bool) -> SpanExporter:
    """OpenTelemetry's, which retries, and reads headers, certificates, compression and timeout from the environment.

    It takes no encoder as an argument, so ours goes into a private copy of its module.
    """
    name = f"opentelemetry.exporter.otlp.proto.{'grpc' if over_grpc else 'http'}.trace_exporter"
    spec = importlib.import_module(name).__spec__
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if "encode_spans" not in vars(module):
        raise ImportError(f"this version of {name} has no encode_spans")
    vars(module)["encode_spans"] = encode_spans
    options = {"insecure": url.startswith("http:")} if over_grpc else {}
    return cast(SpanExporter, module.OTLPSpanExporter(url, **options))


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
