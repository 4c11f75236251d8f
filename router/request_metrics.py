"""A router's count of its requests, over gRPC or from a gateway. A request counts where it ends, so only once."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from baton.cluster.metrics import ERRORS, FINISHES, LATENCY_BUCKETS_S, TOKEN_BUCKETS_S
from baton.proto import inference_pb2 as pb
from baton.router.choice import Choice
from baton.router.observers import Observer
from baton.router.open_request import OpenRequest


class RequestMetrics(Observer):
    def __init__(self, registry: CollectorRegistry) -> None:
        def counters(name: str, description: str, label: str, *values: str) -> dict[str, Counter]:
            family = Counter(f"baton_router_{name}", description, [label], registry=registry)
            return {value: family.labels(value) for value in values}

        def seconds(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"baton_router_{name}_seconds", description, buckets=buckets, registry=registry)

        self._requests = counters("requests", "Requests that ended here.", "outcome", *FINISHES, "cancelled", *ERRORS)
        self._refusals = counters("refusals", "Requests that no node was given.", "cause", *ERRORS, "draining")
        self._aborts = counters("aborts", "Requests that were ended early.", "cause", "requested", "cancelled", "lost")
        self._tokens = counters(
            "tokens",
            "Prompt, cached and completion tokens of ended requests.",
            "kind",
            "prompt",
            "cached",
            "completion",
        )
        self._resumes = Counter("baton_router_resumes", "Requests that came from a lost router.", registry=registry)
        self._first_token_s = seconds("time_to_first_token", "From a request to its first token.", LATENCY_BUCKETS_S)
        self._per_token_s = seconds("time_per_output_token", "A reply's mean, after its first token.", TOKEN_BUCKETS_S)
        self._duration_s = seconds("request_duration", "From a request to its last token.", LATENCY_BUCKETS_S)
        # Their times began on another router, so they are in no histogram.
        self._resumed: set[OpenRequest] = set()

    def on_open(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if message.HasField("resume"):
            self._resumed.add(request)
            self._resumes.inc()

    def on_finish(self, request: OpenRequest, choice: Choice) -> None:
        tokens = choice.completion_tokens
        self._tokens["completion"].inc(tokens)
        if tokens > 1 and request.first_token_at and request not in self._resumed:
            self._per_token_s.observe((time.monotonic() - request.first_token_at) / (tokens - 1))

    def on_end(self, request: OpenRequest) -> None:
        outcome, is_timed = request.outcome, request not in self._resumed
        self._resumed.discard(request)
        if request.may_resume:
            self._aborts["lost"].inc()
            return
        if request.error and not request.is_placed:
            self._refusals[outcome].inc()
        if outcome == "draining":  # its caller takes it to another router
            return
        self._requests[outcome].inc()
        if outcome in ("abort", "cancelled"):
            self._aborts["requested" if outcome == "abort" else outcome].inc()
        if request.is_placed:
            self._count_tokens(request)
        if is_timed and request.first_token_at:
            self._first_token_s.observe(request.first_token_at - request.arrived)
        if is_timed and outcome in FINISHES:
            self._duration_s.observe(time.monotonic() - request.arrived)

    def _count_tokens(self, request: OpenRequest) -> None:
        self._tokens["prompt"].inc(request.accepted.prompt_tokens)
        self._tokens["cached"].inc(request.cached_tokens)
        for choice in request.choices:
            self._tokens["completion"].inc(len(choice.journal.job.tokens) - choice.journal.job.prompt_length)
