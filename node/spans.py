"""A node's part of a trace and of the log, made from the records of jobs that have ended."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from baton.cluster.logs import about
from baton.proto.node_pb2 import JobRecord

if TYPE_CHECKING:
    from baton.cluster.tracer import Tracer

log = logging.getLogger(__name__)


class JobSpans:
    def __init__(self, tracer: Tracer | None) -> None:
        self._tracer = tracer

    def set_role(self, role: str) -> None:
        if self._tracer:
            self._tracer.set_role(role)

    def report(self, records: Iterable[JobRecord]) -> None:
        for record in records:
            if log.isEnabledFor(logging.DEBUG):
                times = {f"{name}_s": round(end - start, 6) for name, start, end in stages(record)}
                log.debug("job ended", extra=about(record.rid, record.traceparent, finished=record.finished, **times))
            # With no parent, each node would begin a trace of its own.
            if self._tracer and record.traceparent:
                _trace(record, self._tracer)


def stages(record: JobRecord) -> Iterator[tuple[str, float, float]]:
    """Each one's name, start and end. The one in which a job was cut short lasts until then."""
    yield "reservation" if record.remote else "queue", record.arrived, record.admitted or record.ended
    if not record.admitted:
        return
    if record.started != record.admitted:
        yield "fetch", record.admitted, record.started or record.ended
    if not record.started:
        return
    if not record.remote:
        yield "prefill", record.started, record.first_token or record.ended
    elif record.first_token:
        yield "transfer", record.first_token - record.transfer_s, record.first_token
    if record.first_token and not record.for_peer and record.ended > record.first_token:
        yield "decode", record.first_token, record.ended


def _trace(record: JobRecord, tracer: Tracer) -> None:
    span = tracer.start("job", record.traceparent, at=record.arrived)
    if not span.is_sampled:
        return
    for stage in stages(record):
        span.stage(*stage)
    attributes: dict[str, str | int] = {
        "gen_ai.request.id": record.rid,
        "baton.finished": record.finished,
        "baton.tokens.given": record.given_tokens,
        "baton.tokens.cached": record.cached_tokens,
        "baton.tokens.new": record.new_tokens,
        "baton.retractions": record.retractions,
    }
    span.end(attributes, at=record.ended)
