"""One generation over HTTP: the status waits for the router's verdict, and a disconnect cancels it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.gateway.batch import Batch
from baton.gateway.body import INLINE_BYTES, decode_json, read_body
from baton.gateway.disconnects import until_disconnect
from baton.gateway.errors import code_name, error_object, error_response, in_callers_terms, json_response
from baton.gateway.followed import FOLLOWED, Follow
from baton.gateway.meter import Meter
from baton.gateway.metrics import Metrics
from baton.gateway.reply import Call
from baton.proto import inference_pb2 as pb

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
SERVER_SEND = "baton.server_send"


class StreamingApp(Starlette):
    """Each layer wraps `send` to see a reply's start. A stream's events go past them, and any other middleware."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVER_SEND] = send
        await super().__call__(scope, receive, send)


class Generations:
    """Makes the routes that generate, and knows their open batches."""

    def __init__(self, client: Client, metrics: Metrics) -> None:
        # With several workers, this asks them all.
        self.abort_batches_everywhere: Callable[[str], Awaitable[int]] = self.abort_batches
        self._client = client
        self._metrics = metrics
        self._batches: set[Batch] = set()

    def route(self, path: str, translate: Callable[[Any], Call]) -> Route:
        """`translate` takes the body's JSON."""
        number = self._metrics.add_route(path)

        def read(body: bytes) -> Call:
            return translate(decode_json(body))

        async def endpoint(request: Request) -> Response:
            meter = self._metrics.meter(number, request)
            try:
                body = await read_body(request)
                call = read(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(read, body)
            except Exception as error:
                request.scope[FOLLOWED].outcome = outcome = _outcome_of(error)
                meter.end(outcome)
                raise
            request.scope[FOLLOWED].adopt(call)
            return Generation(call, self._client, meter, self._batches)

        return Route(path, endpoint, methods=["POST"], middleware=[Middleware(Follow, path, self._client.tracer)])

    async def abort(self, rid: str) -> int:
        """Ends the batch or the request with this id. Returns how many requests that was."""
        return await self.abort_batches_everywhere(rid) or await self._client.abort(rid)

    async def abort_all(self, admin_key: str) -> int:
        return await self._client.abort_all(admin_key)

    async def abort_batches(self, rid: str) -> int:
        """What only this process knows of: a batch by its id."""
        return sum(batch.abort() for batch in self._batches if batch.rid == rid)


class Generation(Response):
    def __init__(self, call: Call, client: Client, meter: Meter, open_batches: set[Batch]) -> None:
        self._call = call
        self._batch = Batch(client, call.requests, call.batch_rid)
        self._open_batches = open_batches
        self._meter = meter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._meter.open(self._batch.ranges)
        if self._call.batch_rid:
            self._open_batches.add(self._batch)
        try:
            await until_disconnect(self._answer(scope, receive, send), receive)
        except Exception as error:
            self._meter.outcome = _outcome_of(error)
            raise
        finally:
            self._open_batches.discard(self._batch)
            self._meter.close()
            scope[FOLLOWED].outcome = self._meter.outcome

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._call.stream:
                return await self._stream(send, scope[SERVER_SEND])
            events = await self._batch.whole(self._observe)
            response = await asyncio.to_thread(self._whole, events) if _are_large(events) else self._whole(events)
        except RequestError as error:
            response = error_response(self._failed(error))
        return await response(scope, receive, send)

    def _observe(self, event: pb.GenerateEvent) -> None:
        self._meter.observe(event)
        self._call.reply.before_merge(event)

    def _whole(self, events: list[pb.GenerateEvent]) -> Response:
        return json_response(self._call.reply.whole(*events))

    async def _stream(self, send: Send, send_body: Send) -> None:
        reply, meter = self._call.reply, self._meter
        async with aclosing(self._batch.stream()) as events:
            event = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                while True:
                    if meter.observe(event):
                        body = reply.middle_frames(event)
                    else:
                        is_large = event.HasField("prompt") and _are_large([event])
                        body = await asyncio.to_thread(reply.frames, event) if is_large else reply.frames(event)
                        if not meter.unfinished:
                            break
                    if body:
                        await send_body({"type": "http.response.body", "body": body, "more_body": True})
                    event = await anext(events)
                body += reply.closing_frames(None)
            except RequestError as error:
                body = reply.closing_frames(error_object(self._failed(error)))
        await send({"type": "http.response.body", "body": body})

    def _failed(self, error: RequestError) -> RequestError:
        self._meter.outcome = code_name(error)
        return in_callers_terms(error, self._call.names)


def _outcome_of(error: Exception) -> str:
    if isinstance(error, RequestError):
        return code_name(error)
    if isinstance(error, HTTPException):
        return "invalid_request"
    return "disconnected" if isinstance(error, ClientDisconnect) else "internal"


def _are_large(events: list[pb.GenerateEvent]) -> bool:
    return any(size > INLINE_BYTES for size in accumulate(event.ByteSize() for event in events))
