"""One generation over HTTP: the status waits for the router's verdict, and a disconnect cancels it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.client.client import Client
from baton.client.inbox import Inbox
from baton.cluster.errors import RequestError
from baton.gateway.errors import code_name, error_object, error_response, in_callers_terms, json_response
from baton.gateway.metrics import Metrics
from baton.gateway.reply import FINISH_REASONS, Call, frames
from baton.proto import inference_pb2 as pb

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)
DONE = b"data: [DONE]\n\n"


class Generation(Response):
    def __init__(self, call: Call, client: Client, metrics: Metrics, route: str) -> None:
        self._call = call
        self._client = client
        self._metrics = metrics
        self._route = route
        self._outcome = "disconnected"
        self._started_at = time.monotonic()
        self._first_token_at = 0.0
        self._prompt_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the next message is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        self._metrics.open_requests.inc()
        try:
            await asyncio.wait((answer, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()
            self._metrics.open_requests.dec()
            self._metrics.requests.labels(self._route, self._outcome).inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._client.generate(self._call.request)) as events:
            try:
                if self._call.stream:
                    return await self._stream(events, send)
                response = json_response(self._call.reply.whole(await self._merge(events)))
            except RequestError as error:
                response = error_response(self._failed(error))
        return await response(scope, receive, send)

    async def _merge(self, events: AsyncIterator[pb.GenerateEvent]) -> pb.GenerateEvent:
        merged = Inbox()
        async for event in events:
            self._observe(event)
            merged.put(event)
        return await merged.get()

    async def _stream(self, events: AsyncIterator[pb.GenerateEvent], send: Send) -> None:
        event = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        reply = self._call.reply
        try:
            while not self._observe(event):
                body = frames(reply.chunks(event)) if event.HasField("accepted") else reply.middle_frames(event)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                event = await anext(events)
            chunks = reply.chunks(event)
        except RequestError as error:
            chunks = [error_object(self._failed(error))]
        await send({"type": "http.response.body", "body": frames(chunks) + DONE})

    def _failed(self, error: RequestError) -> RequestError:
        self._outcome = code_name(error)
        return in_callers_terms(error, self._call.names)

    def _observe(self, event: pb.GenerateEvent) -> bool:
        """Keeps the metrics. True for the last event."""
        metrics = self._metrics
        if not self._first_token_at:
            self._prompt_tokens += event.accepted.prompt_tokens
            if event.token_ids:
                self._first_token_at = time.monotonic()
                metrics.first_token_s.observe(self._first_token_at - self._started_at)
        if not event.HasField("finish"):
            return False
        now, tokens = time.monotonic(), event.finish.completion_tokens
        self._outcome = FINISH_REASONS[event.finish.reason]
        metrics.duration_s.observe(now - self._started_at)
        if tokens > 1:
            metrics.per_token_s.observe((now - self._first_token_at) / (tokens - 1))
        metrics.tokens.labels("prompt").inc(self._prompt_tokens)
        metrics.tokens.labels("cached").inc(event.cached_tokens)
        metrics.tokens.labels("completion").inc(tokens)
        return True
