"""How metrics, traces, logs and dumps follow a router's requests. Nothing here runs for each token."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from baton.cluster.logs import about
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.choice import Choice

if TYPE_CHECKING:
    from baton.router.open_request import OpenRequest

log = logging.getLogger(__name__)


class Observer:
    """Called on the event loop. Every request opens once and ends once, even one that is refused."""

    def on_open(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        """`message` has its id, and is not yet checked."""

    def on_run(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        """It is tokenised: `request.accepted` has its seed, and `request.choices` their journals."""

    def on_attempt(self, request: OpenRequest, choice: Choice, job: Job) -> None:
        """`job` is about to go to `choice.journal.attempt.placement`. `choice.journal.cause` says why."""

    def on_finish(self, request: OpenRequest, choice: Choice) -> None:
        """`choice.finish` is set, and `choice.journal.job.tokens` holds the prompt and the reply."""

    def on_end(self, request: OpenRequest) -> None:
        """`request.outcome` is set, and `request.choices` holds those that did not finish."""


class Observers(list[Observer]):
    def tell(self, event: str, request: OpenRequest, *arguments: Any) -> None:
        for observer in self:
            try:
                getattr(observer, event)(request, *arguments)
            except Exception:  # it must not break a node's stream, which other requests share
                ids = about(request.rid, request.traceparent)
                log.exception("%s.%s failed", type(observer).__name__, event, extra=ids)
