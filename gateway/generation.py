"""One generation over HTTP: the status waits for the router's verdict, and a disconnect cancels it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.gateway.batch import stream_events, whole_events
from baton.gateway.body import read_json
from baton.gateway.errors import code_name, error_object, error_response, in_callers_terms, json_response
from baton.gateway.metrics import Metrics
from baton.gateway.reply import FINISH_REASONS, Call, choice_ranges
from baton.proto import inference_pb2 as pb

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


def generation_route(path: str, translate: Callable[[Any], Call], client: Client, metrics: Metrics) -> Route:
    """`translate` takes the body's JSON."""

    async def endpoint(request: Request) -> Response:
        try:
            call = translate(await read_json(request))
        except RequestError as error:
            metrics.requests.labels(path, code_name(error)).inc()
            raise
        return Generation(call, client, metrics, path)

    return Route(path, endpoint, methods=["POST"])


class Generation(Response):
    def __init__(self, call: Call, client: Client, metrics: Metrics, route: str) -> None:
        self._call = call
        self._client = client
        self._metrics = metrics
        self._route = route
        self._outcome = "disconnected"
        self._started_at = time.monotonic()
        ranges = choice_ranges(call.requests)
        self._unfinished = ranges[-1].stop
        # A prompt counts once, with its first choice.
        self._prompt_tokens = {choices.start: 0 for choices in ranges}
        self._first_token_at: dict[int, float] = {}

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
        call = self._call
        try:
            if call.stream:
                return await self._stream(send)
            response = json_response(call.reply.whole(*await whole_events(self._client, call.requests, self._observe)))
        except RequestError as error:
            response = error_response(self._failed(error))
        return await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        reply = self._call.reply
        async with aclosing(stream_events(self._client, self._call.requests)) as events:
            event = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                while True:
                    body = reply.middle_frames(event) if self._observe(event) else reply.frames(event)
                    if not self._unfinished:
                        break
                    if body:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    event = await anext(events)
                body += reply.closing_frames(None)
            except RequestError as error:
                body = reply.closing_frames(error_object(self._failed(error)))
        await send({"type": "http.response.body", "body": body})

    def _failed(self, error: RequestError) -> RequestError:
        self._outcome = code_name(error)
        return in_callers_terms(error, self._call.names)

    def _observe(self, event: pb.GenerateEvent) -> bool:
        """Keeps the metrics. True for an event that is neither its choice's first nor its last."""
        is_first = event.choice not in self._first_token_at and self._observe_start(event)
        if event.HasField("finish"):
            self._observe_finish(event)
            return False
        return not is_first

    def _observe_start(self, event: pb.GenerateEvent) -> bool:
        if event.token_ids:
            now = self._first_token_at[event.choice] = time.monotonic()
            self._metrics.first_token_s.observe(now - self._started_at)
        if event.choice in self._prompt_tokens:
            self._prompt_tokens[event.choice] += event.accepted.prompt_tokens
        return event.HasField("accepted")

    def _observe_finish(self, event: pb.GenerateEvent) -> None:
        metrics, now, tokens = self._metrics, time.monotonic(), event.finish.completion_tokens
        self._unfinished -= 1
        if not self._unfinished:
            self._outcome = FINISH_REASONS[event.finish.reason]
            metrics.duration_s.observe(now - self._started_at)
        if tokens > 1 and event.choice in self._first_token_at:
            metrics.per_token_s.observe((now - self._first_token_at[event.choice]) / (tokens - 1))
        if event.choice in self._prompt_tokens:
            metrics.tokens.labels("prompt").inc(self._prompt_tokens[event.choice])
            metrics.tokens.labels("cached").inc(event.cached_tokens)
        metrics.tokens.labels("completion").inc(tokens)
