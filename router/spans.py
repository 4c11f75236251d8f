"""A router's part of a trace: the request, its tokenising, each attempt, and the waits before them."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from baton.cluster.errors import RequestError
from baton.cluster.logs import MAX_ID_CHARS
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.choice import Choice
from baton.router.observers import Observer
from baton.router.open_request import OpenRequest

if TYPE_CHECKING:
    from baton.cluster.tracer import Span, Tracer

# Placing a request takes less, so a longer pause is a wait.
MIN_WAIT_S = 0.005
# The messages of other errors may quote the request.
OWN_WORDS = (pb.ERROR_CODE_OVERLOADED, pb.ERROR_CODE_UNAVAILABLE, pb.ERROR_CODE_DEADLINE_EXCEEDED)


@dataclass(slots=True)
class _Attempt:
    span: Span
    number: int
    began_at: float
    attributes: dict[str, Any]


@dataclass(slots=True)
class _Trace:
    span: Span
    tokenized_at: float = 0.0
    completion_tokens: int = 0
    attempts: dict[Choice, _Attempt] = field(default_factory=dict)


class RouterSpans(Observer):
    """It comes before other observers, so that they see the trace's id."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[OpenRequest, _Trace] = {}

    def on_open(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        span = self._tracer.start("request", request.traceparent, at=request.arrived)
        request.traceparent = span.traceparent
        if span.is_sampled:
            self._traces[request] = _Trace(span)

    def on_run(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if trace := self._traces.get(request):
            trace.tokenized_at = time.monotonic()

    def on_attempt(self, request: OpenRequest, choice: Choice, job: Job) -> None:
        if (trace := self._traces.get(request)) is None:
            return
        now, journal, last = time.monotonic(), choice.journal, trace.attempts.get(choice)
        self._end_turn(trace, choice, now, is_replaced=True)
        assert journal.attempt is not None
        placement, number = journal.attempt.placement, last.number + 1 if last else 1
        attributes = {
            "baton.attempt": number,
            "baton.choice": choice.index,
            "baton.cause": journal.cause,
            "baton.node": placement.runner.id,
            "baton.tokens.delivered": len(job.tokens) - job.prompt_length,
        }
        if placement.prefill:
            attributes["baton.prefill_node"] = placement.prefill.id
        if placement.holder:
            attributes["baton.holder_node"] = placement.holder.id
        attempt = trace.attempts[choice] = _Attempt(trace.span.call("attempt", now), number, now, attributes)
        job.traceparent = attempt.span.traceparent

    def on_finish(self, request: OpenRequest, choice: Choice) -> None:
        if trace := self._traces.get(request):
            trace.completion_tokens += choice.completion_tokens
            self._end_turn(trace, choice, time.monotonic())

    def on_end(self, request: OpenRequest) -> None:
        if (trace := self._traces.pop(request, None)) is None:
            return
        now, error = time.monotonic(), _describe(request.outcome, request.error)
        for choice in request.choices:
            trace.completion_tokens += len(choice.journal.job.tokens) - choice.journal.job.prompt_length
            self._end_turn(trace, choice, now, error)
        trace.span.stage("tokenize", request.arrived, trace.tokenized_at or now)
        attributes: dict[str, Any] = {
            "gen_ai.request.id": request.rid[:MAX_ID_CHARS],
            "gen_ai.request.model": request.accepted.model,
            "gen_ai.usage.input_tokens": request.accepted.prompt_tokens,
            "gen_ai.usage.output_tokens": trace.completion_tokens,
            "baton.tokens.cached": request.cached_tokens,
            "baton.outcome": request.outcome,
        }
        if request.first_token_at:
            attributes["baton.first_token_s"] = request.first_token_at - request.arrived
        trace.span.end(attributes, error, now)

    def _end_turn(self, trace: _Trace, choice: Choice, now: float, error: str = "", is_replaced: bool = False) -> None:
        """Ends the choice's attempt, if it had one, and shows how long the choice has been without."""
        journal, idle_since = choice.journal, trace.tokenized_at
        if attempt := trace.attempts.pop(choice, None):
            was_interrupted = journal.interrupted_at > 0
            idle_since = max(journal.interrupted_at, attempt.began_at) if was_interrupted else now
            journal.interrupted_at = 0.0
            if was_interrupted or is_replaced:
                attempt.attributes["baton.interrupted"] = why = f"{journal.cause}: {journal.cause_details}"
                error = why if journal.cause in ("failover", "refused") else ""
            attempt.span.end(attempt.attributes, error, idle_since)
        if now - idle_since >= MIN_WAIT_S:
            trace.span.stage("wait for a node", idle_since, now)


def _describe(outcome: str, error: RequestError | None) -> str:
    if error is None:
        return ""
    return f"{outcome}: {error.message}" if error.code in OWN_WORDS else outcome
