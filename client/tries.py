"""Shows in a request's trace and in the log which routers it was sent to, and why it left one."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from baton.client.inbox import RouterLost
from baton.cluster.errors import RequestError
from baton.cluster.logs import about
from baton.proto import inference_pb2 as pb

if TYPE_CHECKING:
    from baton.cluster.tracer import Tracer

log = logging.getLogger(__name__)


@contextmanager
def one_try(tracer: Tracer | None, traceparent: str, attempt: pb.GenerateRequest, address: str) -> Iterator[None]:
    """`traceparent` is the caller's. With a tracer, `attempt` gets this try's."""
    span, error = None, ""
    if tracer:
        span = tracer.start("router attempt", traceparent, "CLIENT")
        attempt.traceparent = span.traceparent
    try:
        yield
    except RouterLost as loss:
        error = f"failover: {loss}"
        log.info("%s", error, extra=about(attempt.rid, attempt.traceparent))
        raise
    except RequestError as refusal:
        error = pb.ErrorCode.Name(refusal.code).removeprefix("ERROR_CODE_").lower()
        raise
    finally:
        if span:
            span.end({"baton.router": address, "baton.resumed": attempt.HasField("resume")}, error)
