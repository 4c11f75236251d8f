"""Gives an HTTP request that generates its id and its span, which the routers and the logs then use."""

from __future__ import annotations

import logging
import secrets
import string
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.cluster.logs import MAX_ID_CHARS, about
from baton.cluster.traceparent import HEADER, checked
from baton.gateway.errors import handle_exception
from baton.gateway.reply import Call

if TYPE_CHECKING:
    from baton.cluster.tracer import Tracer

FOLLOWED = "baton.followed"
ID_HEADER = b"x-request-id"
SAFE_IN_HEADER = string.punctuation.replace("%", "")
# Outcomes that are our failure, also after a stream has begun with status 200.
FAULTS = ("internal", "unavailable", "deadline_exceeded")

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Followed:
    """In the scope, under `FOLLOWED`."""

    traceparent: str
    # Ours, until the body gives one.
    rid: str
    status: int = 0
    outcome: str = "invalid_request"

    def adopt(self, call: Call) -> None:
        requests = call.requests
        for index, request in enumerate(requests):
            request.rid = request.rid or (f"{self.rid}-{index}" if len(requests) > 1 else self.rid)
            request.traceparent = self.traceparent
        stem = call.request.rid.removesuffix("-0")
        is_numbered = len(requests) > 1 and requests[1].rid == f"{stem}-1"
        self.rid = call.batch_rid or (stem if is_numbered else call.request.rid)


class Follow:
    """A route's middleware."""

    def __init__(self, app: ASGIApp, path: str, tracer: Tracer | None) -> None:
        self._app = app
        self._path = path
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Two such headers are a malformed one.
        given = b",".join([value for name, value in scope["headers"] if name == HEADER.encode()]).decode("latin-1")
        span = self._tracer.start(f"POST {self._path}", given) if self._tracer else None
        followed = scope[FOLLOWED] = Followed(span.traceparent if span else checked(given), secrets.token_hex(16))

        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                followed.status = message["status"]
                rid = quote(followed.rid[:MAX_ID_CHARS], SAFE_IN_HEADER).encode()
                message["headers"] = [*message["headers"], (ID_HEADER, rid)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log.exception("a request failed in the gateway", extra=about(followed.rid, followed.traceparent))
            followed.outcome = "internal"
            if followed.status:  # only the server can break off a reply that has begun
                raise
            await (await handle_exception(Request(scope), error))(scope, receive, send_with_id)
        finally:
            status, outcome = followed.status, followed.outcome
            if log.isEnabledFor(logging.DEBUG):
                ids = about(followed.rid, followed.traceparent, status=status, outcome=outcome)
                log.debug("POST %s", self._path, extra=ids)
            if span:
                attributes: dict[str, str | int] = {
                    "http.request.method": "POST",
                    "http.route": self._path,
                    "gen_ai.request.id": followed.rid[:MAX_ID_CHARS],
                    "baton.outcome": outcome,
                    **({"http.response.status_code": status} if status else {}),
                }
                span.end(attributes, outcome if status >= 500 or outcome in FAULTS else "")
