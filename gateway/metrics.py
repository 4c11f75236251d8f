"""The gateway's Prometheus metrics. Every label value is one of our own few words."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
TOKEN_BUCKETS_S = (0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.requests = Counter(
            "baton_gateway_requests", "Generation requests that have ended.", ["route", "outcome"], registry=registry
        )
        self.open_requests = Gauge("baton_gateway_open_requests", "Generation requests under way.", registry=registry)
        tokens = Counter(
            "baton_gateway_tokens", "Prompt, cached and completion tokens of replies.", ["kind"], registry=registry
        )
        self.prompt_tokens = tokens.labels("prompt")
        self.cached_tokens = tokens.labels("cached")
        self.completion_tokens = tokens.labels("completion")

        def seconds(name: str, help: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"baton_gateway_{name}_seconds", help, buckets=buckets, registry=registry)

        self.first_token_s = seconds("time_to_first_token", "From a request to its first token.", LATENCY_BUCKETS_S)
        self.per_token_s = seconds("time_per_output_token", "A reply's mean, after its first token.", TOKEN_BUCKETS_S)
        self.duration_s = seconds("request_duration", "From a request to its last token.", LATENCY_BUCKETS_S)
